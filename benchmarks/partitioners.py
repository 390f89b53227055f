"""What ExecuTorch's own Core ML partitioner and Pippin's leave on the CPU, or fail on.

    python -m benchmarks.partitioners

Prints a Markdown table for the `index_put` and bool min/max cases. Each saved program is run whole,
its segments on Pippin's portable runtime, and is compared with eager PyTorch. Both use float32.
"""

import contextlib
import io
import tempfile
import textwrap
from collections import Counter
from pathlib import Path

import torch

from pippin.apple import coremltools
from pippin.errors import PippinError
from pippin.executorch import Partitioner, Program
from pippin.quiet import quietly
from tests.cases import bool_min_max, index_put
from tests.cases.registry import CASES
from tests.support.compare import assert_same

with quietly():
    from executorch.backends.apple.coreml.compiler import CoreMLBackend
    from executorch.backends.apple.coreml.partition import CoreMLPartitioner
    from executorch.exir import schema, to_edge_transform_and_lower

MODULES = (index_put.__name__, bool_min_max.__name__)
NAMES = [name for name, build in CASES.items() if build.__module__ in MODULES]
ALL_IN_CORE_ML = "none"


def outcome(name, partitioner_class):
    """The calls left on the CPU, and then what goes wrong, if anything does."""
    case = CASES[name]()
    specs = CoreMLBackend.generate_compile_specs(
        minimum_deployment_target=coremltools.target.iOS18,
        compute_precision=coremltools.precision.FLOAT32,
    )
    exported = torch.export.export(
        case.module, case.example_inputs, dynamic_shapes=case.dynamic_shapes
    )
    try:
        edge = to_edge_transform_and_lower(
            exported, partitioner=[partitioner_class(compile_specs=specs)]
        )
        saved = edge.to_executorch()
    except Exception as error:
        return f"export fails: {first_words(error)}"
    plan = saved.executorch_program.execution_plan[0]
    calls = [each.instr_args for each in plan.chains[0].instructions]
    left = Counter(
        plan.operators[call.op_index].name for call in calls if isinstance(call, schema.KernelCall)
    )
    notes = [f"{count} {op}" for op, count in left.items()]
    return ", ".join([*notes, *faults(case, saved.buffer)]) or ALL_IN_CORE_ML


def faults(case, buffer):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.pte"
        path.write_bytes(buffer)
        program = Program(path)
        for call in (case.example_inputs, *case.other_inputs):
            try:
                results = program(*call)
            except PippinError as error:
                return [f"fails to run: {first_words(error)}"]
            try:
                assert_same(results, case.module(*call), 1e-4)
            except AssertionError:
                return ["wrong result"]
    return []


def first_words(error):
    return textwrap.shorten(str(error).replace("|", " ") or type(error).__name__, 110)


def main():
    print("| Case | Stock partitioner | Pippin |\n|---|---|---|")
    clean = Counter()
    for name in NAMES:
        with quietly(), contextlib.redirect_stderr(io.StringIO()):
            row = [outcome(name, each) for each in (CoreMLPartitioner, Partitioner)]
        clean.update(at for at, text in enumerate(row) if text == ALL_IN_CORE_ML)
        print(f"| `{name}` | {' | '.join(row)} |", flush=True)
    print(
        f"| Whole in Core ML, and right | {clean[0]} of {len(NAMES)} | {clean[1]} of {len(NAMES)} |"
    )


if __name__ == "__main__":
    main()
