"""Runs the sweep and writes docs/coverage.md: `python -m tests.opinfo.coverage [PEER_FILE]`."""

import json
import logging
import sys
import warnings
from collections import Counter, defaultdict
from pathlib import Path

import torch

from tests.opinfo.samples import OPS, plainest, samples
from tests.opinfo.trial import FAULTS, SAMPLES, Verdict, try_module, try_samples

PAGE = Path(__file__).parents[2] / "docs" / "coverage.md"
_UNJUDGED = (Verdict.NOT_EXPORTED, Verdict.RANDOM)
_INTRODUCTION = """\
# Op coverage

This page is written by `python -m tests.opinfo.coverage`, from the OpInfo database of PyTorch
{version}. Each sample is converted in `float32` for `ios18` with all its tensors as inputs, read
back by Apple's loader, passed through `pippin check`, run on the portable runtime and compared with
eager PyTorch. Integers and bools must be equal, and floats must agree to 1e-4 of the largest value.
For `kthvalue` and `topk` of integers only the values are compared, as PyTorch leaves ties open.
No sample was run on Apple hardware.

The samples are a seeded choice, with up to 50,000 elements a tensor. Those that draw random numbers
or that `torch.export` rejects are not counted. An op converts if every counted sample matches.
`make sweep` runs the same samples as tests. [Numbers](numbers.md) gives the rules for dtypes.
"""


def sweep(dtype):
    """By op, the outcomes that count."""
    found = {}
    for name, op in OPS.items():
        outcomes = try_samples(op, samples(op, dtype, SAMPLES[dtype]))
        if counted := [outcome for outcome in outcomes if outcome.verdict not in _UNJUDGED]:
            found[name] = counted
        for verdict, detail in counted:
            if verdict in FAULTS:
                print(f"{name} on {dtype} {verdict}: {detail}", flush=True)
    return found


def _matching(outcomes):
    return sum(outcome.verdict is Verdict.MATCHES for outcome in outcomes)


def _share(part, whole):
    return f"{part} ({part / whole:.1%})"


def _table(*rows):
    rule = ["---"] * len(rows[0])
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in (rows[0], rule, *rows[1:]))


def _name(dtype):
    return str(dtype).removeprefix("torch.")


def _summary(results):
    rows = []
    for dtype, ops in results.items():
        whole = sum(_matching(outcomes) == len(outcomes) for outcomes in ops.values())
        verdicts = Counter(verdict for outcomes in ops.values() for verdict, _ in outcomes)
        counts = (verdicts[verdict] for verdict in (Verdict.MATCHES, Verdict.REFUSED, *FAULTS))
        rows.append((_name(dtype), len(ops), _share(whole, len(ops)), SAMPLES[dtype], *counts))
    titles = ("Ops", "Convert", "Most samples an op", "Match", "Refused", "Wrong", "Crash")
    return f"## Summary\n\n{_table(('dtype', *titles), *rows)}"


def _comparison(peer):
    ours = {name: try_module(plainest(OPS[name])).verdict for name in peer["ops"]}
    names = [name for name, verdict in ours.items() if verdict not in _UNJUDGED]
    theirs = [name for name in names if peer["ops"][name]]
    matching = [name for name in names if ours[name] is Verdict.MATCHES]
    table = _table(
        ("Converter", f"Ops, of {len(names)}"),
        ("Pippin, converted and matching", _share(len(matching), len(names))),
        (f"coremltools {peer['version']}, converted", _share(len(theirs), len(names))),
    )
    return (
        "## Beside coremltools\n\nBoth get the same float32 sample of each op, through"
        " `torch.export`. `python -m tests.opinfo.peer FILE` measures the installed coremltools,"
        f" and the command above takes that file.\n\n{table}\n\nOps that only coremltools converts:"
        f" {_listed(set(theirs) - set(matching)) or 'none'}."
    )


def _refusals(results):
    ops_by_reason = defaultdict(lambda: defaultdict(list))
    for dtype, ops in results.items():
        for name, outcomes in ops.items():
            for reason in {detail for verdict, detail in outcomes if verdict is Verdict.REFUSED}:
                is_missing = reason.endswith("Core ML has no op for it")
                shown = "Core ML has no such op" if is_missing else reason
                ops_by_reason[shown][name].append(dtype)
    rows = []
    for reason, ops in sorted(ops_by_reason.items()):
        dtypes = dict.fromkeys(_name(dtype) for dtypes in ops.values() for dtype in dtypes)
        rows.append((reason, ", ".join(dtypes), _listed(ops)))
    return f"## Ops with refused samples\n\n{_table(('Reason', 'dtypes', 'Ops'), *rows)}"


def _converted(ops):
    families = defaultdict(list)
    for name, outcomes in ops.items():
        if _matching(outcomes) == len(outcomes):
            prefixes = ("nn.functional.", "linalg.", "special.", "fft.", "masked.", "signal.", "")
            prefix = next(filter(name.startswith, prefixes))
            families[f"`torch.{prefix}*`"].append(name.removeprefix(prefix))
    rows = ((family, _listed(names)) for family, names in sorted(families.items()))
    return f"## Ops that convert in float32\n\n{_table(('Namespace', 'Ops'), *rows)}"


def _listed(names):
    return ", ".join(f"`{name}`" for name in sorted(names))


def main(peer_file=None):
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    results = {dtype: sweep(dtype) for dtype in SAMPLES}
    sections = [
        _INTRODUCTION.format(version=torch.__version__.partition("+")[0]).rstrip(),
        _summary(results),
        *([_comparison(json.loads(Path(peer_file).read_text()))] if peer_file else []),
        _refusals(results),
        _converted(results[torch.float32]),
    ]
    PAGE.write_text("\n\n".join(sections) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
