"""`convert` to a .pte file: export, partition, save, and verify the whole program."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import torch
from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower
from torch.export import ExportedProgram

from pippin.capture.entries import Entry
from pippin.capture.program import Capture
from pippin.capture.state.unchanged import unchanged
from pippin.checker import checked
from pippin.conversion.fallback import custom_ops
from pippin.conversion.modules import FALLBACK_ADVICE, ModuleJob
from pippin.conversion.options import Options
from pippin.conversion.report import Report
from pippin.conversion.sources import local_paths, open_source
from pippin.errors import Mismatch, PippinError
from pippin.executorch.partitioner import Partitioner, localize_sizes, log_gaps
from pippin.executorch.running import Program
from pippin.executorch.specs import Precision, compile_specs
from pippin.lowering import Lowered
from pippin.package.atomic import output_path, staged
from pippin.package.layout import PathLike
from pippin.package.metadata import ComputeUnits
from pippin.package.signature import Leaf, Signature, ends
from pippin.package.types import TargetName
from pippin.partition import Partition, Split
from pippin.progress import Steps
from pippin.quiet import quietly
from pippin.runtime import LoadedModel, Observer, calling
from pippin.runtime.plan import as_feature
from pippin.verification.agreement import Agreement


def convert(
    source: Any, args: Any, kwargs: Any, path: PathLike, options: Options, steps: Steps
) -> Report:
    started, destination = time.perf_counter(), output_path(path, ".pte")
    with staged(destination, local_paths(source)) as file:
        with steps.step("Capturing"), quietly():
            entries, options = open_source(source, args, kwargs, options)
            if not isinstance(entries, dict):
                raise PippinError("A language model's cache needs an .mlpackage, not a .pte.")
            job = _ProgramJob(entries, options)
        precision: Precision = "float32" if options.precision == "float32" else "float16"
        try:
            cuts, program, agreement = job.save(file, precision, steps)
        except Mismatch:
            if options.precision != "auto":
                raise
            precision = "float32"
            cuts, program, agreement = job.save(file, precision, steps)
        size = file.stat().st_size
    for cut in cuts.values():
        log_gaps(cut)
    segments = program.segments
    return Report(
        path=destination,
        size_bytes=size,
        target=str(options.target),
        compute_units=job.compute_units,
        functions=list(map(_method, entries)),
        ops=sum(1 for each in segments for _ in each.functions["main"].block.walk()),
        seconds=time.perf_counter() - started,
        usage=f"pippin.executorch.Program({str(destination)!r})",
        verification=agreement,
        split=Split.of(cuts),
        kept_in_float32=["everything"] * (options.precision == "auto" and precision == "float32"),
        findings=checked(segments),
    )


class _ProgramJob(ModuleJob):
    """Takes from its base the calls to verify with. ExecuTorch drives the lowering."""

    def _lower(self, options: Options) -> dict[str, Lowered]:
        options.forbid(("sizes", "images", "labels"), "a .pte file has no place for that")
        options.forbid(("compression",), "for a .pte, use pippin.executorch.compile_specs")
        _forbid_shared_state(self.captures.values())
        with _in_executorch():
            self._programs = {
                _method(name): _exported(each) for name, each in self._entries.items()
            }
        return {}

    @property
    def compute_units(self) -> ComputeUnits:
        """Many forms of state are known to fail wherever the Neural Engine is allowed."""
        return "cpu_and_gpu" if any(each.states for each in self.captures.values()) else "all"

    def save(
        self, file: Path, precision: Precision, steps: Steps
    ) -> tuple[dict[str, Partition], Program, Agreement | None]:
        options = self._options
        specs = compile_specs(
            target=cast(TargetName, str(options.target)),
            precision=precision,
            compute_units=self.compute_units,
        )
        partitioner = _Partitioner(compile_specs=specs, lower_full_graph=options.fallback is False)
        with steps.step("Partitioning and lowering"), _in_executorch():
            config = EdgeCompileConfig(_check_ir_validity=False)
            manager = to_edge_transform_and_lower(
                self._programs, [localize_sizes], [partitioner], compile_config=config
            ).to_executorch()
        with file.open("wb") as stream:
            manager.write_to_file(stream)
        cuts = dict(zip(self._programs, partitioner.partitions, strict=True))
        program = Program(file, custom_ops(self.captures.values()))
        if not options.verify and not self.needs_verifying():
            return cuts, program, None
        signatures = {name: capture.signature for name, capture in self.captures.items()}
        with steps.step("Verifying against PyTorch"):
            return cuts, program, self.judge(cast(LoadedModel, _AsPackage(program, signatures)))


class _Partitioner(Partitioner):
    full_graph_advice = FALLBACK_ADVICE

    def ops_to_not_decompose(self, ep: ExportedProgram) -> tuple[list[Any], None]:
        """The verifier is off, so any op can stay whole."""
        return self._whole_ops(ep), None


class _AsPackage:
    """As much of a loaded package as verification uses."""

    def __init__(
        self, program: Program, signatures: Mapping[str, Signature], name: str = ""
    ) -> None:
        self._program, self._signatures, self._name = program, signatures, name

    def make_state(self) -> None:
        self._program.reset_state()

    def entry(self, name: str) -> "_AsPackage":
        return _AsPackage(self._program, self._signatures, name)

    def run(
        self, inputs: Mapping[str, Any], state: None, observer: Observer | None = None
    ) -> dict[str, Any]:
        signature = self._signatures[self._name]
        given = [calling.unflatten(end, inputs) for end in ends(*signature.arguments.values())]
        outputs = self._program(*given, method=_method(self._name), observer=observer)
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
