"""Pippin's partitioner, in the form that `to_edge_transform_and_lower` takes."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

import torch
from executorch.exir.backend import partitioner as base
from executorch.exir.backend.compile_spec_schema import CompileSpec
from executorch.exir.delegate import executorch_call_delegate
from executorch.exir.program._program import _remove_invalid_ops_for_not_decompose
from torch import fx
from torch.export import ExportedProgram
from torch.fx.passes.infra.pass_base import PassResult

from pippin.capture.program import Capture
from pippin.capture.trace.internals import OpOverload
from pippin.checker import state_avoids_neural_engine
from pippin.errors import PippinError, Refusal, Refused
from pippin.executorch.backend import Backend
from pippin.executorch.edge import read_program
from pippin.executorch.host import DelegateHost
from pippin.executorch.kernels import has_kernel, ops_without_kernels, passes_verifier
from pippin.executorch.preparing import prepared
from pippin.executorch.specs import Settings, without_neural_engine
from pippin.package.program import Model
from pippin.partition import Partition, Segment, log_refusals, partition, sizes
from pippin.partition.summary import computes, refusal_at
from pippin.quiet import quietly

_LOG = logging.getLogger(__name__)
_SKIPPED = "it is in skip_ops_for_coreml_delegation"
_ELSEWHERE = "another backend has it"
_TAG = "delegation_tag"


class Partitioner(base.Partitioner):
    """Takes the place of ExecuTorch's `CoreMLPartitioner`, and has the same options.

    Args:
        skip_ops_for_coreml_delegation: Ops to leave to the CPU, such as "aten.mm.default".
        compile_specs: From `compile_specs`, or from `CoreMLBackend.generate_compile_specs`.
        take_over_mutable_buffer: Whether mutable buffers become Core ML state where they can.
        lower_full_graph: Whether a call that Core ML cannot run is an error.
        take_over_constant_data: Whether weights go inside the segments, or are passed to them.
    """

    full_graph_advice = "Or pass lower_full_graph=False to run these calls on the CPU."

    def __init__(
        self,
        *,
        skip_ops_for_coreml_delegation: Sequence[str] | None = None,
        compile_specs: Sequence[CompileSpec] | None = None,
        take_over_mutable_buffer: bool | None = True,
        lower_full_graph: bool = False,
        take_over_constant_data: bool = True,
    ) -> None:
        super().__init__()
        self.skip_ops_for_coreml_delegation = list(skip_ops_for_coreml_delegation or ())
        self.take_over_mutable_buffer = take_over_mutable_buffer
        self.lower_full_graph = lower_full_graph
        self.take_over_constant_data = take_over_constant_data
        self.delegation_spec = base.DelegationSpec(Backend.__name__, list(compile_specs or ()))
        self.partitions: list[Partition] = []
        """Of each program that this has been given, in order."""
        self._settings = Settings.of(compile_specs or ())
        self._preserved: tuple[ExportedProgram | None, list[OpOverload]] = None, []
        takes_all = take_over_mutable_buffer and take_over_constant_data
        if lower_full_graph and (skip_ops_for_coreml_delegation or not takes_all):
            raise PippinError(
                "lower_full_graph=True leaves no op, buffer or constant to ExecuTorch. Leave out"
                " the options that would."
            )
        if self._settings.listed_shapes and not lower_full_graph:
            raise PippinError("Enumerated shapes need lower_full_graph=True.")

    def transform_for_pre_decomposition(self, exported_program: ExportedProgram) -> ExportedProgram:
        return prepared(exported_program)

    def ops_to_not_decompose(
        self, ep: ExportedProgram
    ) -> tuple[list[OpOverload], Callable[[fx.Node], bool] | None]:
        ops = self._whole_ops(ep)
        if all(map(passes_verifier, ops)):
            return ops, None
        # Only if it is given a test of calls does ExecuTorch let through an op outside Core ATen
        # that it cannot decompose. It then keeps fewer kinds of op whole.
        with quietly():
            return _remove_invalid_ops_for_not_decompose(ops), lambda call: True

    def partition(self, exported_program: ExportedProgram) -> base.PartitionResult:
        self._preserved = None, []
        cut = self._cut(exported_program)
        _require_kernels(cut)
        _require_writes(cut, exported_program)
        log_gaps(cut)
        self.partitions.append(cut)

        nodes = {node.name: node for node in exported_program.graph.nodes}
        for state in cut.host_states if self.take_over_mutable_buffer else ():
            # Without this, a buffer that ExecuTorch keeps starts as whatever was in memory.
            nodes[state.before.name].meta["et_init_buffer"] = True
        tags = {}
        for number, segment in enumerate(cut.segments):
            tag = f"pippin{number}"
            tags[tag] = self._spec_for(segment)
            read = (item for call in segment.calls for item in call.all_input_nodes)
            weights = filter(cut.capture.weights.__contains__, read)
            for node in (*segment.calls, *weights, *(state.before for state in segment.states)):
                # ExecuTorch copies a weight for each user that has another tag.
                nodes[node.name].meta.setdefault(_TAG, tag)
        return base.PartitionResult(exported_program, tags)

    def _whole_ops(self, program: ExportedProgram) -> list[OpOverload]:
        """An op stays whole if all its calls go to Core ML: the CPU has kernels only for parts."""
        if program.dialect == "EDGE":
            return []
        if self._preserved[0] is not program:
            cut = self._cut(program)
            _require_kernels(cut)
            calls = (call for segment in cut.segments for call in segment.calls)
            delegated = dict.fromkeys(call.target for call in calls if computes(call))
            left = {call.target for call in _with_nested(cut.capture, cut.reasons)}
            kept = (op for op in delegated if isinstance(op, OpOverload) and op not in left)
            self._preserved = program, list(filter(_is_plain, kept))
        return self._preserved[1]

    def _spec_for(self, segment: Segment) -> base.DelegationSpec:
        backend, specs = self.delegation_spec
        model = Model(self._settings.target, {"main": segment.lowered.function})
        if state_avoids_neural_engine(model):
            specs = without_neural_engine(specs)
        return base.DelegationSpec(backend, specs)

    def _cut(self, program: ExportedProgram) -> Partition:
        capture = read_program(program, self.take_over_constant_data)
        kept = [] if self.take_over_mutable_buffer else [state.name for state in capture.states]
        cut = partition(
            capture,
            self._settings.target,
            host=DelegateHost(capture, has_final_strides=program.dialect == "EDGE"),
            on_cpu=dict(self._left_out(capture)),
            host_states=kept,
            precise=not self._settings.is_half,
        )
        if self.lower_full_graph:
            left = [
                call for call, why in cut.reasons.items() if computes(call) and why != _ELSEWHERE
            ]
            refusals = list(cut.refusals.values()) or [_refusal(cut, call) for call in left]
            if refusals:
                raise Refused(refusals, self.full_graph_advice)
        return cut

    def _left_out(self, capture: Capture) -> Iterator[tuple[fx.Node, str]]:
        skipped = {name.lower() for name in self.skip_ops_for_coreml_delegation}
        for node in capture.graph.nodes:
            if node.target is executorch_call_delegate:
                yield node, _ELSEWHERE
            elif node.op == "call_function" and skipped and not skipped.isdisjoint(_aliases(node)):
                yield node, _SKIPPED


def log_gaps(cut: Partition) -> None:
    log_refusals(cut.refusals.values())
    for op in dict.fromkeys(call.target for call in cut.reasons if not has_kernel(call.target)):
        _LOG.warning("ExecuTorch has no portable kernel for %s: the app must register one.", op)
    if any(sizes.is_size(call) and len(call.users) > 1 for call in cut.reasons):
        _LOG.warning(
            "Calls that share a flexible size stay on the CPU together. To free them, pass"
            " transform_passes=[pippin.executorch.localize_sizes]."
        )


def _require_kernels(cut: Partition) -> None:
    """An app is taken to bring the kernels of its own ops, and of those that it asks to skip."""
    refusals = [
        replace(
            _refusal(cut, call), reason=f"{reason}; and ExecuTorch has no portable kernel for {op}"
        )
        for call, reason in cut.reasons.items()
        if reason != _SKIPPED
        for op in ops_without_kernels(call)[:1]
        if op.namespace == "aten"
    ]
    if refusals:
        raise Refused(
            refusals,
            "If your app has its own kernel, name the op in skip_ops_for_coreml_delegation. An"
            " .mlpackage converted with fallback=True runs such calls through PyTorch.",
        )


def _require_writes(cut: Partition, program: ExportedProgram) -> None:
    """`prepared` mends this, but only `to_edge_transform_and_lower` calls for it."""
    buffers = program.graph_signature.inputs_to_buffers
    for state in cut.host_states:
        if state.after is not state.before and (source := buffers.get(state.after.name)):
            raise PippinError(
                f"ExecuTorch would drop the copy of {source} into {state.name}. Copy a clone of it."
            )


def localize_sizes(module: fx.GraphModule) -> PassResult:
    """A transform pass that lets the calls which use a flexible size go to different segments."""
    sizes.localize_sizes(module.graph)
    module.recompile()
    return PassResult(module, True)


def _refusal(cut: Partition, call: fx.Node) -> Refusal:
    return cut.refusals.get(call) or refusal_at(call, cut.reasons[call])


def _is_plain(op: OpOverload) -> bool:
    """ExecuTorch cannot keep whole an op that may return, or write to, its argument."""
    if torch.Tag.maybe_aliasing_or_mutating in op.tags:
        return False
    returns = op._schema.returns
    return bool(returns) and not any(slot.alias_info for slot in (*op._schema.arguments, *returns))


def _with_nested(capture: Capture, calls: Iterable[fx.Node]) -> Iterator[fx.Node]:
    for call in calls:
        yield call
        held = getattr(capture.module, str(call.target)) if call.op == "get_attr" else None
        for module in held.modules() if isinstance(held, fx.GraphModule) else ():
            yield from module.graph.nodes if isinstance(module, fx.GraphModule) else ()


def _aliases(node: fx.Node) -> set[str]:
    """Names for a call's op, and for each op that it was decomposed from."""
    names, sources = [str(node.target)], list(node.meta.get("from_node", ()))
    while sources:
        source = sources.pop()
        names.append(source.target)
        sources += source.from_node
    short = [name.removesuffix(".default") for name in names]
    packet, _, overload = names[0].rpartition(".")
    return {name.lower() for name in (*names, *short, f"{packet}_copy.{overload}")}
