"""A scheduler with a fake executor and a fake connector. It needs neither torch nor an event loop.

In place of KV cache, a block holds a digest of the tokens up to each of its positions. Every step checks the digests
that it attends to, so a block that is wrongly shared, copied, restored or reused fails the test. So does a step that
reads a coarse block, or what was computed on one, unless its job was told that it is lossy.
A windowed layer's digests are checked within its window, and a slot holds the digest of all the tokens so far.
"""

import random
import zlib
from collections import defaultdict
from dataclasses import replace
from itertools import accumulate

from kvrelay.cache.keys import BLOCK_TOKENS as B
from kvrelay.cache.keys import TokenChain
from kvrelay.cache.manager import KVCacheManager
from kvrelay.cache.resume import state_key
from kvrelay.cache.tree import NO_PARENT, BlockTree
from kvrelay.cache.windows import FoldedWindow, SlidingWindow
from kvrelay.engine import events
from kvrelay.engine.lifecycle import SchedulerConfig
from kvrelay.engine.scheduler import Scheduler
from kvrelay.engine.sequence import Purpose, State
from kvrelay.engine.speculation.drafter import Proposal
from kvrelay.engine.step import Draft, SequenceResult, StepResult
from kvrelay.protocol.job import BecameExact, Fetched, Job, JobEvent, Offered, Progress, Sampled, Sampling, residual_id
from kvrelay.routing.costs import Compression, ComputeCosts, LinkCosts, StateSizes

# A pass over the weights dominates, so prompts never wait for streams to end unless a test changes the prices.
COSTS = ComputeCosts(step_s=1.0, token_s=1e-3, pair_s=1e-9, stream_s=1e-3, context_s=1e-9, project_s=1e-4)
SIZES = StateSizes(kv=1000, hidden=500, value_bytes=2, compression=Compression(1.0, 0.0), coarse=Compression(0.4, 0.0))
WINDOWED = replace(SIZES, windowed=800, window=SlidingWindow(20))
ALL_WINDOWED = replace(WINDOWED, windowed=SIZES.kv)
RECURRENT = replace(SIZES, hidden=0, snapshot=100)
FOLDED = replace(RECURRENT, windowed=SIZES.kv, window=FoldedWindow(first_fold=4 * B, interval=2 * B))
FAILURE = SequenceResult(error="it failed")
FAST_LINK = LinkCosts(message_s=1e-4, byte_s=1e-9)


def prompt(length, seed):
    return random.Random(str(seed)).choices(range(256), k=length)


def digests(tokens):
    return list(accumulate(tokens, lambda digest, token: zlib.crc32(bytes([token]), digest), initial=0))[1:]


def answer(tokens, count):
    """Return the tokens that the fake model generates after these."""
    tokens = list(tokens)
    for _ in range(count):
        tokens.append(digests(tokens)[-1] % 256)
    return tokens[len(tokens) - count :]


def scores(tokens):
    """Return the fake model's prompt logprobs, each of which depends on every token before its own."""
    return [Sampled(token, logprob=-float(digest)) for token, digest in zip(tokens[1:], digests(tokens), strict=False)]


class KnowingDrafter:
    """Drafts what `following(stream, count)` says comes next, but errs at each multiple of `wrong_every`."""

    name = "knowing"

    def __init__(self, following=lambda s, count: answer(s.tokens.slice(0, None), count), wrong_every=7, chance=0.99):
        self._following, self._wrong_every, self._chance = following, wrong_every, chance

    def propose(self, stream, limits):
        known = enumerate(self._following(stream, limits.tokens), stream.tokens.length)
        tokens = tuple(token if position % self._wrong_every else (token + 1) % 256 for position, token in known)
        if tokens:
            return Proposal([self._chance] * len(tokens), lambda length: Draft(length, tokens[:length]))
        return None

    record = release = purge = lambda *_: None


