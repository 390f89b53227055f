"""Says where and why tracing failed, in the user's terms."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from pippin.capture import nesting
from pippin.capture.origins import refusal_at
from pippin.capture.state.unchanged import unchanged
from pippin.capture.trace.internals import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    GuardOnDataDependentSymNode,
)
from pippin.capture.trace.notes import place_in_model
from pippin.capture.trace.recorder import Untraceable
from pippin.capture.trace.tracer import Tracer
from pippin.errors import PippinError, Refused
from pippin.quiet import quietly
from pippin.sources.mapping import InFloat32

_NEEDS_DATA = (
    GuardOnDataDependentSymNode,
    DataDependentOutputException,
    DynamicOutputShapeException,
)


class FailsInPyTorch(PippinError):
    """The model does not take the example."""


@contextmanager
def explained(tracer: Tracer) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The model's own code may raise anything.
        if type(error).__module__.startswith("pippin.") and not isinstance(error, Untraceable):
            raise
        raise _explanation(error, tracer) from None


def summary(error: BaseException) -> str:
    line = str(error).strip().partition("\n")[0].rstrip(".")
    return f"{type(error).__name__}: {line}" if line else type(error).__name__


def _explanation(error: Exception, tracer: Tracer) -> PippinError:
    frames = reversed(list(traceback.walk_tb(error.__traceback__)))
    place = place_in_model(frames, tracer.objects.modules)
    if isinstance(error, Untraceable):
        cause = error.args
    elif isinstance(error, _NEEDS_DATA):
        cause = (
            "data-dependent Python",
            "a branch, loop or size here depends on the values in a tensor, which a graph of fixed"
            " steps cannot follow",
            "Use torch.where, torch.cond or torch.while_loop; or, if it always goes one way, say so"
            " with torch._check. To compute with a value, use .item() and not float() or int().",
        )
    elif "numpy" in str(error).lower() or "data pointer" in str(error):
        cause = (
            "Tensor.numpy",
            "a tensor's values leave PyTorch here, where tracing cannot follow them",
            "Write this step with torch functions.",
        )
    elif failure := _eager_failure(tracer):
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
    return Refused([refusal_at(place, *cause)])


def _eager_failure(tracer: Tracer) -> Exception | None:
    """What the model raises on the example when it is really run."""
    source = tracer.source
    if any(tensor.is_meta for tensor in tracer.objects.tensors):
        return None
    args, kwargs = nesting.cloned((source.args, source.kwargs))
    try:
        with quietly(), unchanged(source.owner), torch.no_grad(), InFloat32():
            source.function(*args, **kwargs)
    except Exception as failure:
        return failure
    return None
