"""Says where and why tracing failed, in the user's terms."""

import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import sympy
import torch

from pippin.capture import nesting
from pippin.capture.origins import model_frames, place_of, refusal_at
from pippin.capture.state.unchanged import unchanged
from pippin.capture.trace.forks import BRANCH, DATA_DEPENDENT, LOOP
from pippin.capture.trace.recorder import NEEDS_DATA, Untraceable
from pippin.capture.trace.result import TraceError
from pippin.capture.trace.tracer import Tracer
from pippin.errors import PippinError, RefusalCode, Refused, summary
from pippin.quiet import quietly
from pippin.sources.mapping import InFloat32


class FailsInPyTorch(PippinError):
    """The model does not take the example."""


@contextmanager
def explained(tracer: Tracer) -> Iterator[None]:
    try:
        yield
    except TraceError as failed:
        error = failed.cause
        if not type(error).__module__.startswith("pippin.") or isinstance(error, Untraceable):
            error = _explanation(error, tracer)
        if isinstance(error, Refused) and failed.obstacles:
            found = {(each, each.site): each for each in (*failed.obstacles, *error.refusals)}
            error = Refused(found.values())
        raise error from None


def _explanation(error: Exception, tracer: Tracer) -> PippinError:
    frames = reversed(list(traceback.walk_tb(error.__traceback__)))
    place = place_of(model_frames(frames), tracer.objects.modules)
    code: RefusalCode = "untraceable"
    if isinstance(error, Untraceable):
        cause = error.args
    elif isinstance(error, NEEDS_DATA):
        code = "data-dependent"
        cause = (DATA_DEPENDENT, *(BRANCH if _is_a_test(error) else LOOP))
    elif failure := eager_failure(tracer):
        where = f" at {place.source}" if place.source else ""
        where += f" in {place.module}" if place.module else ""
        return FailsInPyTorch(
            f"PyTorch itself fails on the example{where} ({summary(failure)}). Pass arguments that"
            " the model accepts: a tuple of positional ones, then a dict of keyword ones."
        )
    else:
        flexible = tracer.source.dims.flexible
        cure = "Rewrite this step so that torch.export.export accepts it."
        if stretched := [name for name, dim in flexible.items() if dim.traced != dim.example]:
            cure = f"If the model works only with {stretched[0]}=1, give that axis no Dim. {cure}"
        cause = (
            "torch.export",
            f"this runs in PyTorch but cannot be traced ({summary(error)})",
            cure,
        )
    op, reason, cure = cause
    return Refused([refusal_at(place, op, reason, cure, code)])


def _is_a_test(error: Exception) -> bool:
    """Whether Python wanted a truth value, as of `torch.equal`, and not a number."""
    return not isinstance(getattr(error, "cond", None), sympy.Expr)


def eager_failure(tracer: Tracer, sizes: Mapping[str, int] | None = None) -> Exception | None:
    """What the model raises when it is really run, on the example or at other sizes."""
    source = tracer.source
    if any(tensor.is_meta for tensor in tracer.objects.tensors):
        return None
    args, kwargs = source.at(sizes) if sizes else nesting.cloned((source.args, source.kwargs))
    try:
        with quietly(), unchanged(source.owner), torch.no_grad(), InFloat32():
            source.function(*args, **kwargs)
    except Exception as failure:
        return failure
    return None
