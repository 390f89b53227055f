"""Arranges calls into the runs that each start from a fresh state."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from pippin.verification.agreement import Kind
from pippin.verification.calls import Call, CallMaker, Outputs, Sizes
from pippin.verification.verifier import Trial

_FEWEST_STEPS, _MOST_STEPS = 8, 512
_LONG_RUN_COST = 1 << 26


@dataclass(eq=False)
class Run(Trial):
    calls: list[Call]
    is_long: bool = False
    """If so, it ends where a cache is full, and only some of its calls are compared."""
    expected: dict[int, Outputs] = field(default_factory=dict)
    """PyTorch's answers to the calls that are compared, by their place."""
    stops_at: int | None = None
    """The call of a long run that the portable runtime refused. On Core ML it is undefined."""

    @staticmethod
    def of(*calls: Call) -> "Run":
        return Run(calls[0].title, calls[0].kind, sum(call.cost for call in calls), list(calls))


def given_runs(calls: Sequence[Call], has_state: bool) -> list[Run]:
    """With state, they are a stream."""
    return [Run.of(*calls)] if has_state and calls else [Run.of(call) for call in calls]


def all_runs(
    makers: Mapping[CallMaker, Sequence[Sizes]],
    examples: Sequence[Call],
    samples: Sequence[Call],
    has_state: bool,
) -> list[Run]:
    """The given calls, then calls like the examples at each of these sizes, then the extremes."""
    similar = {maker: list(maker.similar_at(sizes)) for maker, sizes in makers.items()}
    stressed = [list(maker.stressed_at(sizes[0])) for maker, sizes in makers.items()]
    like = list(itertools.chain(*similar.values()))
    runs = [*given_runs(examples, has_state), *given_runs(samples, has_state)]
    if not has_state:
        return [*runs, *map(Run.of, itertools.chain(like, *stressed))]
    # A further call shows that the state was carried over.
    usual = [calls[0] for calls in similar.values() if calls]
    if not usual:
        return runs
    stream = [*examples, *like, *usual]
    runs.append(replace(Run.of(*stream), title="inputs like it", kind=Kind.SIMILAR))
    for call in itertools.chain(*stressed):
        turn = [call if each.entry == call.entry else each for each in usual]
        runs.append(replace(Run.of(*turn, *turn, *usual), title=call.title, kind=call.kind))
    others = [next(maker.similar_at(makers[maker][:1])) for maker in similar if similar[maker]]
    turns = [*usual, *others]
    cost = sum(call.cost for call in turns) // len(turns)
    steps = min(max(_LONG_RUN_COST // cost, _FEWEST_STEPS), _MOST_STEPS)
    calls = list(itertools.islice(itertools.cycle(turns), steps))
    return [*runs, Run(f"a run of {steps} calls", Kind.EXTREME, cost * steps, calls, True)]
