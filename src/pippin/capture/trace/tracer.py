"""Runs a model on fake tensors under the tracer of `torch.export`, and keeps the bare graph.

`torch.export.export` itself goes on to verify, rename and compile that graph several times over,
and loses buffers that a submodule assigns to.
"""

import dataclasses
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from pippin.capture import nesting
from pippin.capture.movement import CASTS
from pippin.capture.nodes import mutates, operator_of, original
from pippin.capture.origins import PYTORCH, call_model, refusal_at
from pippin.capture.signature import COMPUTED
from pippin.capture.state.objects import ObjectSnapshot
from pippin.capture.state.places import Change
from pippin.capture.trace.assumptions import Assumptions, Guard, RaiseSite
from pippin.capture.trace.cleanup import clean_up
from pippin.capture.trace.equivalents import flexible_builtins
from pippin.capture.trace.fakes import Fakes
from pippin.capture.trace.internals import (
    DEFAULT_EXPORT_DYNAMO_CONFIG,
    DisableTorchFunction,
    FakeTensorMode,
    NonStrictTorchFunctionHandler,
    ShapeEnv,
    TracingContext,
    add_batch_dim,
    compiling_state_context,
    dynamo_config,
    make_fx,
    maybe_revert_all_patches,
    shape_config,
    tracing,
    use_lazy_graph_module,
)
from pippin.capture.trace.mutation import remove_mutation
from pippin.capture.trace.pooling import GlobalPooling
from pippin.capture.trace.quantized_ops import QuantizedOps
from pippin.capture.trace.recorder import NEEDS_DATA, Recorder, Untraceable, is_real
from pippin.capture.trace.recurrent import WholeRecurrentLayers
from pippin.capture.trace.replay import Replayer
from pippin.capture.trace_input import TraceInput
from pippin.errors import Refused
from pippin.quiet import quietly

Between = Callable[[list[Change]], None]
"""Runs between two calls, and is told what the first has changed in Python."""
_CALLS_OP = Replayer.call.__code__
_CAUGHT = (
    "data-dependent Python",
    "this raises for some values of a tensor and the model catches that, which a graph cannot do",
    "Choose between the results with torch.where or torch.cond, or let the error out.",
)


@dataclass
class Trace:
    """A graph that mutates nothing."""

    module: fx.GraphModule
    shape_env: ShapeEnv
    symbols: dict[str, sympy.Symbol]
    arguments: dict[str, Any]
    """By name, with fake tensors in them; so too the result."""
    result: Any
    inputs: list[fx.Node]
    outputs: list[fx.Node]
    held: dict[fx.Node, Tensor]
    updates: dict[Tensor, fx.Node]
    """The new value of each held tensor that the call writes to or replaces."""
    written: set[Tensor]
    replaced: list[tuple[Tensor, fx.Node]]
    """Once for each place where Python now keeps another tensor."""
    read: set[Tensor]
    changes: list[Change]
    """All else that the call changes in Python."""
    guards: list[Guard]
    assertions: list[Guard]


class TraceError(Exception):
    """The model raised while it was traced."""

    def __init__(self, cause: Exception, guards: list[Guard]) -> None:
        self.cause, self.guards = cause, guards
        self.is_from_tracing = isinstance(cause, (*NEEDS_DATA, Untraceable, Refused))
        """Whether PyTorch itself is sure not to raise this."""


@dataclass(frozen=True)
class Tracer:
    source: TraceInput
    objects: ObjectSnapshot
    changing: set[Tensor] = field(default_factory=set)
    """Held tensors whose values Python may not read while tracing."""
    widens: bool = False
    """Whether to trace the model as `model.float()` would be."""
    replays: bool = True
    """Whether a repeated call is copied, rather than worked out again."""
    is_size_oblivious: bool = True
    """Whether ops are traced without asking if a flexible size is 1. Some broadcasts cannot be."""
    keeps_composites: bool = True
    len_callers: dict[int, dict[str, Any]] = field(default_factory=dict)

    def trace(self, sizes: Mapping[str, int] | None = None, again: Between | None = None) -> Trace:
        """Traces a call at `sizes`. With `again`, it is one that follows a call with other inputs.

        Where a first attempt shows that the model needs other settings, it is traced anew.
        """
        run = _Run(self, sizes or {}, again)
        try:
            module = run.record()
        except TraceError as failed:
            if run.is_replay_unsafe():
                return replace(self, replays=False).trace(sizes, again)
            if self.is_size_oblivious and run.fakes.symbols and _is_from_op(failed.cause):
                return replace(self, is_size_oblivious=False).trace(sizes, again)
            raise
        if module.graph.find_nodes(op="call_function", target=add_batch_dim):
            # Only further down PyTorch's dispatcher has `vmap` become ordinary ops.
            return replace(self, keeps_composites=False).trace(sizes, again)
        if not run.recorder.len_callers.keys() <= self.len_callers.keys():
            self.len_callers.update(run.recorder.len_callers)
            return self.trace(sizes, again)
        if run.is_replay_unsafe():
            return replace(self, replays=False).trace(sizes, again)
        try:
            for site, place in () if again else run.assumptions.raise_sites.items():
                if not _Run(self, sizes or {}, None, site).lets_error_out(site):
                    raise Refused([refusal_at(place, *_CAUGHT, "data-dependent")])
            return run.finish(module)
        except Refused as refused:
            raise TraceError(refused, run.guards) from None


