"""Runs a model on fake tensors under the tracer of `torch.export`, and keeps the bare graph.

`torch.export.export` itself goes on to verify, rename and compile that graph several times over,
and loses buffers that a submodule assigns to.
"""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from pippin.capture import nesting
from pippin.capture.nodes import CASTS, mutates, operator_of, original
from pippin.capture.origins import Provenance
from pippin.capture.signature import COMPUTED
from pippin.capture.state.objects import ObjectSnapshot
from pippin.capture.state.places import Change
from pippin.capture.trace.cleanup import clean_up
from pippin.capture.trace.equivalents import flexible_len, flexible_math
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
    ignore_backend_decomps,
    make_fx,
    override_builtin_ops,
    shape_config,
    tracing,
    use_lazy_graph_module,
)
from pippin.capture.trace.mutation import remove_mutation
from pippin.capture.trace.notes import Guard, call_model
from pippin.capture.trace.pooling import GlobalPooling
from pippin.capture.trace.recorder import Recorder, is_real
from pippin.capture.trace.recurrent import WholeRecurrentLayers
from pippin.capture.trace_input import TraceInput
from pippin.quiet import quietly

Between = Callable[[list[Change]], None]
"""Runs between two calls, and is told what the first has changed in Python."""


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


class ReplayUnsafe(Exception):
    """Copied results share PyTorch's count of writes, by which it tells that `item()` is stale."""


@dataclass
class Tracer:
    source: TraceInput
    objects: ObjectSnapshot
    changing: set[Tensor] = field(default_factory=set)
    """Held tensors whose values Python may not read while tracing."""
    widens: bool = False
    """Whether to trace the model as `model.float()` would be."""
    len_callers: dict[int, dict[str, Any]] = field(default_factory=dict)

    def trace(self, sizes: Mapping[str, int] | None = None, again: Between | None = None) -> Trace:
        """With `again`, the trace is of a call that follows one with other inputs."""
        with (
            suppress(Exception),
            shape_config.patch(  # type: ignore[attr-defined]
                backed_size_oblivious=True
            ),
        ):
            return self._trace(sizes or {}, again, replays=True)
        # As torch.export does it: each call is worked out, and no flexible size is taken to be 1.
        return self._trace(sizes or {}, again, replays=False)

    def _trace(
        self,
        sizes: Mapping[str, int],
        again: Between | None,
        replays: bool,
        keeps_composites: bool = True,
    ) -> Trace:
        fakes = Fakes(self.source, sizes, self.widens)
        run = _Run(self, fakes, replays)
        with _as_export(fakes.mode):
            # The model may change its arguments' containers, so the signature gets its own.
            arguments = self.source.named(*fakes.call())
            calls = [fakes.call() for _ in range(2 if again else 1)]
            given = _computed(calls[-1])
            try:
                module = make_fx(
                    lambda *_: run.make(calls, again),
                    pre_dispatch=keeps_composites,
                    _disable_torch_fn_metadata_mode=True,
                )(*given, *_computed(calls[:-1]))
            finally:
                self.objects.restore()

        graph, recorder, held = module.graph, run.recorder, run.recorder.held
        if graph.find_nodes(op="call_function", target=add_batch_dim):
            # Only further down PyTorch's dispatcher has `vmap` become ordinary ops.
            return self._trace(sizes, again, replays, keeps_composites=False)
        if not recorder.len_callers.keys() <= self.len_callers.keys():
            self.len_callers |= recorder.len_callers
            return self._trace(sizes, again, replays, keeps_composites)
        reads_data = len(fakes.shape_env.var_to_range) > len(fakes.symbols)
        if recorder.replayer.replayed and reads_data and any(map(mutates, graph.nodes)):
            raise ReplayUnsafe
        inputs = [n for n in graph.find_nodes(op="placeholder") if n not in held][: len(given)]
        with quietly():
            clean_up(module, inputs, held)
            written = remove_mutation(module)
        results: Any = graph.output_node().args[0]
        count = len(results) - len(run.replaced)
        updates = {tensor: written[node] for node, tensor in held.items() if node in written}
        replaced = list(zip((old for old, _ in run.replaced), results[count:], strict=True))
        last = updates | dict(replaced)
        return Trace(
            module=module,
            shape_env=fakes.shape_env,
            symbols=fakes.symbols,
            arguments=arguments,
            result=run.result,
            inputs=inputs,
            outputs=list(results[:count]),
            held=held,
            updates={old: new for old, new in last.items() if held.get(_uncast(new)) is not old},
            written=set(updates),
            replaced=replaced[: len(replaced) - len(recorder.rebound)],
            read=recorder.constants.read,
            changes=[change for change in run.changes if not is_state_like(change)],
            guards=recorder.notes.guards,
            assertions=list(recorder.notes.assertions.values()),
        )


@dataclass
class _Run:
    """The part of a trace that happens under the tracer, and what it finds."""

    tracer: Tracer
    fakes: Fakes
    replays: bool
    recorder: Recorder = field(init=False)
    result: Any = field(init=False)
    changes: list[Change] = field(init=False)
    replaced: list[tuple[Tensor, Tensor]] = field(init=False)

    def make(self, calls: list[Any], between: Between | None) -> list[Any]:
        """Returns the last call's outputs, and then the tensors that it puts in place of others."""
        tracer = self.tracer
        recorder = self.recorder = Recorder(
            self.fakes, tracer.objects.modules, tracer.changing, tracer.widens, self.replays
        )
        result = self._call(*calls[0])
        if between:
            # Only what the earlier call did to Python objects remains: the rest is state.
            for change in tracer.objects.changes():
                if is_state_like(change):
                    change.undo()
            between(tracer.objects.changes())
            recorder.forget()
            result = self._call(*calls[1])
        recorder.notes.catch_up(Provenance.USER)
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
        recorder = self.recorder
        with (
            flexible_len(self.tracer.len_callers.values()),
            NonStrictTorchFunctionHandler(),
            recorder,
            WholeRecurrentLayers(),
            GlobalPooling(),
        ):
            result = call_model(self.tracer.source.function, args, kwargs)
        if recorder.swallowed:
            raise recorder.swallowed
        return result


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
    """A tensor that is only moved or recast, as by `self.to(x)`, has not changed."""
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
        override_builtin_ops(),
        flexible_math(),
        ignore_backend_decomps(),
        compiling_state_context(),
        use_lazy_graph_module(True),
    ):
        yield
