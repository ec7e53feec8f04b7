"""What the scheduler asks of the executor, and what it gets back. All of it is immutable, and msgspec encodes it."""

from msgspec import Struct

from kvrelay.cache.groups import BlockCopy
from kvrelay.cache.recipe import Recipe
from kvrelay.cache.segments import Segment
from kvrelay.protocol.job import Sampled, Sampling
from kvrelay.routing.work import DENSE, Sparsity, StepWork


class BlockIds(Struct, frozen=True, array_like=True, gc=False):
    """A sequence's block table in each layer group."""

    kv: tuple[int, ...]
    hidden: tuple[int, ...]
    snapshot: tuple[int, ...]
    segments: tuple[Segment, ...] = ()
    """The first blocks of `kv` hold these compacted segments."""
    window: tuple[int, ...] = ()
    """This names the scratch block wherever the windowed layers hold nothing."""


class Projection(Struct, frozen=True, array_like=True):
    """Tokens whose hidden states have arrived, and are to be projected to KV cache."""

    start: int
    end: int
    tokens: tuple[int, ...]


class StageChunk(Struct, frozen=True, array_like=True):
    """Tokens that go through some of the layers. A later first layer takes its input from the stage before."""

    start: int
    end: int
    tokens: tuple[int, ...]
    first_layer: int
    end_layer: int
    share: float
    """The layers are this share of the model's."""


class CompactionChunk(Struct, frozen=True, array_like=True):
    """The units of work `start` to `end - 1` of building a recipe's segment number `index`."""

    recipe: Recipe
    index: int
    start: int
    end: int
    following: tuple[int, ...]
    """These tokens come after the recipe's. The last segment's loss is measured on them."""

    @property
    def segment(self) -> Segment:
        return self.recipe.segments[self.index]

    @property
    def is_last(self) -> bool:
        return self.end == self.segment.work

    @property
    def tokens_done(self) -> int:
        """The progress after this chunk, as a position in the context."""
        segment = self.segment
        return segment.start + segment.length * self.end // segment.work


class SamplerSetup(Struct, frozen=True, array_like=True):
    """What the executor needs to sample a sequence's tokens. It is kept until the job is among `Step.removed`."""

    sampling: Sampling
    answer_start: int
    """The position of the answer's first token."""
    history: tuple[int, ...]
    """The sequence's tokens so far if `Sampling.needs_history`, and otherwise none."""


class Scoring(Struct, frozen=True, array_like=True):
    """Prompt tokens that need logprobs. The logits at position `start + i` score `targets[i]`."""

    targets: tuple[int, ...]
    top_logprobs: int


class CatchUp(Struct, frozen=True, array_like=True):
    """Tokens whose KV cache a draft model lacks."""

    start: int
    end: int
    tokens: tuple[int, ...]


class Draft(Struct, frozen=True, array_like=True):
    """Guesses at the tokens that follow a stream's last one. The step computes a row for each."""

    length: int
    tokens: tuple[int, ...] = ()
    catch_up: CatchUp | None = None
    """A draft with this has no `tokens`. The executor's drafter writes them."""


class ScheduledSequence(Struct, frozen=True, array_like=True, gc=False):
    """One sequence's part of a step: the positions `start` to `end - 1`, which hold `tokens`."""

    job: str
    start: int
    end: int
    tokens: tuple[int, ...]
    """An overlapped decode step has no tokens here. The executor reads the last sampled token on the device."""
    blocks: BlockIds
    samples: bool = False
    """Whether the last position needs logits, from which the next token is sampled."""
    sampler_setup: SamplerSetup | None = None
    adapter: str = ""
    """This is the digest of the job's LoRA adapter, if it has one."""
    projections: tuple[Projection, ...] = ()
    """The projections are done before the forward pass, which may attend to them."""
    copies_before: tuple[BlockCopy, ...] = ()
    copies_after: tuple[BlockCopy, ...] = ()
    """With a draft, these are made only if all of it is accepted."""
    hidden_end: int = 0
    """The hidden states of positions below this are written to `blocks.hidden`."""
    offloads: bool = False
    """Whether the hidden states are captured for the host and disk tiers."""
    signals_layers: bool = False
    """Whether a peer is waiting to hear of each layer as it is written."""
    stage: StageChunk | None = None
    """This has a forward pass of its own, since the other sequences go through every layer."""
    scoring: Scoring | None = None
    draft: Draft | None = None
    """A draft's positions start at `end`. In a step with drafts, every sequence is a stream and has its token."""
    compaction: CompactionChunk | None = None
    """This has forward passes of its own, on pages outside the pool. `start` and `end` are then equal."""
    reports_losses: bool = False


