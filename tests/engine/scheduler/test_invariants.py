"""Random commands, step results and transfer events, in any order, never leak a block or give one two owners."""

from collections import Counter
from itertools import combinations

import pytest
from hypothesis import Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

from kvrelay.cache.capacity import least_window_blocks
from kvrelay.cache.keys import BLOCK_TOKENS as B
from kvrelay.cache.pool import BlockTable
from kvrelay.cache.recipe import Recipe
from kvrelay.cache.segments import Segment
from kvrelay.engine.lifecycle import SchedulerConfig
from kvrelay.engine.progressive_restore import ResidualRestoreState
from kvrelay.engine.sequence import COMPUTES, Purpose, State
from kvrelay.protocol.job import CacheSalt, Fork, KeepWarm
from kvrelay.routing.costs import LinkCosts
from tests.support.scheduling import (
    ALL_WINDOWED,
    COSTS,
    FOLDED,
    RECURRENT,
    WINDOWED,
    FakeWorker,
    KnowingDrafter,
    answer,
    prompt,
    scores,
)

EVERYTHING = {"drafter": KnowingDrafter(), "tier": True, "overlap": True}
WORKERS = {
    "attention": {},
    "hidden states and a tier": {"hidden_blocks": 6, "hidden_is_smaller": True, "tier": True},
    "overlapped steps": {"hidden_blocks": 6, "hidden_is_smaller": True, "tier": True, "overlap": True},
    "overlapped steps, attention alone": {"overlap": True},
    "drafts": {"drafter": KnowingDrafter(), "tier": True},
    "drafts and overlapped steps": {"drafter": KnowingDrafter(), "overlap": True},
    "recurrent": {"snapshot_slots": 5, "sizes": RECURRENT},
    "recurrent, with a tier, drafts and overlap": {"snapshot_slots": 5, "sizes": RECURRENT} | EVERYTHING,
    "windowed, with hidden states": {"sizes": WINDOWED, "hidden_blocks": 20, "hidden_is_smaller": True},
    "windowed, with a tier, drafts and overlap": {"sizes": WINDOWED} | EVERYTHING,
    "windowed alone": {"sizes": ALL_WINDOWED, "tier": True, "overlap": True},
    "folded": {"snapshot_slots": 4, "sizes": FOLDED} | EVERYTHING,
}
SEGMENTS = (Segment(0, 9, 2), Segment(9, 20, 1))
CHOICE = st.integers(0, 7)


def pick(items, choice):
    return items[choice % len(items)]