class _Run:
    """One run of the model under the tracer, and what it finds."""

    recorder: Recorder
    result: Any
    changes: list[Change]
    replaced: list[tuple[Tensor, Tensor]]

    def __init__(
        self,
        tracer: Tracer,
        sizes: Mapping[str, int],
        again: Between | None,
        raises_at: RaiseSite | None = None,
    ) -> None:
        self.tracer, self._sizes, self._again = tracer, sizes, again
        self.assumptions = Assumptions(tracer.objects.modules, raises_at)

    @property
    def guards(self) -> list[Guard]:
        return list(self.assumptions.tested.values())

    def record(self) -> fx.GraphModule:
        tracer = self.tracer
        with shape_config.patch(backed_size_oblivious=tracer.is_size_oblivious):  # type: ignore[attr-defined]
            self.fakes = Fakes(tracer.source, self._sizes, tracer.widens, self.assumptions)
            with _as_export(self.fakes.mode):
                # The model may change its arguments' containers, so the signature gets its own.
                self._arguments = tracer.source.named(*self.fakes.call())
                calls = [self.fakes.call() for _ in range(2 if self._again else 1)]
                self._given = _computed(calls[-1])
                try:
                    return make_fx(
                        lambda *_: self._make(calls),
                        pre_dispatch=tracer.keeps_composites,
                        _disable_torch_fn_metadata_mode=True,
                    )(*self._given, *_computed(calls[:-1]))
                except Exception as error:  # The model's own code may raise anything.
                    raise TraceError(self.assumptions.swallowed or error, self.guards) from error
                finally:
                    tracer.objects.restore()

    def is_replay_unsafe(self) -> bool:
        """Whether it matters that a copied result shares no memory with its operand.

        It also shares its count of writes with the original, by which `item()` is found stale.
        """
        recorder = self.recorder
        reads_data = len(self.assumptions.var_to_range) > len(self.fakes.symbols)
        is_stale = reads_data and any(map(mutates, recorder.tracer.graph.nodes))
        return bool(recorder.replayer.replayed) and (recorder.reads_memory or is_stale)

    def lets_error_out(self, site: RaiseSite) -> bool:
        """Whether what is raised at a site leaves the model, whatever the data and the sizes."""
        try:
            self.record()
        except TraceError as failed:
            after = failed.guards[self.assumptions.tests_before_raising :]
            is_certain = not failed.is_from_tracing and not any(guard.is_own for guard in after)
            return is_certain or not site.handlers
        return False

    def finish(self, module: fx.GraphModule) -> Trace:
        recorder, held = self.recorder, self.recorder.held
        placeholders = module.graph.find_nodes(op="placeholder")
        inputs = [node for node in placeholders if node not in held][: len(self._given)]
        with quietly(), shape_config.patch(backed_size_oblivious=self.tracer.is_size_oblivious):  # type: ignore[attr-defined]
            clean_up(module, inputs, held)
            written = remove_mutation(module)
        results: Any = module.graph.output_node().args[0]
        count = len(results) - len(self.replaced)
        updates = {tensor: written[node] for node, tensor in held.items() if node in written}
        replaced = list(zip((old for old, _ in self.replaced), results[count:], strict=True))
        last = updates | dict(replaced)
        return Trace(
            module=module,
            shape_env=self.assumptions,
            symbols=self.fakes.symbols,
            arguments=self._arguments,
            result=self.result,
            inputs=inputs,
            outputs=list(results[:count]),
            held=held,
            updates={old: new for old, new in last.items() if held.get(_uncast(new)) is not old},
            written=set(updates),
            replaced=replaced[: len(replaced) - len(recorder.rebound)],
            read=recorder.constants.read,
            changes=[change for change in self.changes if not is_state_like(change)],
            guards=self.guards,
            assertions=list(self.assumptions.asserted.values()),
        )

    def _make(self, calls: list[Any]) -> list[Any]:
        """Returns the last call's outputs, and then the tensors that it puts in place of others."""
        tracer, between = self.tracer, self._again
        recorder = Recorder(self.fakes, tracer.changing, tracer.widens, tracer.replays)
        self.recorder = recorder
        result = self._call(*calls[0])
        if between:
            # Only what the earlier call did to Python objects remains: the rest is state.
            for change in tracer.objects.changes():
                if is_state_like(change):
                    change.undo()
            between(tracer.objects.changes())
            recorder.forget()
            result = self._call(*calls[1])
        recorder.place_new_nodes()
        with DisableTorchFunction():
            self.result = nesting.map_leaves(recorder.substitute, nesting.without_caches(result))
            self.changes = tracer.objects.changes()
            pairs = [pair for change in self.changes for pair in replacements(change)]
            pairs = [(old, recorder.substitute(new)) for old, new in pairs]
            # `self.x += y` puts back the tensor that was there.
            self.replaced = [
                pair for pair in pairs if pair[1] is not recorder.stand_ins.get(pair[0])
            ]
            self.replaced += recorder.rebound.items()
        return [*_computed(self.result), *(new for _, new in self.replaced)]

    def _call(self, args: Any, kwargs: Any) -> Any:
        with (
            # Tracing needs none of fx's patches to `nn.Module` and `math`, which all threads see.
            maybe_revert_all_patches(),
            flexible_builtins(self.tracer.len_callers.values()),
            NonStrictTorchFunctionHandler(),
            self.recorder,
            WholeRecurrentLayers(),
            GlobalPooling(),
            QuantizedOps(),
            self.assumptions.running(is_own=True),
        ):
            result = call_model(self.tracer.source.function, args, kwargs)
        if self.assumptions.swallowed:
            raise self.assumptions.swallowed
        return result


