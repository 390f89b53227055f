"""Runs a model on fake tensors under the tracer of `torch.export`, and keeps the bare graph.

`torch.export.export` itself goes on to verify, rename and compile that graph several times over,
and loses buffers that a submodule assigns to.
"""

import dataclasses
import itertools
import sys
import traceback
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor, fx, nn
from torch._dynamo.source import LocalSource
from torch._export import non_strict_utils
from torch._export.utils import _compiling_state_context
from torch._guards import TracingContext, tracing
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.export._trace import DEFAULT_EXPORT_DYNAMO_CONFIG, _ignore_backend_decomps
from torch.fx._lazy_graph_module import _use_lazy_graph_module
from torch.fx.experimental import _config as shape_config
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from pippin.capture import nesting
from pippin.capture.dims import Flexible, Form, Multiple, between
from pippin.capture.holdings import Change, Holdings
from pippin.capture.mutation import mutates, remove_mutation
from pippin.capture.origins import Author, author_of, place_of, source_among
from pippin.capture.recorder import HALVES, Recorder, is_real
from pippin.capture.recurrent import WholeRecurrentLayers
from pippin.capture.signature import COMPUTED
from pippin.capture.subject import Subject
from pippin.capture.tidying import tidy
from pippin.package.program import Origin
from pippin.quiet import quietly


class Guard(NamedTuple):
    """Something that tracing took to be true of the sizes, or of the data."""

    condition: sympy.Basic
    place: Origin
    is_pytorchs: bool
    """Whether it comes from inside one of PyTorch's calls, rather than from the model's code."""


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
    is_widened: bool


@dataclass
class Tracer:
    subject: Subject
    holdings: Holdings
    changing: set[Tensor] = field(default_factory=set)
    """Held tensors whose values Python may not read while tracing."""

    def trace(self, sizes: Mapping[str, int] | None = None, *, again: bool = False) -> Trace:
        """With `again`, the trace is of a call that follows one with other inputs."""
        # Sizes are taken to go down to 1 if PyTorch can trace that, and else to be 2 or more.
        with suppress(Exception), shape_config.patch(backed_size_oblivious=True):
            run = _Run(self, sizes or {}, again, replays=True)
            traced = run.trace()
            if not run.is_doubtful:
                return traced
        return _Run(self, sizes or {}, again, replays=False).trace()


