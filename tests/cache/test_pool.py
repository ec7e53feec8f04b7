from hypothesis import seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

from kvrelay.cache.pool import BlockPool

SIZE = 8


def keys_of(text):
    """A letter stands for a block of tokens."""
    return [text[: end + 1].encode() for end in range(len(text))]


def cached(pool, text):
    table = pool.allocate([], len(text))
    pool.seal(table, keys_of(text))
    pool.release(table)


class PoolUsers(RuleBasedStateMachine):
    """Drives a pool as sequences would, and keeps its own record of what was last written to each block."""

    def __init__(self):
        super().__init__()
        self.pool = BlockPool(SIZE)
        self.tables = {}
        self.released = []
        self.content = {}
        self.texts = set()

    def pick(self, data):
        return data.draw(st.sampled_from(list(self.tables)))

    def overwrite(self, table):
        for block in table.blocks[table.sealed :]:
            self.content[block] = None

    @rule(text=st.text("ab", min_size=1, max_size=6), count=st.integers(1, 6), leaving=st.integers(0, 2))
    def allocate(self, text, count, leaving):
        count = min(count, len(text))
        before = (self.pool.held, self.pool.idle)
        if self.pool.fits(keys := keys_of(text)[: count - 1], count + leaving):
            table = self.pool.allocate(keys, count)
            assert len(table.blocks) == count and self.pool.available >= leaving
            self.tables[table] = text
            self.texts.add(text)
            self.overwrite(table)
        else:
            assert count + leaving > self.pool.available and (self.pool.held, self.pool.idle) == before

    @precondition(lambda self: self.tables)
    @rule(data=st.data())
    def grow(self, data):
        table = self.pick(data)
        count, room = len(table.blocks), self.pool.available > 0
        assert self.pool.grow(table, count + 1) == room
        assert len(table.blocks) == count + room
        self.overwrite(table)

    @precondition(lambda self: self.tables)
    @rule(data=st.data(), count=st.integers(1, 3))
    def fill(self, data, count):
        table = self.pick(data)
        keys = keys_of(self.tables[table])[table.sealed : min(len(table.blocks), table.sealed + count)]
        self.content.update(zip(table.blocks[table.sealed :], keys, strict=False))
        self.pool.seal(table, keys)

    @precondition(lambda self: self.tables)
    @rule(data=st.data())
    def release(self, data):
        table = self.pick(data)
        del self.tables[table]
        self.released.append(table)
        self.pool.release(table)

    @precondition(lambda self: self.released)
    @rule()
    def release_again(self):
        self.pool.release(self.released[-1])

    @invariant()
    def held_blocks_are_exactly_those_of_tables(self):
        held = {block for table in self.tables for block in table.blocks}
        assert held <= set(range(SIZE))
        assert self.pool.held == len(held) and self.pool.idle <= self.pool.available

    @invariant()
    def a_writable_block_has_one_owner(self):
        everything = [block for table in self.tables for block in table.blocks]
        assert all(everything.count(block) == 1 for table in self.tables for block in table.blocks[table.sealed :])

    @invariant()
    def sealed_and_cached_blocks_hold_what_their_keys_say(self):
        claims = [(table.blocks[: table.sealed], text) for table, text in self.tables.items()]
        claims += [(self.pool.find(keys_of(text)), text) for text in self.texts]
        for blocks, text in claims:
            assert [self.content[block] for block in blocks] == keys_of(text)[: len(blocks)]

    def teardown(self):
        for table in self.tables:
            self.pool.release(table)
        assert sorted(self.pool.allocate([], SIZE).blocks) == list(range(SIZE))


def test_the_pool_keeps_its_invariants():
    limits = settings(max_examples=200, stateful_step_count=40, deadline=None, database=None)
    run_state_machine_as_test(seed(1)(PoolUsers), settings=limits)


def test_the_least_recently_used_prefix_goes_first_and_from_its_end():
    pool = BlockPool(6)
    cached(pool, "abc")
    cached(pool, "xyz")
    pool.release(pool.allocate(keys_of("abc"), 3))
    pool.allocate([], 2)
    assert (len(pool.find(keys_of("abc"))), len(pool.find(keys_of("xyz")))) == (3, 1)


def test_a_prefix_computed_twice_is_kept_once():
    pool = BlockPool(6)
    cached(pool, "ab")
    cached(pool, "abc")
    assert (pool.idle, len(pool.find(keys_of("abc")))) == (3, 3)


def test_a_purge_removes_every_continuation_and_touches_no_other_key():
    class Key(bytes):
        def __hash__(self):
            touched.add(bytes(self))
            return super().__hash__()

    pool, touched = BlockPool(20), set()
    for text in ("abc", "abd", "ax", "xyz"):
        keys = list(map(Key, keys_of(text)))
        table = pool.allocate(keys, len(keys))
        pool.seal(table, keys[table.sealed :])
        pool.release(table)
    touched.clear()
    pool.purge(b"ab")
    assert touched <= {b"a", b"ab", b"abc", b"abd"}
    assert sorted(pool.cached_keys()) == [b"a", b"ax", b"x", b"xy", b"xyz"]


def test_evicted_blocks_are_handed_out_in_ascending_order():
    pool = BlockPool(4)
    table = pool.allocate([], 4)
    pool.seal(table, [b"a", b"b", b"c", b"d"])
    pool.release(table)
    assert pool.allocate([], 3).blocks == (1, 2, 3)
