"""Writes docs/coverage.md: `python -m tests.opinfo.coverage SWEEP_FILE PEER_FILE`.

The files are those of `tests.opinfo.sweep` and `tests.opinfo.peer`.
"""

import json
import sys
from collections import Counter, defaultdict
from pathlib import Path

import torch

from tests.opinfo.samples import OPS, plainest
from tests.opinfo.sweep import quieten, read
from tests.opinfo.trial import FAULTS, Verdict, try_module
from tests.opinfo.variants import VARIANTS

PAGE = Path(__file__).parents[2] / "docs" / "coverage.md"
_INTRODUCTION = """\
# Op coverage

These results are for the OpInfo database of PyTorch {version}. Each sample is converted, read back
by Apple's loader, passed through `pippin check`, run on the portable runtime and compared with
eager PyTorch. None was run on Apple hardware. [Numbers](ops.md#numbers) gives the rules for dtypes.

The samples are a seeded choice, with up to 50,000 elements a tensor. Those that `torch.export`
rejects are not counted, nor in `auto` those that give only NaN. Noise is fixed on both sides. An op
converts if every counted sample matches.
Integers and bools must be equal, and floats must agree to 1e-4 of the largest value (2e-2 in
`auto`). For `kthvalue` and `topk` of integers only the values are compared, as PyTorch leaves ties
open.

`tests/opinfo/gaps.csv` lists each op with a sample that does not match, with the refusal's code and
reason. The tests fail if any sample fares otherwise, better or worse; `make sweep` runs them all.
To write that table and this page again:

```sh
python -m tests.opinfo.sweep sweep.jsonl
python -m tests.opinfo.gaps sweep.jsonl
python -m tests.opinfo.peer peer.json
python -m tests.opinfo.coverage sweep.jsonl peer.json
```
"""
_VARIANTS = """\
A row named after a dtype has samples of that dtype, with every tensor as an input, converted in
`float32` for `ios18`. The others have float32 samples and change one thing:

- weights: every tensor but the first is a constant, and the target is `ios17`.
- auto: the default precision, on inputs that float16 holds exactly.
- flexible: all axes of one size are flexible, and the package also runs at up to five other sizes.
- non-finite: each float input holds an infinity of each sign and a NaN. In transforms,
  convolutions, resizing and a few other ops that combine many entries, NaN can reach more or fewer
  results than in PyTorch; there the other results are compared.

`searchsorted`, `bucketize` and `mode` are left out where a change breaks the order they need."""


def _judged(ops):
    """By op, the outcomes that count."""
    kept = {
        name: [outcome for outcome in outcomes if outcome.verdict is not Verdict.NOT_EXPORTED]
        for name, outcomes in ops.items()
    }
    return {name: outcomes for name, outcomes in kept.items() if outcomes}


def _matching(outcomes):
    return sum(outcome.verdict is Verdict.MATCHES for outcome in outcomes)


def _share(part, whole):
    return f"{part} ({part / whole:.1%})"


def _table(*rows):
    rule = ["---"] * len(rows[0])
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in (rows[0], rule, *rows[1:]))


def _summary(results):
    rows = []
    for variant, ops in results.items():
        whole = sum(_matching(outcomes) == len(outcomes) for outcomes in ops.values())
        verdicts = Counter(verdict for outcomes in ops.values() for verdict, *_ in outcomes)
        counts = (verdicts[verdict] for verdict in (Verdict.MATCHES, Verdict.REFUSED, *FAULTS))
        most = VARIANTS[variant].samples
        rows.append((variant, len(ops), _share(whole, len(ops)), most, *counts))
    titles = ("Ops", "Convert", "Most samples an op", "Match", "Refused", "Wrong", "Crash")
    return f"## Summary\n\n{_table(('Samples', *titles), *rows)}\n\n{_VARIANTS}"


def _comparison(peer):
    ours = {name: try_module(plainest(OPS[name])).verdict for name in peer["ops"]}
    names = [name for name, verdict in ours.items() if verdict is not Verdict.NOT_EXPORTED]
    theirs = [name for name in names if peer["ops"][name]]
    matching = [name for name in names if ours[name] is Verdict.MATCHES]
    table = _table(
        ("Converter", f"Ops, of {len(names)}"),
        ("Pippin, converted and matching", _share(len(matching), len(names))),
        (f"coremltools {peer['version']}, converted", _share(len(theirs), len(names))),
    )
    return (
        "## Beside coremltools\n\nBoth get the same float32 sample of each op, through"
        " `torch.export`. The results of coremltools are not run or compared."
        f"\n\n{table}\n\nOps that only coremltools converts:"
        f" {_listed(set(theirs) - set(matching)) or 'none'}."
    )


def _refusals(ops):
    ops_by_reason = defaultdict(set)
    for name, outcomes in ops.items():
        for reason in (detail for verdict, detail, _ in outcomes if verdict is Verdict.REFUSED):
            is_missing = reason.endswith("Core ML has no op for it")
            ops_by_reason["Core ML has no such op" if is_missing else reason].add(name)
    rows = ((reason, _listed(names)) for reason, names in sorted(ops_by_reason.items()))
    return f"## Ops with refused samples in float32\n\n{_table(('Reason', 'Ops'), *rows)}"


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


def main(sweep_file, peer_file):
    results = {variant: _judged(ops) for variant, ops in read(Path(sweep_file)).items()}
    sections = [
        _INTRODUCTION.format(version=torch.__version__.partition("+")[0]).rstrip(),
        _summary(results),
        _comparison(json.loads(Path(peer_file).read_text())),
        _refusals(results["float32"]),
        _converted(results["float32"]),
    ]
    PAGE.write_text("\n\n".join(sections) + "\n")


if __name__ == "__main__":
    quieten()
    main(*sys.argv[1:])