class FakeWorker:
    def __init__(
        self, blocks=40, chunk_tokens=2 * B, costs=COSTS, sizes=SIZES, tier=False, config=None, drafter=None, **groups
    ):
        self.now = 0.0
        self.link = FAST_LINK
        self.tier = BlockTree(1 << 30, lambda *_: None) if tier else None
        tiers = {"host": self.tier} if tier else {}
        self.cache = KVCacheManager(blocks, tiers=tiers, window=sizes.window, chunk_tokens=chunk_tokens, **groups)
        self.paged_groups = ["kv"] * (sizes.kv > sizes.windowed) + ["window"] * (sizes.windowed > 0)
        costs = costs._replace(chunk_tokens=chunk_tokens)
        self.scheduler = Scheduler(self.cache, costs, sizes, lambda: self.now, config or SchedulerConfig())
        self.scheduler.speculator.drafters += [drafter] if drafter else []
        self.answers = defaultdict(list)
        self.prompt_logprobs = defaultdict(list)
        self.stats = {}
        self.events = []
        self.in_flight = []
        self.fetches = []
        self.writing = set()
        """These fetches are reported to be writing straight into their blocks."""
        self.restoring = set()
        self.exports = {}
        self.offloads = []
        self.lossy_jobs = set()
        self.loss = defaultdict(dict)
        """For each group and block, this says which positions are "coarse", or "tainted" by being computed on those."""
        self._jobs = {}
        self._tokens = {}
        self._memory = {}
        self._failed = set()
        self._compacted = None
        self._has_sampler = {}
        self._received_hidden = set()
        self._arrived_at = 0.0

    def submit(self, name, tokens, max_tokens=1, purpose=Purpose.GENERATE, stop_tokens=frozenset(), **fields):
        self._jobs[name] = job = Job(name, tokens, Sampling(max_tokens, stop_tokens=stop_tokens), **fields)
        self._tokens[name] = list(tokens)
        self.command("submit", job, purpose, TokenChain(job.cache_namespace("model"), tokens))

    def reserve(self, name, tokens, max_tokens=2, **fields):
        self.submit(name, tokens, max_tokens, Purpose.RECEIVE, **fields)

    def restore(self, name, ready=None, hidden=0, ready_in_s=0.0):
        tokens = len(self._jobs[name].prompt)
        self.command("restore", Offered(name, tokens, tokens if ready is None else ready, hidden, ready_in_s))

    def resume(self, name):
        """Pass on the first token, as the prefill worker would have sampled it."""
        self.answers[name] += answer(self._tokens[name], 1)
        self._tokens[name] += self.answers[name]
        self.command("resume", name, self.answers[name][0])

    def command(self, name, *arguments):
        result = getattr(self.scheduler, name)(*arguments)
        while self.scheduler.events:
            self._handle(self.scheduler.events.popleft())
        return result

    def sequence(self, name):
        return next(sequence for sequence in self.scheduler.sequences if sequence.job.id == name)

    def events_of(self, kind):
        return [event for event in self.events if isinstance(event, kind)]

    def schedule(self):
        if step := self.command("schedule"):
            self.in_flight.append(step)
        return step

    def complete(self, error=False):
        step = self.in_flight.pop(0)
        self._update_batch(step)
        if error:
            self._failed.update(part.job for part in step.sequences)
        results = [FAILURE if part.job in self._failed else self._execute(part) for part in step.sequences]
        self.command("update", step, StepResult(tuple(results)))

    def step(self):
        """Run one step, and return the tokens that it computed for each job."""
        if not (step := self.schedule()):
            return None
        self.complete()
        return {part.job: part.end - part.start for part in step.sequences}

    def finish(self):
        while self.step():
            pass

    def arrive(self, fetch):
        self.fetches.remove(fetch)
        self._arrived_at = self.now
        if fetch.encoding == "residual":
            for group, indices in fetch.targets:
                for index in indices if group in self.paged_groups else ():
                    assert list(self.loss.pop((group, getattr(fetch.blocks, group)[index])).values()) == ["coarse"] * B
        elif fetch.form == "kv":
            loss = "coarse" if fetch.encoding == "coarse" else None
            self._write_kv(fetch.job, fetch.blocks, fetch.start, fetch.end, loss, fetch.window_start)
        elif fetch.form == "hidden":
            self._received_hidden.add((fetch.job, fetch.start))
        else:
            self._write_snapshot(fetch.job, fetch.blocks, self.sequence(fetch.job).restore.end)
        self.report(fetch.job, arrived=fetch)

    def deliver_all(self):
        while self.fetches:
            self.arrive(self.fetches[0])

    def bytes_of(self, fetch):
        sizes = self.scheduler.sizes
        return (fetch.end - fetch.start) * (sizes.kv - sizes.windowed) + fetch.window_tokens * sizes.windowed

    def report(self, job, arrived=None, problem=None):
        pending = {fetch: self.bytes_of(fetch) for fetch in self.fetches}
        fetches = {fetch: events.FetchProgress(size, 0, fetch in self.writing) for fetch, size in pending.items()}
        if arrived:
            fetches[arrived] = events.FetchProgress(0, 1)
        limits = {"kv": 2, "hidden": 2}
        link = events.LinkState("fake", self.link, self._arrived_at, sum(pending.values()), 1 << 14, limits)
        self.command("on_restore_progress", job, events.RestoreProgress(link, fetches, arrived, problem))

    def finish_offload(self):
        offload = self.offloads.pop(0)
        if "kv" in self.paged_groups:
            self._check(offload.job, "kv", offload.pinned.blocks, len(offload.keys) * B)
        for parent, key in zip([NO_PARENT, *offload.keys], offload.keys, strict=False):
            self.tier.add(key, parent, "full" if self.cache.windows else "kv", 1)
        for form, block, pin in offload.end_states:
            if form == "window":
                self._check(offload.job, form, pin.blocks * (block + 1), (block + 1) * B, first=block * B)
            else:
                self._check_snapshot(offload.job, pin.blocks, (block + 1) * B)
            self.tier.add(state_key(offload.keys[block], form), offload.keys[block], form, 1)
        self.command("finish_offload", offload)

    def _handle(self, event):
        self.events.append(event)
        match event:
            case events.Generated(job, tokens, stats):
                self.answers[job] += [sampled.token for sampled in tokens]
                self.stats.setdefault(job, stats)
            case Progress(job, _, packed) if packed:
                self.prompt_logprobs[job] += event.logprobs_from(len(self.prompt_logprobs[job]))
            case Fetched(job, lossy=True):
                self.lossy_jobs.add(job)
                self._jobs[residual_id(job)] = self._jobs[job].residual()
            case BecameExact(job):
                self.lossy_jobs.discard(job)
            case events.Fetch():
                self.fetches.append(event)
                if event.form == "snapshot":
                    self._memory["snapshot", event.blocks.snapshot[0]] = {0: "half written"}
                elif event.form == "kv" and event.window_tokens and self.cache.windows:
                    assert (
                        self.cache.windows.scratch
                        not in event.blocks.window[event.window_start // B : event.indices.stop]
                    )
            case events.Withdraw(fetch):
                self.fetches.remove(fetch)
            case events.Poll(job, after_s):
                self.restoring.add(job)
                if not after_s:
                    self.report(job)
            case events.CloseRestore(job):
                self.restoring.discard(job)
            case events.Export(job, blocks, written):
                self._check_kv(job, blocks, written, event.window_start)
                self.exports[job] = event
            case events.ExportComplete(job):
                self._check_export(self.exports[job])
            case events.Offload():
                self.offloads.append(event)
            case events.Ended(job):
                self.exports.pop(job, None)
            case _:
                assert isinstance(event, JobEvent | events.Freed | events.OpenTier | events.CloseLink)

    def _update_batch(self, step):
        """The executor has a slot for only so many jobs, and can sample only those whose settings it has."""
        for job in step.removed:
            self._has_sampler.pop(job, None)
        for part in step.sequences:
            self._has_sampler[part.job] = self._has_sampler.get(part.job) or bool(part.sampler_setup)
            assert self._has_sampler[part.job] or not part.samples
        assert len(self._has_sampler) <= self.scheduler.config.max_sequences

    def _execute(self, part):
        tokens = self._tokens[part.job]
        assert list(part.tokens or tokens[-1:] * (part.end - part.start)) == tokens[part.start : part.end]
        assert part.end <= len(tokens)
        self._copy(part.copies_before)
        for projection in part.projections:
            self._received_hidden.remove((part.job, projection.start))
            self._write_kv(part.job, part.blocks, projection.start, projection.end)
        if chunk := part.compaction:
            self._check(part.job, "kv", part.blocks.kv, part.start)
            assert not chunk.start or self._compacted == (part.job, chunk.start)
            self._compacted = part.job, chunk.end
            if chunk.is_last:
                self._write(part.job, "kv", part.blocks.kv, part.start, part.start + chunk.segment.blocks * B)
        first = self.cache.rule.window.start(part.start) if self.cache.windows else 0
        tables = [
            (group, getattr(part.blocks, group), first if group == "window" else 0) for group in self.paged_groups
        ]
        is_lossy = part.end > part.start and any(self._is_lossy(*table, part.start) for table in tables)
        loss = "tainted" if is_lossy else None
        if part.end > part.start:
            is_restoring = part.job in self.restoring or self.sequence(part.job).state is State.DONE
            may_be_lossy = part.job in self.lossy_jobs or (is_restoring and self._jobs[part.job].codec == "progressive")
            self._write_kv(part.job, part.blocks, part.start, part.end, loss)
            self._check_kv(part.job, part.blocks, part.end, first, may_be_lossy)
            self._write(part.job, "hidden", part.blocks.hidden, part.start, min(part.end, part.hidden_end))
            self._check_snapshot(part.job, part.blocks.snapshot, part.start)
            self._write_snapshot(part.job, part.blocks, part.end)
        if not part.draft:
            self._copy(part.copies_after)
        targets = part.scoring.targets if part.scoring else ()
        scored = tuple(scores([*tokens[: part.start + 1], *targets])[part.start :]) if targets else ()
        if not part.samples:
            return SequenceResult(prompt_logprobs=scored)
        sampled = [self._sample(part.job)]
        draft = part.draft.tokens if part.draft else ()
        for position in range(part.end, part.end + len(draft)):
            for group, blocks, _ in tables:
                self._memory.setdefault((group, blocks[position // B]), {})[position % B] = "a rejected token"
        for position, token in enumerate(draft, part.end):
            if sampled[-1] != Sampled(token):
                break
            self._write_kv(part.job, part.blocks, position, position + 1, loss)
            self._write_snapshot(part.job, part.blocks, position + 1)
            sampled.append(self._sample(part.job))
        if part.draft and len(sampled) > len(draft):
            self._copy(part.copies_after)
        return SequenceResult(tuple(sampled), prompt_logprobs=scored)

    def _sample(self, name):
        tokens, job = self._tokens[name], self._jobs[name]
        tokens += answer(tokens, 1)
        if tokens[-1] in job.sampling.stop_tokens:
            return Sampled(tokens[-1], "stop")
        assert len(tokens) - len(job.prompt) <= job.sampling.max_tokens
        is_last = len(tokens) - len(job.prompt) == job.sampling.max_tokens
        return Sampled(tokens[-1], "length" if is_last else None)

    def _copy(self, copies):
        for group, source, target in copies:
            if group == "kv" and group not in self.paged_groups:
                continue  # With no full-attention layers, those blocks hold nothing.
            self._memory[group, target] = dict(self._memory[group, source])
            self.loss[group, target] = dict(self.loss[group, source])

    def _write(self, job, group, blocks, start, end, loss=None):
        for position, digest in enumerate(digests(self._tokens[job])[start:end], start):
            self._memory.setdefault((group, blocks[position // B]), {})[position % B] = digest
            self.loss[group, blocks[position // B]][position % B] = loss

    def _write_kv(self, job, blocks, start, end, loss=None, window_start=0):
        for group in self.paged_groups:
            first = max(start, window_start) if group == "window" else start
            self._write(job, group, getattr(blocks, group), first, end, loss)
        if self.cache.windows:
            self._memory.pop(("window", self.cache.windows.scratch), None)

    def _write_snapshot(self, job, blocks, end):
        if self.cache.rule.has_snapshot(end):
            self._memory["snapshot", blocks.snapshot[0]] = {0: digests(self._tokens[job])[end - 1]}

    def _is_lossy(self, group, blocks, first, end):
        return any(self.loss[group, blocks[position // B]].get(position % B) for position in range(first, end))

    def _check(self, job, group, blocks, end, may_be_lossy=False, first=0):
        assert may_be_lossy or not self._is_lossy(group, blocks, first, end), f"the blocks of {job} are lossy"
        held = [self._memory.get((group, blocks[at // B]), {}).get(at % B) for at in range(first, end)]
        assert held == digests(self._tokens[job])[first:end], f"the {group} blocks of {job} hold other tokens"

    def _check_kv(self, job, blocks, end, window_start, may_be_lossy=False):
        for group in self.paged_groups:
            self._check(job, group, getattr(blocks, group), end, may_be_lossy, window_start if group == "window" else 0)

    def _check_snapshot(self, job, slots, end):
        if self.cache.rule.has_snapshot(end):
            assert self._memory["snapshot", slots[0]] == {0: digests(self._tokens[job])[end - 1]}

    def _check_export(self, export):
        self._check_kv(export.job, export.blocks, export.tokens, export.window_start)
        self._check(export.job, "hidden", export.blocks.hidden, export.hidden_end)
        self._check_snapshot(export.job, export.blocks.snapshot, export.tokens)
