"""Where a step's time would go on a card that need not be here. Every time here is modelled."""

from collections.abc import Iterator
from typing import NamedTuple

from jaxmm.cost.program_cost import Cost, ProgramCost, total
from jaxmm.cost.rates import Rates
from jaxmm.media.processor import VISION
from jaxmm.memory.probing import ProbedPrograms
from jaxmm.ops.kernel import Load
from jaxmm.runtime.limits import Limits
from jaxmm.scheduler.buckets import Buckets


class StepCost(NamedTuple):
    programs: list[str]
    parts: list[Cost]  # the slowest first
    total: Cost
    floor_seconds: float  # to read the weights and caches that it needs, or to multiply


class ProgramCall(NamedTuple):
    """One run of a program."""

    kind: str  # mixed, decode, sample, or the name of an encoder
    size: int  # of its bucket
    live: int  # the rows of that which are not padding
    load: Load

    @property
    def program(self) -> str:
        return f"{self.kind}_{self.size}"


class StepModel:
    """Compiles each program that it needs, the first time that it does."""

    def __init__(self, model: ProbedPrograms, limits: Limits, rates: Rates) -> None:
        self.rates = rates
        self._model = model
        self._limits = limits
        self._buckets = model.buckets(limits)
        self._costs: dict[str, ProgramCost] = {}

    def cost(self, load: Load) -> StepCost:
        """Of a step within the limits, from the very programs that it calls. All of it samples."""
        calls = list(calls_of(load, len(load.decodes) + len(load.chunks), self._buckets))
        by_part: dict[str, list[Cost]] = {}
        for call in calls:
            program = self._program_cost(call.program)
            for cost in program.costs(call.load, call.live / call.size, self.rates):
                by_part.setdefault(cost.part, []).append(cost)
        parts = [total(costs, part) for part, costs in by_part.items()]
        parts.sort(key=lambda cost: -cost.seconds)
        whole = total(parts)
        floor_seconds = self.rates.floor_seconds(whole.needed)
        return StepCost([call.program for call in calls], parts, whole, floor_seconds)

    def scaled_costs(self, call: ProgramCall) -> Iterator[Cost]:
        """Of a call, from the largest program of its kind, which a plan has compiled already."""
        buckets = self._buckets
        largest = {
            **{name: each.patches[-1] for name, each in buckets.encoders.items()},
            "mixed": buckets.mixed[-1].tokens,
            "decode": buckets.samples[-1],  # both are the most requests
            "sample": buckets.samples[-1],
        }[call.kind]
        program = self._program_cost(call._replace(size=largest).program)
        return program.costs(call.load, call.live / call.size, self.rates, call.size / largest)

    def _program_cost(self, name: str) -> ProgramCost:
        if name not in self._costs:
            model = self._model
            text = model.hlo_text(self._limits, name)
            self._costs[name] = ProgramCost(text, model.sites, model.selection)
        return self._costs[name]


def calls_of(load: Load, sampling: int, buckets: Buckets) -> Iterator[ProgramCall]:
    """The calls into which the runner packs a step, in which `sampling` requests sample."""
    yield from encoder_calls(VISION, load.crops, buckets)
    if not load.tokens:
        return
    rest = load
    for bucket in buckets.calls_for(load.tokens, len(load.decodes)):
        first, rest = _cut(rest, bucket.tokens)
        yield ProgramCall(
            "decode" if bucket.decode_only else "mixed", bucket.tokens, first.tokens, first
        )
    if sampling and not buckets.pooled:  # pooling takes next to no time
        yield ProgramCall("sample", buckets.sample_for(sampling), sampling, load)


def encoder_calls(encoder: str, crops: tuple[int, ...], buckets: Buckets) -> Iterator[ProgramCall]:
    while crops:
        size, count = buckets.encoders[encoder].call(crops, buckets.most_patches)
        yield ProgramCall(encoder, size, sum(crops[:count]), Load(crops=crops[:count]))
        crops = crops[count:]


def _cut(load: Load, tokens: int) -> tuple[Load, Load]:
    """The decodes and the first chunks, up to `tokens` in all, and what is left."""
    room = tokens - len(load.decodes)
    first = []
    rest = []
    for count, length in load.chunks:
        taken = min(count, room)
        room -= taken
        if taken > 0:
            first.append((taken, length - count + taken))
        if taken < count:
            rest.append((count - taken, length))
    return Load(load.decodes, tuple(first)), Load(chunks=tuple(rest))
