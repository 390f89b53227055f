"""`convert` to a .pte file: ExecuTorch partitions the program, and its segments are the draft."""

import functools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import torch
from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower
from executorch.exir._serialize._program import deserialize_pte_binary, serialize_pte_binary
from torch import Tensor, fx
from torch.export import ExportedProgram

from pippin.capture.entries import Entry
from pippin.capture.program import Capture
from pippin.capture.state.unchanged import unchanged
from pippin.conversion.draft import Draft
from pippin.conversion.fallback import custom_ops
from pippin.conversion.modules import FALLBACK_ADVICE, Captured
from pippin.conversion.options import INTERFACE_OPTIONS, Options
from pippin.errors import PippinError
from pippin.executorch.backend import deferring, pack
from pippin.executorch.partitioner import Partitioner, localize_sizes, log_gaps
from pippin.executorch.running import Program
from pippin.executorch.specs import compile_specs
from pippin.options import TargetName
from pippin.package.interface import Feature, Interface
from pippin.package.metadata import Loading
from pippin.package.program import Block, Function, Model
from pippin.package.signature import Leaf, Signature, ends
from pippin.package.types import DType
from pippin.partition import Split
from pippin.progress import Steps
from pippin.quiet import quietly
from pippin.runtime import Emulation, LoadedModel, Observer, calling
from pippin.runtime.plan import as_feature

_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


def pte_draft(entries: Any, options: Options) -> Draft:
    if not isinstance(entries, dict):
        raise PippinError("A language model's cache needs an .mlpackage, not a .pte.")
    options.forbid(("sizes", "metadata", *INTERFACE_OPTIONS), "a .pte file has no place for that")
    options.forbid(("compression",), "for a .pte, use pippin.executorch.compile_specs")
    captured = Captured(entries, options)
    _forbid_shared_state(captured.captures.values())
    specs = compile_specs(
        target=cast(TargetName, str(options.target)),
        precision="float32" if options.precision == "float32" else "float16",
    )
    partitioner = _Partitioner(compile_specs=specs, lower_full_graph=options.fallback is False)
    with _in_executorch(), deferring() as segments:
        programs = {_method(name): _exported(each) for name, each in entries.items()}
        config = EdgeCompileConfig(_check_ir_validity=False)
        manager = to_edge_transform_and_lower(
            programs, [localize_sizes], [partitioner], compile_config=config
        ).to_executorch()
    file = _File(manager.buffer, captured)
    cuts = dict(zip(programs, partitioner.partitions, strict=True))

    def log() -> None:
        for cut in cuts.values():
            log_gaps(cut)

    parts = [segments[number] for number in file.numbers]
    units = {Loading.units(part.shell) for part in parts} - {"all"}
    return Draft(
        parts,
        functools.partial(captured.verifier, file.load),
        write=file.write,
        read=file.read,
        needs_verifying=captured.needs_verifying,
        quantized=captured.quantized,
        split=Split.of(cuts),
        log=log,
        reported={
            "target": str(options.target),
            "compute_units": min(units, default="all"),
            "functions": list(programs),
            "usage": "pippin.executorch.Program({path!r})",
        },
    )


class _File:
    """A serialized program whose segments can be replaced."""

    def __init__(self, serialized: bytes, captured: Captured) -> None:
        self._captured, self._ops = captured, custom_ops(captured.captures.values())
        self._content = deserialize_pte_binary(serialized)
        self._blobs = self._content.program.backend_delegate_data
        self.numbers = [int(blob.data) for blob in self._blobs]
        """Which of the deferred segments each blob stands for."""
        self._path = Path()
        self._read: Program | None = None

    def write(self, segments: Sequence[Model], path: Path, steps: Steps) -> None:
        with steps.step("Writing segments"):
            for blob, segment in zip(self._blobs, segments, strict=True):
                blob.data = pack(segment)
            with path.open("wb") as stream:
                serialize_pte_binary(self._content, extract_delegate_segments=True).write_to_file(
                    stream
                )

    def read(self, path: Path) -> list[Model]:
        # Its segments are read from a folder that lasts as long as it does.
        self._path, self._read = path, Program(path)
        return self._read.segments

    def load(self, segments: Sequence[Model], emulate: Emulation | None = None) -> LoadedModel:
        """The program that was last read, as a package with a function for each entry point."""
        target, signatures = self._captured.options.target, self._captured.signatures()
        functions = {
            name: Function(target.opset, [], Block([], []), _interface(capture))
            for name, capture in self._captured.captures.items()
        }
        model = Model(target, functions, next(iter(functions)))
        signatures.store(model)
        program = Program(self._path, self._ops, segments, emulate)
        return LoadedModel(model, _Engine(program, signatures.functions), None)