class RandomEvents(RuleBasedStateMachine):
    def __init__(self, overlap=False, **options):
        super().__init__()
        config = SchedulerConfig(max_sequences=5, overlap=overlap)
        costs = COSTS._replace(step_s=1e-3, stream_s=1e-5 if "drafter" in options else 1e-3)
        blocks, self.stretch = 9, 0
        if window := getattr(options.get("sizes"), "window", None):
            options["window_blocks"] = least_window_blocks(window, 24)
            blocks, self.stretch = 60, 4 * B
        self.worker = FakeWorker(blocks, 24, costs, config=config, **options)
        self.prompts = {}
        self.scored = set()

    def live(self):
        return [sequence for sequence in self.worker.scheduler.sequences if sequence.state is not State.DONE]

    def reservations(self):
        """Return those that have blocks, and have not been told to resume or settle."""
        holding = [sequence for sequence in self.live() if sequence.state is State.HOLDING]
        return [sequence for sequence in holding if sequence.purpose is Purpose.RECEIVE and not sequence.resumption]

    @rule(
        purpose=st.sampled_from([Purpose.GENERATE, Purpose.RECEIVE, Purpose.GENERATE, Purpose.OFFER, Purpose.LEND]),
        length=st.sampled_from([1, B - 1, B, B + 1, 2 * B, 3 * B - 2, 4 * B + 1]),
        family=st.integers(0, 1),
        forks=st.booleans(),
        segments=st.sampled_from([0, 0, 1, 2]),
        max_tokens=st.sampled_from([2, 5, 3 * B]),
        fields=st.fixed_dictionaries(
            {},
            optional={
                "restore_method": st.sampled_from(["kv", "hidden", "recompute"]),
                "tenant": st.just("other"),
                "background": st.just(True),
                "yields": st.just(True),
                "stop_tokens": st.just(frozenset(range(32))),
                "codec": st.sampled_from(["int8", "progressive"]),
                "prompt_logprobs": st.just(0),
                "cache_salt": st.just(CacheSalt("salt", 1)),
                "priority": st.integers(-1, 1),
                "keep_warm": st.builds(KeepWarm, st.sampled_from([B, 4 * B]), st.sampled_from([1.0, 300.0])),
            },
        ),
    )
    def submit(self, purpose, length, family, forks, segments, max_tokens, fields):
        length += self.stretch * (length // B - 1) if length >= 2 * B else 0  # Some prompts have many windows.
        name, tokens, fork = str(len(self.prompts)), prompt(length, family), Fork()
        if segments and length > 3 * B and not self.worker.cache.rule.has_end_state:
            recipe = Recipe("context", SEGMENTS[:segments], prompt(SEGMENTS[segments - 1].end, family))
            tokens = [0] * recipe.slots + tokens[recipe.slots :]
            fields |= {"recipe": recipe, "codec": "exact", "cache_salt": None}
            fields.pop("prompt_logprobs", None)
        elif forks and length > B + 7:
            tokens, fork = tokens[: B + 7] + prompt(length - B - 7, name), Fork(1, prompt(2 * B, family)[B:])
        self.prompts[name] = tokens
        if "prompt_logprobs" in fields and purpose in COMPUTES:
            self.scored.add(name)
        self.worker.submit(name, tokens, max_tokens, purpose, fork=fork, **fields)

    @rule(family=st.integers(0, 1), length=st.sampled_from([2 * B, 4 * B + 1]), ready=st.sampled_from([0, 2 * B]))
    def start_progressive_restore(self, family, length, ready):
        """The other rules would seldom get as far as a residual."""
        name = str(len(self.prompts))
        self.prompts[name] = prompt(length + self.stretch, family)
        self.worker.reserve(name, self.prompts[name], 3 * B, codec="progressive")
        if self.worker.sequence(name) in self.reservations():
            self.worker.restore(name, ready)
            self.worker.resume(name)

    @precondition(live)
    @rule(choice=CHOICE)
    def cancel(self, choice):
        self.worker.command("cancel", pick(self.live(), choice).job.id)

    @precondition(lambda self: self.live() and len(self.worker.in_flight) < 2)
    @rule()
    def schedule(self):
        self.worker.schedule()

    @precondition(lambda self: self.worker.in_flight)
    @rule(error=st.sampled_from([False, False, False, True]))
    def complete(self, error):
        self.worker.complete(error)

    @precondition(live)
    @rule(count=st.sampled_from([1, 3, B + 2]))
    def run_steps(self, count):
        for _ in range(count):
            if len(self.worker.in_flight) < 2:
                self.worker.schedule()
            if self.worker.in_flight:
                self.worker.complete()

    @precondition(reservations)
    @rule(choice=CHOICE, ready_share=st.sampled_from([0, 0.5, 1]), hidden=st.booleans(), byte_s=st.floats(1e-9, 1e-5))
    def restore(self, choice, ready_share, hidden, byte_s):
        sequence = pick(self.reservations(), choice)
        if not sequence.restore:
            length = sequence.tokens.length
            self.worker.link = LinkCosts(1e-4, byte_s)
            self.worker.restore(sequence.job.id, int(length * ready_share), length if hidden else 0, 0.01)

    @precondition(reservations)
    @rule(choice=CHOICE, order=st.sampled_from(["resume", "resume", "source failed", "settle"]))
    def direct(self, choice, order):
        name = pick(self.reservations(), choice).job.id
        if order == "resume":
            self.worker.resume(name)
        elif order == "settle":
            self.worker.command("settle", name)
        else:
            self.worker.command("resume", name, None)

    @precondition(lambda self: self.worker.fetches)
    @rule(choice=CHOICE, count=st.sampled_from([1, 9]))
    def arrive(self, choice, count):
        for _ in range(count):
            if self.worker.fetches:
                self.worker.arrive(pick(self.worker.fetches, choice))

    @precondition(lambda self: self.worker.restoring)
    @rule(choice=CHOICE, seconds=st.sampled_from([0.03, 1, 9]), problem=st.sampled_from([None, None, "it broke"]))
    def report(self, choice, seconds, problem):
        self.worker.now += seconds
        self.worker.report(pick(sorted(self.worker.restoring), choice), problem=problem)

    @precondition(lambda self: self.worker.offloads)
    @rule()
    def finish_offloads(self):
        while self.worker.offloads:
            self.worker.finish_offload()

    @precondition(lambda self: self.worker.cache.pool.cached_keys())
    @rule(choice=CHOICE, purges=st.booleans())
    def evict(self, choice, purges):
        cache = self.worker.cache
        if not purges:
            cache.evict_idle()
            return
        key = pick(cache.pool.cached_keys(), choice)
        self.worker.command("stop_sharing", {key})
        cache.purge(key)
        cache.purge_orphan_states()

    def tables(self, form):
        pins = [offload.pinned.blocks for offload in self.worker.offloads if form == "kv"]
        pins += [s.pin.blocks for offload in self.worker.offloads for s in offload.end_states if s.form == form]
        tables = [BlockTable(blocks, sealed=len(blocks)) for blocks in pins]
        for sequence in self.worker.scheduler.sequences:
            allocation = sequence.allocation
            tables.append(allocation.tables[form])
            tables += [table for group, (table, _) in allocation.copy_sources.items() if group == form]
            tables += allocation.new_snapshots.values() if form == "snapshot" else []
        return tables

    @invariant()
    def every_held_block_has_a_holder_and_every_writable_block_has_only_one(self):
        for form, group in self.worker.cache.groups.items():
            tables = self.tables(form)
            holders = Counter(block for table in tables for block in table.blocks)
            del holders[group.pool.size]  # A window table names the scratch block where it has no other.
            assert group.pool.held == len(holders)
            # The sequence that fetches a residual holds its owner's blocks, and may seal them before the owner does.
            fetching = [s.allocation.tables[form] for s in self.live() if isinstance(s.restore, ResidualRestoreState)]
            holders.subtract(block for table in fetching for block in table.blocks)
            sequences = self.worker.scheduler.sequences
            owners = [s for s in sequences if s.job.codec == "progressive" and not s.allocation.shareable]
            restored = {s.allocation.tables[form]: (len(s.job.prompt) - 1) // B for s in owners}
            for table in set(tables) - set(fetching):
                writable = set(table.blocks[max(restored.get(table, 0), table.sealed) :]) - {group.pool.size}
                assert all(holders[block] == 1 for block in writable)

    @invariant()
    def no_cached_block_is_lossy(self):
        for form in self.worker.paged_groups:
            pool = self.worker.cache.groups[form].pool
            assert not any(any(self.worker.loss[form, block].values()) for block in pool.find(pool.cached_keys()))

    @invariant()
    def a_stream_holds_one_window(self):
        if windows := self.worker.cache.windows:
            for stream in (s for s in self.live() if s.state is State.DECODING and s.has_sampler):
                allocation = stream.allocation
                assert len(allocation.window_held) <= windows.stream_blocks + 1 + len(allocation.window_retained)

    @invariant()
    def steps_and_transfers_use_only_the_blocks_of_their_own_job(self):
        worker = self.worker
        parts = [part for step in worker.in_flight for part in step.sequences]
        for user in [*parts, *worker.fetches, *worker.exports.values()]:
            own = worker.sequence(user.job).block_ids
            assert user.blocks.kv == own.kv[: len(user.blocks.kv)] and user.blocks.snapshot in (own.snapshot, ())
            writes_hidden = user not in parts or user.start < user.hidden_end
            assert user.blocks.hidden == own.hidden or not writes_hidden

    @invariant()
    def answers_depend_only_on_their_prompts(self):
        for name, tokens in self.worker.answers.items():
            assert tokens == answer(self.prompts[name], len(tokens))

    @invariant()
    def no_job_is_behind_one_that_it_outranks(self):
        for line in (self.worker.scheduler.waiting, self.worker.scheduler.admitted):
            assert not any(later.job.outranks(earlier.job) for earlier, later in combinations(line, 2))

    @invariant()
    def warm_blocks_are_cached_and_take_half_of_a_pool_at_most(self):
        for pool in (group.pool for group in self.worker.cache.groups.values()):
            assert set(pool.warm.keys) <= set(pool.cached_keys()) and len(pool.warm.keys) <= pool.size // 2

    @invariant()
    def a_scored_prompt_has_all_its_logprobs_by_its_first_token(self):
        for name in self.worker.answers:
            assert self.worker.prompt_logprobs[name] == (scores(self.prompts[name]) if name in self.scored else [])

    def teardown(self):
        """With every transfer called off, the remaining jobs finish, and nothing stays held."""
        worker = self.worker
        while worker.in_flight:
            worker.complete()
        for sequence in self.live():
            if sequence.purpose is not Purpose.GENERATE:
                worker.command("cancel", sequence.job.id)
        # A load from a tier that one plan admits gets its first work only after that plan.
        while worker.step() or worker.fetches or worker.offloads or worker.step():
            worker.deliver_all()
            self.finish_offloads()
        assert not (worker.scheduler.sequences or worker.restoring)
        assert not any(group.pool.held for group in worker.cache.groups.values())


@pytest.mark.parametrize("kind", WORKERS)
def test_no_block_is_leaked_or_owned_twice(kind):
    limits = settings(max_examples=60, stateful_step_count=60, deadline=None, database=None, phases=[Phase.generate])
    run_state_machine_as_test(seed(1)(lambda: RandomEvents(**WORKERS[kind])), settings=limits)
