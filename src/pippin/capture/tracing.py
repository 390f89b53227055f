"""Runs a model on fake tensors under the tracer of `torch.export`, and keeps the bare graph.

`torch.export.export` itself goes on to verify, rename and compile that graph several times over,
and loses buffers that a submodule assigns to.
"""

import dataclasses
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch import Tensor, fx, nn
from torch._export.non_strict_utils import _NonStrictTorchFunctionHandler, _override_builtin_ops
from torch._export.utils import _compiling_state_context
from torch._functorch.predispatch import _add_batch_dim
from torch._guards import TracingContext, tracing
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.export._trace import DEFAULT_EXPORT_DYNAMO_CONFIG, _ignore_backend_decomps
from torch.fx._lazy_graph_module import _use_lazy_graph_module
from torch.fx.experimental import _config as shape_config
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from pippin.capture import nesting
from pippin.capture.fakes import Fakes
from pippin.capture.holdings import Change, Holdings
from pippin.capture.mapping import HALVES
from pippin.capture.mutation import remove_mutation
from pippin.capture.nodes import mutates
from pippin.capture.notes import Guard, call_model
from pippin.capture.origins import Author
from pippin.capture.pooling import GlobalPooling
from pippin.capture.recorder import Recorder, is_real
from pippin.capture.recurrent import WholeRecurrentLayers
from pippin.capture.signature import COMPUTED
from pippin.capture.subject import Subject
from pippin.capture.tidying import tidy
from pippin.quiet import quietly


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
    read: set[Tensor]
    changes: list[Change]
    """All that the call assigns to in Python."""
    guards: list[Guard]
    assertions: list[Guard]


class _Doubtful(Exception):
    """Copied results share PyTorch's count of writes, by which it tells that `item()` is stale."""


@dataclass
class Tracer:
    subject: Subject
    holdings: Holdings
    changing: set[Tensor] = field(default_factory=set)
    """Held tensors whose values Python may not read while tracing."""

    @property
    def widens(self) -> bool:
        """A model with 16-bit parameters is traced as `model.float()` would be."""
        held = self.holdings.tensors
        return any(isinstance(tensor, nn.Parameter) and tensor.dtype in HALVES for tensor in held)

    def trace(self, sizes: Mapping[str, int] | None = None, *, again: bool = False) -> Trace:
        """With `again`, the trace is of a call that follows one with other inputs."""
        with suppress(Exception), shape_config.patch(backed_size_oblivious=True):
            return self._trace(sizes or {}, again, replays=True)
        # As torch.export does it: each call is worked out, and no flexible size is taken to be 1.
        return self._trace(sizes or {}, again, replays=False)

    def _trace(
        self, sizes: Mapping[str, int], again: bool, replays: bool, keeps_composites: bool = True
    ) -> Trace:
        fakes = Fakes(self.subject, sizes, self.widens)
        run = _Run(self, fakes, replays)
        with _as_export(fakes.mode):
            # The model may change its arguments' containers, so the signature gets its own.
            arguments = self.subject.named(*fakes.call())
            calls = [fakes.call() for _ in range(1 + again)]
            given = _computed(calls[-1])
            try:
                module = make_fx(
                    lambda *_: run.make(calls),
                    pre_dispatch=keeps_composites,
                    _disable_torch_fn_metadata_mode=True,
                )(*given, *_computed(calls[:-1]))
            finally:
                self.holdings.restore()

        graph, recorder, held = module.graph, run.recorder, run.recorder.held
        if graph.find_nodes(op="call_function", target=_add_batch_dim):
            # Only further down PyTorch's dispatcher has `vmap` become ordinary ops.
            return self._trace(sizes, again, replays, keeps_composites=False)
        reads_data = len(fakes.shape_env.var_to_range) > len(fakes.symbols)
        if recorder.replayer.replayed and reads_data and any(map(mutates, graph.nodes)):
            raise _Doubtful
        inputs = [n for n in graph.find_nodes(op="placeholder") if n not in held][: len(given)]
        with quietly():
            tidy(module, inputs, held)
            written = remove_mutation(module)
        results: Any = graph.output_node().args[0]
        count = len(results) - len(run.replaced)
        updates = {tensor: written[node] for node, tensor in held.items() if node in written}
        return Trace(
            module=module,
            shape_env=fakes.shape_env,
            symbols=fakes.symbols,
            arguments=arguments,
            result=run.result,
            inputs=inputs,
            outputs=list(results[:count]),
            held=held,
            updates=updates | dict(zip(run.replaced, results[count:], strict=True)),
            read=recorder.read,
            changes=run.changes,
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
    replaced: dict[Tensor, Tensor] = field(init=False)

    def make(self, calls: list[Any]) -> list[Any]:
        """Returns the last call's outputs, and then the tensors that it puts in place of others."""
        tracer, holdings = self.tracer, self.tracer.holdings
        recorder = self.recorder = Recorder(
            self.fakes.mode, holdings.modules, tracer.changing, tracer.widens, self.replays
        )
        for index, (args, kwargs) in enumerate(calls):
            if index:
                # Only what the earlier call did to Python objects remains: the rest is state.
                for change in filter(replaces_tensor, holdings.changes()):
                    change.undo()
                recorder.stand_ins.clear()
            with (
                _NonStrictTorchFunctionHandler(),
                recorder,
                WholeRecurrentLayers(),
                GlobalPooling(),
            ):
                result = call_model(tracer.subject.function, args, kwargs)
        recorder.notes.catch_up(Author.USER)
        self.changes = holdings.changes()
        with torch._C.DisableTorchFunction():
            self.result = nesting.map_leaves(recorder.substitute, nesting.without_caches(result))
            self.replaced = {
                change.old: recorder.substitute(change.new)
                for change in filter(replaces_tensor, self.changes)
            }
        return [*_computed(self.result), *self.replaced.values()]


def replaces_tensor(change: Change) -> bool:
    return is_real(change.old) and isinstance(change.new, Tensor)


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
        torch._dynamo.config.patch(dataclasses.asdict(DEFAULT_EXPORT_DYNAMO_CONFIG)),
        _override_builtin_ops(),
        _ignore_backend_decomps(),
        _compiling_state_context(),
        _use_lazy_graph_module(True),
    ):
        yield
