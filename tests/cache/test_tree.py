import random
from itertools import pairwise

from kvrelay.cache.tree import NO_PARENT, BlockTree


def chain(name, length):
    return [f"{name}{index}".encode() for index in range(length)]


def add(tree, keys, cost=1.0, size=1):
    for parent, key in pairwise([NO_PARENT, *keys]):
        tree.add(key, parent, "kv", size, cost)


def new_tree(capacity):
    return BlockTree(capacity, lambda *_: None)


def test_the_least_recently_used_chain_goes_first_and_from_its_end():
    tree, (a, b, c) = new_tree(20), (chain(name, 10) for name in "abc")
    add(tree, a)
    add(tree, b)
    tree.touch(a[-1], 1.0)
    add(tree, c[:4])
    assert [tree.matched_blocks(keys) for keys in (a, b, c)] == [10, 6, 4]


def test_a_costly_chain_outlives_cheap_newer_ones_but_not_for_ever():
    tree, costly = new_tree(40), chain("costly", 10)
    add(tree, costly, cost=4)
    for number in range(12):
        add(tree, chain(f"{number}-", 10))
        assert number > 4 or tree.matched_blocks(costly) == 10
    assert tree.matched_blocks(costly) == 0


def test_a_chain_longer_than_the_tier_keeps_its_front():
    for capacity in range(40):
        tree = new_tree(capacity)
        keys = chain("a", 39)
        add(tree, keys)
        assert tree.matched_blocks(keys) == capacity


def test_whatever_happens_it_fits_and_every_block_has_its_parent():
    rng, reported = random.Random(0), set()
    tree = BlockTree(100, lambda key, _, present: reported.add(key) if present else reported.remove(key))
    for _ in range(3000):
        path = "".join(rng.choices("abc", k=rng.randint(1, 8)))
        keys = [path[: end + 1].encode() for end in range(len(path))]
        if rng.random() < 0.1:
            tree.remove(keys[-1])
            assert not any(key.startswith(keys[-1]) for key in tree.entries)
        else:
            add(tree, keys, rng.choice([1, 2, 5]), rng.choice([1, 2]))
            assert tree.matched_blocks(keys) == len(keys)
        assert reported == tree.entries.keys() and sum(e.size for e in tree.entries.values()) == tree.size <= 100
        assert all(len(key) == 1 or key[:-1] in tree.entries for key in tree.entries)


def test_a_snapshot_that_is_larger_than_the_tier_evicts_nothing():
    tree, (a, b) = new_tree(20), (chain(name, 5) for name in "ab")
    add(tree, a)
    add(tree, b)
    assert not tree.add(b"snapshot", b[-1], "snapshot", 21)
    assert [tree.matched_blocks(keys) for keys in (a, b)] == [5, 5]