def _interface(capture: Capture) -> Interface:
    def feature(name: str, node: fx.Node) -> Feature:
        example = node.meta.get("val")
        is_complex = isinstance(example, Tensor) and example.is_complex()
        shape = (*getattr(example, "shape", ()), *[2] * is_complex) or (1,)
        ranges = tuple((n, n) if isinstance(n, int) else (0, -1) for n in shape)
        is_real = isinstance(example, Tensor) and example.dtype not in _INTEGERS
        dtype = DType.FP32 if is_real else DType.INT64
        return Feature(name, dtype, tuple(low or -high for low, high in ranges), ranges)

    inputs, outputs = capture.inputs.items(), capture.outputs.items()
    return Interface([feature(*each) for each in inputs], [feature(*each) for each in outputs])


class _Partitioner(Partitioner):
    full_graph_advice = FALLBACK_ADVICE

    def ops_to_not_decompose(self, ep: ExportedProgram) -> tuple[list[Any], None]:
        """The verifier is off, so any op can stay whole."""
        return self._whole_ops(ep), None


class _Engine:
    """Runs a program's methods as a package's functions. The program keeps its own state."""

    name = "executorch"

    def __init__(self, program: Program, signatures: Mapping[str, Signature]) -> None:
        self._program, self._signatures = program, signatures

    def make_state(self, function: str, declared: Mapping[str, Feature]) -> Any:
        self._program.reset_state()

    def run(
        self, function: str, inputs: Mapping[str, Tensor], state: Any, observer: Observer | None
    ) -> dict[str, Any]:
        signature = self._signatures[function]
        given = [calling.unflatten(end, inputs) for end in ends(*signature.arguments.values())]
        outputs = self._program(*given, method=_method(function), observer=observer)
        # Inputs that the model writes to come first among the outputs.
        pairs = zip(reversed(ends(signature.result)), reversed(outputs), strict=False)
        return {end.feature: as_feature(item) for end, item in pairs if isinstance(end, Leaf)}


def _forbid_shared_state(captures: Iterable[Capture]) -> None:
    uses = Counter(
        state.name
        for each in captures
        for state in each.states
        if state.after is not state.before or any(u.op != "output" for u in state.before.users)
    )
    if shared := [name for name, count in uses.items() if count > 1]:
        raise PippinError(
            f"Several entry points use {shared[0]}, and the methods of a .pte file share no state."
            " Write an .mlpackage."
        )


def _method(entry: str) -> str:
    return "forward" if entry == "main" else entry


def _exported(entry: Entry) -> ExportedProgram:
    if isinstance(entry.model, ExportedProgram):
        return entry.model
    module = entry.runnable()
    with torch.no_grad(), unchanged(module):
        return torch.export.export(module, *entry.example(), dynamic_shapes=entry.dynamic_shapes)


@contextmanager
def _in_executorch() -> Iterator[None]:
    try:
        with quietly():
            yield
    except PippinError:
        raise
    except Exception as error:  # ExecuTorch raises many types over a program it cannot hold.
        reason = str(error).strip().partition("\n")[0]
        raise PippinError(f"ExecuTorch cannot save this model: {reason}") from error