class Step(Struct, frozen=True):
    """One forward pass, with one version of the weights."""

    version: str
    sequences: tuple[ScheduledSequence, ...]
    work: StepWork
    removed: tuple[str, ...]
    """The executor drops its state of these jobs. They have ended, been preempted, or sampled a hand-off's token."""
    has_drafts: bool = False


class SequenceResult(Struct, frozen=True, array_like=True, gc=False):
    tokens: tuple[Sampled, ...] = ()
    """The tokens that follow the scheduled ones. The KV cache of all but the last is in the sequence's blocks."""
    error: str | None = None
    """The error came after `tokens`."""
    prompt_logprobs: tuple[Sampled, ...] = ()
    """There is one for each of the sequence's `Scoring.targets`."""
    is_grammar_error: bool = False
    """The error is the request's own, so it would recur on any worker."""
    segment_losses: tuple[float, ...] = ()


class StepResult(Struct, frozen=True):
    sequences: tuple[SequenceResult, ...]
    """There is one for each of the step's sequences, in order."""
    seconds: float = 0.0
    drafting_s: float = 0.0
    """The executor's drafter took this much of `seconds`."""
    verifying_s: float = 0.0
    """The sampler took this much of `seconds` for the tokens after each stream's first."""


def step_work(sequences: list[ScheduledSequence], sparsity: Sparsity = DENSE) -> StepWork:
    """Count a step's work as the cost model does. Each draft token counts as a stream."""
    streams = tokens = projected = 0
    context = pairs = stage_passes = stage_tokens = stage_experts = 0.0
    for scheduled in sequences:
        start, end = scheduled.start, scheduled.end
        if end - start == 1:
            rows = 1 + scheduled.draft.length if scheduled.draft else 1
            streams += rows
            context += rows * sparsity.context(end)
        else:
            tokens += end - start
            pairs += sparsity.pairs(start, end)
        for projection in scheduled.projections:
            projected += projection.end - projection.start
        if chunk := scheduled.stage:
            stage_passes += chunk.share
            stage_tokens += chunk.share * (chunk.end - chunk.start)
            pairs += chunk.share * sparsity.pairs(chunk.start, chunk.end)
            stage_experts += chunk.share * sparsity.experts(chunk.end - chunk.start)
        if compaction := scheduled.compaction:
            units, segment = compaction.end - compaction.start, compaction.segment
            tokens += units
            pairs += units * (start + segment.length / 2)
    passes = 1 if streams or tokens else 0
    experts = sparsity.experts(streams + tokens) + stage_experts
    return StepWork(passes + stage_passes, tokens + stage_tokens, pairs, streams, context, projected, experts)


def drafting_work(step: Step, sparsity: Sparsity) -> StepWork:
    """Count a draft model's work in a step. It takes one pass to catch up, and one for each token after the first."""
    passes = tokens = streams = 0
    context = pairs = 0.0
    for scheduled in step.sequences:
        if (draft := scheduled.draft) and draft.catch_up:
            start, end, rows = draft.catch_up.start, draft.catch_up.end - 1, max(1, draft.length)
            passes = max(passes, rows)
            tokens += end - start
            pairs += sparsity.pairs(start, end)
            streams += rows
            context += rows * sparsity.context(end)
    experts = passes * sparsity.experts((tokens + streams) / passes) if passes else 0.0
    return StepWork(passes, tokens, pairs, streams, context, experts=experts)
