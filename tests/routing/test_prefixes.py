from weakref import WeakSet

from kvrelay.routing import prefixes
from kvrelay.routing.prefixes import PrefixIndex, PromptSet


def make_keys():
    """Return keys that, unlike bytes, allow weak references, which show how many of them the index still holds."""
    return [frozenset([number]) for number in range(10)]


KEYS = make_keys()


def test_a_dropped_worker_is_gone_at_once_and_its_entries_go_a_few_at_each_update(monkeypatch):
    monkeypatch.setattr(prefixes, "SWEPT_PER_UPDATE", 3)
    index = PrefixIndex(block_tokens=1)
    index.update("gone", keys := make_keys(), [])
    held = WeakSet(keys)
    del keys
    index.update("stays", KEYS[:2], [])
    index.drop("gone")
    assert (index.cached_tokens(KEYS), index.longest(KEYS)) == ({"stays": 2}, 2)
    sizes = []
    for _ in range(4):
        index.update("gone", KEYS[:1], [])
        sizes.append(len(held))
        assert index.cached_tokens(KEYS) == {"stays": 2, "gone": 1}
    assert sizes == [7, 4, 2, 2]
    index.update("new", KEYS[:1], [])
    assert index.cached_tokens(KEYS) == {"stays": 2, "gone": 1, "new": 1}


def test_prompts_with_a_long_shared_prefix_are_compared_at_few_of_their_blocks():
    class Key(bytes):
        def __eq__(self, other):
            compared.append(self)
            return super().__eq__(other)

        def __ne__(self, other):
            return not self == other

    prompts, compared = PromptSet(), []
    for question in range(8):
        prompts.add([*(Key(b"%d" % block) for block in range(4096)), Key(b"question %d" % question)])
    assert prompts.shared_blocks == 7 * 4096 and len(compared) < 1000
