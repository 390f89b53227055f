"""Runs a model on fake tensors under the tracer of `torch.export`, and keeps the bare graph.

`torch.export.export` itself goes on to verify, rename and compile that graph several times over,
and loses buffers that a submodule assigns to.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any, cast

import torch
from torch import Tensor, fx

from pippin.capture import nesting
from pippin.capture.movement import CASTS
from pippin.capture.nodes import is_draw, mutates, operator_of, original, value_sources
from pippin.capture.origins import call_model, refusal_at
from pippin.capture.signature import COMPUTED
from pippin.capture.state.objects import ObjectSnapshot
from pippin.capture.state.places import Change
from pippin.capture.trace.assumptions import Assumptions, Guard, RaiseSite
from pippin.capture.trace.branches import Ways
from pippin.capture.trace.changes import Changes, replacements, sort_changes
from pippin.capture.trace.cleanup import clean_up
from pippin.capture.trace.detectors import without_loops_over_detections
from pippin.capture.trace.fakes import Fakes
from pippin.capture.trace.forks import DATA_DEPENDENT, Way
from pippin.capture.trace.hashing import SizesAsKeys
from pippin.capture.trace.internals import (
    DEFAULT_EXPORT_DYNAMO_CONFIG,
    DisableTorchFunction,
    FakeTensorMode,
    NonStrictTorchFunctionHandler,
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
from pippin.capture.trace.numbers import flexible_builtins
from pippin.capture.trace.packing import PackedSequences
from pippin.capture.trace.pooling import GlobalPooling
from pippin.capture.trace.quantized_ops import QuantizedOps
from pippin.capture.trace.recorder import Recorder
from pippin.capture.trace.recurrent import WholeRecurrentLayers
from pippin.capture.trace.result import Trace, TraceError
from pippin.capture.trace.torchscript import interpreted_torchscript
from pippin.capture.trace_input import TraceInput
from pippin.errors import Refused
from pippin.isolation import patched_in_this_thread
from pippin.package.program import Origin
from pippin.quiet import quietly

Between = Callable[[list[Change]], None]
"""Runs between two calls, and is told what the first has changed in Python."""
_SEEDED = (
    "torch.manual_seed",
    "the model seeds its own noise, and Core ML cannot draw PyTorch's sequence",
    "Draw the numbers in __init__, and keep them in a buffer.",
)
_CAUGHT = (
    DATA_DEPENDENT,
    "this raises for some values of a tensor and the model catches that, which a graph cannot do",
    "Choose between the results with torch.where or torch.cond, or let the error out.",
)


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
    builtin_callers: dict[tuple[int, str], dict[str, Any]] = field(default_factory=dict)
    fixes_keys: bool = False
    """Whether a flexible size is fixed where it is a key, as it must be for a table."""
    finds_kept: bool = False
    """Whether to find the tensors that a call leaves where the model had none like them."""
    passes_obstacles: bool = False
    """Whether a guess will do where Python needs the data. Such a graph is not the model's."""

    def trace(self, sizes: Mapping[str, int] | None = None, again: Between | None = None) -> Trace:
        """Traces a call at `sizes`. With `again`, it follows a call with other inputs."""
        trace_way = functools.partial(self._trace_way, sizes or {}, again)
        return trace_way(Way()) if self.passes_obstacles else Ways(trace_way).joined()

    def _trace_way(self, sizes: Mapping[str, int], again: Between | None, way: Way) -> Trace:
        """Where a first attempt shows that the model needs other settings, it is traced anew."""
        run, module, failure = _Run(self, sizes, again, way), None, None
        try:
            module = run.record()
        except TraceError as failed:
            failure = failed
        if (better := self._better(run, failure)) is not None:
            return better._trace_way(sizes, again, way)
        if (obstacles := run.assumptions.forks.obstacles) and not self.passes_obstacles:
            # The other answers lead to the obstacles in the other arms.
            other = _Run(self, sizes, again, way._replace(guess=False))
            with suppress(TraceError):
                other.record()
            if failure is None or not failure.is_from_tracing:
                failure = TraceError(Refused([]), run.guards)
            failure.obstacles = [*obstacles, *other.assumptions.forks.obstacles]
        if failure or module is None:
            raise cast(TraceError, failure)
        try:
            for site, place in () if again else run.assumptions.raise_sites.items():
                if not _Run(self, sizes, None, way, site).lets_error_out(site):
                    raise Refused([refusal_at(place, *_CAUGHT, "data-dependent")])
            return run.finish(module)
        except Refused as refused:
            raise TraceError(refused, run.guards) from None

    def _better(self, run: "_Run", failure: TraceError | None) -> "Tracer | None":
        """The tracer to try again with, if the run has shown that this one will not do."""
        if run.recorder.tracer.graph.find_nodes(op="call_function", target=add_batch_dim):
            # Only further down PyTorch's dispatcher has `vmap` become ordinary ops.
            return replace(self, keeps_composites=False)
        if not run.assumptions.builtin_callers.keys() <= self.builtin_callers.keys():
            self.builtin_callers.update(run.assumptions.builtin_callers)
            return self
        if not self.fixes_keys and run.keys.is_unsafe():
            return replace(self, fixes_keys=True)
        if run.is_replay_unsafe():
            return replace(self, replays=False)
        if failure and failure.is_from_op and self.is_size_oblivious and run.fakes.symbols:
            return replace(self, is_size_oblivious=False)
        return None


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
        way: Way,
        raises_at: RaiseSite | None = None,
    ) -> None:
        self.tracer, self._sizes, self._again = tracer, sizes, again
        self._seeded_at: Origin | None = None
        self._kept: dict[str, Tensor] = {}
        self._earlier: list[Guard] = []
        """What the first of two calls has asserted."""
        self.assumptions = Assumptions(tracer.objects.modules, way, raises_at)
        self.keys = SizesAsKeys(self.assumptions, tracer.fixes_keys)

    @property
    def guards(self) -> list[Guard]:
        return list(self.assumptions.tested.values())

    def record(self) -> fx.GraphModule:
        tracer = self.tracer
        with shape_config.patch(backed_size_oblivious=tracer.is_size_oblivious):  # type: ignore[attr-defined]
            self.fakes = Fakes(tracer.source, self._sizes, tracer.widens, self.assumptions)
            with _as_export(self.fakes.mode), self.keys.allowed():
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
                    failed = TraceError(self.assumptions.swallowed or error, self.guards)
                    failed.forks = self.assumptions.forks.taken
                    raise failed from error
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
            is_guess = failed.is_from_tracing or self.assumptions.forks.obstacles
            is_certain = not is_guess and not any(guard.is_own for guard in after)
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
        if self._seeded_at and any(map(is_draw, value_sources(results))):
            raise Refused([refusal_at(self._seeded_at, *_SEEDED)])
        end = len(results) - len(self._kept)
        results, kept = results[:end], results[end:]
        count = len(results) - len(self.replaced)
        updates = {tensor: written[node] for node, tensor in held.items() if node in written}
        replaced = list(zip((old for old, _ in self.replaced), results[count:], strict=True))
        last = updates | dict(replaced)
        return Trace(
            module=module,
            shape_env=self.assumptions,
            fake_mode=self.fakes.mode,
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
            changes=self.changes,
            guards=self.guards,
            assertions=[x for x in self.assumptions.asserted.values() if x not in self._earlier],
            kept=dict(zip(self._kept, kept, strict=True)),
            forks=self.assumptions.forks.taken,
        )

    def _make(self, calls: list[Any]) -> list[Any]:
        """Returns the last call's outputs, and then the tensors that it puts in place of others."""
        tracer, between = self.tracer, self._again
        recorder = Recorder(self.fakes, tracer.changing, tracer.widens, tracer.replays)
        self.recorder = recorder
        result = self._call(*calls[0])
        if between:
            # Only what the earlier call did to Python objects remains: the rest is state.
            with DisableTorchFunction():
                for change in self._changes().swaps:
                    change.undo()
            self.keys.compare_with_old_keys(changes := tracer.objects.changes())
            between(changes)
            self._forget_call()
            result = self._call(*calls[1])
        recorder.place_new_nodes()
        with DisableTorchFunction():
            self.result = nesting.map_leaves(
                recorder.substitute, nesting.without_caches(result, calls)
            )
            swaps, refills, others = self._changes()
            self.changes = [*others, *refills]
            self.keys.compare_with_old_keys(others)
            pairs = [pair for change in (*swaps, *others) for pair in replacements(change)]
            pairs = [(old, recorder.substitute(new)) for old, new in pairs]
            # `self.x += y` puts back the tensor that was there.
            self.replaced = [
                pair for pair in pairs if pair[1] is not recorder.stand_ins.get(pair[0])
            ]
            self.replaced += recorder.rebound.items()
            if tracer.finds_kept:
                swapped = {new for change in swaps for _, new in replacements(change)}
                now = ObjectSnapshot(tracer.objects.roots).tensors
                known = swapped | tracer.objects.tensors.keys()
                self._kept = {now[x]: recorder.substitute(x) for x in now if x not in known}
        new = (new for _, new in self.replaced)
        return [*_computed(self.result), *new, *self._kept.values()]

    def _changes(self) -> Changes:
        return sort_changes(self.tracer.objects.changes(), self.recorder, self.tracer.changing)

    def _forget_call(self) -> None:
        """Sets apart what the first of two calls has drawn, asserted and tested."""
        self.recorder.forget()
        self._earlier = list(self.assumptions.asserted.values())
        self.assumptions.forks.start_next_call()
        for node in self.recorder.tracer.graph.nodes:
            node.meta["is_of_earlier_call"] = True

    def _call(self, args: Any, kwargs: Any) -> Any:
        with (
            # Tracing needs none of fx's patches to `nn.Module` and `math`, which all threads see.
            maybe_revert_all_patches(),
            flexible_builtins(self.tracer.builtin_callers),
            without_loops_over_detections(),
            interpreted_torchscript(),
            patched_in_this_thread(torch, "manual_seed", self._seed),
            NonStrictTorchFunctionHandler(),
            self.recorder,
            WholeRecurrentLayers(),
            PackedSequences(),
            GlobalPooling(),
            QuantizedOps(),
            self.assumptions.running(is_own=True),
        ):
            result = call_model(self.tracer.source.function, args, kwargs)
        if self.assumptions.swallowed:
            raise self.assumptions.swallowed
        return result

    def _seed(self, _: int) -> None:
        self._seeded_at = self.assumptions.place()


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