def _is_from_op(error: Exception) -> bool:
    """Whether PyTorch found fault with an op's operands, as opposed to a `raise` of the model's."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    is_in_call = frame.f_code.co_filename.startswith(PYTORCH) or frame.f_code is _CALLS_OP
    return is_in_call and isinstance(error, AssertionError | IndexError | RuntimeError | ValueError)


def replacements(change: Change) -> list[tuple[Tensor, Tensor]]:
    """Each old tensor with its new one, if the change swaps only tensors, alone or in a tuple."""
    old, new = (x if isinstance(x, tuple | list) else (x,) for x in (change.old, change.new))
    old, new = nesting.leaves(old), nesting.leaves(new)
    are_tensors = all(map(is_real, old)) and all(map(torch.is_tensor, new))
    return list(zip(old, new, strict=True)) if are_tensors and len(old) == len(new) else []


def is_state_like(change: Change) -> bool:
    pairs = replacements(change)
    return bool(pairs) and all(has_same_form(*pair) for pair in pairs)


def has_same_form(old: Tensor, new: Tensor) -> bool:
    is_same_kind = new.dtype == old.dtype or (new.is_floating_point() and old.is_floating_point())
    return is_same_kind and str(tuple(new.shape)) == str(tuple(old.shape))


def _uncast(node: fx.Node) -> fx.Node:
    """Looks through copies and a cast: `self.to(x)` changes no buffer."""
    node = original(node)
    return original(node.all_input_nodes[0]) if operator_of(node) in CASTS else node


def _computed(item: Any) -> list[Any]:
    return [leaf for leaf in nesting.leaves(item) if isinstance(leaf, COMPUTED)]


@contextmanager
def _as_export(fake_mode: FakeTensorMode) -> Iterator[None]:
    """The settings under which `torch.export.export` traces."""
    with (
        quietly(),
        torch.inference_mode(False),
        torch.no_grad(),
        fake_mode,
        tracing(TracingContext(fake_mode)),
        dynamo_config.patch(dataclasses.asdict(DEFAULT_EXPORT_DYNAMO_CONFIG)),
        compiling_state_context(),
        use_lazy_graph_module(True),
    ):
        yield