class _Run:
    def __init__(
        self, tracer: Tracer, sizes: Mapping[str, int], again: bool, replays: bool
    ) -> None:
        self._subject, self._holdings = tracer.subject, tracer.holdings
        self._changing, self._again, self._replays = tracer.changing, again, replays
        self._paths = {id(module): path for module, path in self._holdings.modules.items()}
        self._widens = any(
            isinstance(tensor, nn.Parameter) and tensor.dtype in HALVES
            for tensor in self._holdings.tensors
        )
        self._shape_env = ShapeEnv(tracked_fakes=[], trace_asserts=True)
        with torch._functorch.config.patch(fake_tensor_allow_unsafe_data_ptr_access=False):
            self._fake_mode = FakeTensorMode(
                shape_env=self._shape_env, allow_non_fake_inputs=True, export=True
            )
        self._sizes = {
            name: self._symbol(name, flexible, sizes.get(name, flexible.traced))
            for name, flexible in self._subject.dims.flexible.items()
        }
        self._recorder: Recorder | None = None
        self._guards: list[Guard] = []
        self._assertions: dict[sympy.Basic, Guard] = {}
        self.is_doubtful = False

    def trace(self) -> Trace:
        symbols = {name: size.node.expr for name, size in self._sizes.items()}
        with _as_export(self._fake_mode):
            calls = [self._fake_call() for _ in range(1 + self._again)]
            given = [[x for x in nesting.leaves(call) if isinstance(x, COMPUTED)] for call in calls]
            arguments = self._subject.named(*self._fake_call())

            def run(*_: Any) -> list[Any]:
                return self._run(calls)

            try:
                traced = make_fx(run, pre_dispatch=True, _disable_torch_fn_metadata_mode=True)
                module = traced(*itertools.chain(*reversed(given)))
            finally:
                self._holdings.restore()
        assert self._recorder is not None
        graph, held = module.graph, self._recorder.held
        inputs = [n for n in graph.find_nodes(op="placeholder", sort=True) if n not in held]
        # Copied results share PyTorch's record of writes, by which it tells when `item()` is stale.
        reads_data = len(self._shape_env.var_to_range) > len(self._sizes)
        self.is_doubtful = (
            self._recorder.replayer.replayed > 0 and reads_data and any(map(mutates, graph.nodes))
        )
        inputs = inputs[: len(given[-1])]
        with quietly():
            tidy(module, inputs, held)
            written = remove_mutation(module)
        self._note_guards(is_pytorchs=True, place=Origin())
        results = list(graph.output_node().args[0])  # type: ignore[arg-type]
        count = len(results) - len(self._replaced)
        updates = {tensor: written[node] for node, tensor in held.items() if node in written}
        updates |= dict(zip(self._replaced, results[count:], strict=True))
        return Trace(
            module=module,
            shape_env=self._shape_env,
            symbols=symbols,
            arguments=arguments,
            result=self._result,
            inputs=inputs,
            outputs=results[:count],
            held=held,
            updates=updates,
            read=self._recorder.read,
            changes=self._changes,
            guards=self._guards,
            assertions=list(self._assertions.values()),
            is_widened=self._widens,
        )

    def _run(self, calls: list[Any]) -> list[Any]:
        recorder = self._recorder = Recorder(
            self._fake_mode,
            self._changing,
            self._on_call,
            widens=self._widens,
            replays=self._replays,
        )
        self._graph = recorder.tracer.graph
        self._placed = self._graph._root.prev
        for index, (args, kwargs) in enumerate(calls):
            if index:
                self._forget_tensors(recorder)
            with (
                non_strict_utils._NonStrictTorchFunctionHandler(),
                recorder,
                WholeRecurrentLayers(),
            ):
                result = self._subject.function(*args, **kwargs)
        self._on_call(True)
        self._changes = self._holdings.changes()
        with torch._C.DisableTorchFunction():
            self._result = nesting.map_leaves(recorder.substitute, nesting.without_caches(result))
            self._replaced = {
                change.old: recorder.substitute(change.new)
                for change in self._changes
                if replaces_tensor(change)
            }
        outputs = [leaf for leaf in nesting.leaves(self._result) if isinstance(leaf, COMPUTED)]
        return [*outputs, *self._replaced.values()]

    def _forget_tensors(self, recorder: Recorder) -> None:
        """Undoes what becomes state, and leaves only what a call does to Python objects."""
        for change in filter(replaces_tensor, self._holdings.changes()):
            change.undo()
        recorder.stand_ins.clear()

    def _on_call(self, is_beginning: bool) -> None:
        """Gives the nodes and guards that have appeared since last time their place in the code."""
        has_guards = len(self._shape_env.guards) > len(self._guards)
        if (
            self._placed.next.op == "root"
            and not has_guards
            and not self._shape_env.deferred_runtime_asserts
        ):
            return
        place = place_of(own_frames(traceback.walk_stack(sys._getframe())), self._paths)
        while (node := self._placed.next).op != "root":
            node.meta["place"], self._placed = place, node
        self._note_guards(not is_beginning, place)

    def _note_guards(self, is_pytorchs: bool, place: Origin) -> None:
        for condition, where, _ in self._shape_env.guards[len(self._guards) :]:
            frame = where.framework_loc
            if is_pytorchs or isinstance(frame, str | None) or not author_of(frame.filename):
                self._guards.append(Guard(condition, place, True))
            else:
                source = source_among([(frame.filename, frame.lineno or 0)])
                is_closer = author_of(frame.filename) is Author.USER or not place.source
                own = Origin(place.module, source) if is_closer else place
                self._guards.append(Guard(condition, own, False))
        for each in itertools.chain(*self._shape_env.deferred_runtime_asserts.values()):
            self._assertions.setdefault(each.expr, Guard(each.expr, place, is_pytorchs))

    def _symbol(self, name: str, flexible: Flexible, hint: int) -> torch.SymInt:
        env, source = self._shape_env, LocalSource(name)
        reaches_one = shape_config.backed_size_oblivious
        if flexible.is_number:
            symbol, lower = (
                env.create_unspecified_symbol(hint, source, DimDynamic.DYNAMIC),
                flexible.lower,
            )
        else:
            symbol = env.create_symbol(
                hint, source, DimDynamic.DYNAMIC, do_not_specialize_zero_one=reaches_one
            )
            lower = max(flexible.lower, 1 if reaches_one else 2)
        # A range of one value would make the size a constant.
        allowed = between(lower, max(flexible.upper, lower + 1, 3))
        env._constrain_range(symbol, allowed.lower, allowed.upper)
        return env.create_symintnode(symbol, hint=hint, source=source)  # type: ignore[return-value]

    def _fake_call(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        call = self._subject.args, self._subject.kwargs
        pairs = zip(nesting.leaves(call), self._subject.dims.forms, strict=True)
        return nesting.with_leaves(call, itertools.starmap(self._fake, pairs))

    def _fake(self, example: Any, form: Form) -> Any:
        if form is None:
            return example
        if isinstance(form, Multiple):
            return self._size(form)
        dtype = torch.float32 if self._widens and example.dtype in HALVES else example.dtype
        return torch.empty(list(map(self._size, form)), dtype=dtype)

    def _size(self, size: int | Multiple) -> Any:
        return size if isinstance(size, int) else self._sizes[size.name] * size.factor + size.offset


def replaces_tensor(change: Change) -> bool:
    return is_real(change.old) and isinstance(change.new, Tensor)


def own_frames(frames: Iterator[Any]) -> Iterator[Any]:
    """Of frames that come innermost first, those inside the traced call."""
    return itertools.takewhile(lambda pair: pair[0].f_code is not _Run._run.__code__, frames)


@contextmanager
def _as_export(fake_mode: FakeTensorMode) -> Iterator[None]:
    """The settings under which `torch.export.export` traces."""
    with ExitStack() as stack:
        for context in (
            quietly(),
            torch.inference_mode(False),
            torch.no_grad(),
            fake_mode,
            tracing(TracingContext(fake_mode)),
            torch._dynamo.config.patch(dataclasses.asdict(DEFAULT_EXPORT_DYNAMO_CONFIG)),
            non_strict_utils._override_builtin_ops(),
            _ignore_backend_decomps(),
            _compiling_state_context(),
            _use_lazy_graph_module(True),
        ):
            stack.enter_context(context)
        yield
