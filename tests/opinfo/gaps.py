"""The table of known gaps, `gaps.csv`: `python -m tests.opinfo.gaps SWEEP_FILE` writes it anew.

It has a row for each op with a sample that does not match. A variant's column has a letter for each
sample, in order: + matches, R is refused, and ? is not counted. An empty cell means that all match.
"""

import csv
import functools
import sys
from pathlib import Path

from tests.opinfo.samples import OPS
from tests.opinfo.sweep import read
from tests.opinfo.trial import Verdict
from tests.opinfo.variants import VARIANTS

TABLE = Path(__file__).with_name("gaps.csv")
_LETTERS = {Verdict.MATCHES: "+", Verdict.REFUSED: "R", Verdict.NOT_EXPORTED: "?"}


@functools.cache
def known_gaps():
    with TABLE.open(newline="") as file:
        return {row["op"]: row for row in csv.DictReader(file)}


def letters(outcomes):
    return "".join(_LETTERS[outcome.verdict] for outcome in outcomes)


def expected_letters(name, variant, count):
    """Those of an op's first `count` samples."""
    return (known_gaps().get(name, {}).get(variant) or "+" * count)[:count]


def write(results):
    with TABLE.open("w", newline="") as file:
        table = csv.writer(file, lineterminator="\n")
        table.writerow(["op", *VARIANTS, "codes", "first reason"])
        for name in sorted(OPS):
            outcomes = [results[variant][name] for variant in VARIANTS]
            cells = [cell if cell.strip("+") else "" for cell in map(letters, outcomes)]
            refused = [
                each for some in outcomes for each in some if each.verdict is Verdict.REFUSED
            ]
            codes = " ".join(sorted({each.code for each in refused}))
            reason = refused[0].detail if refused else "PyTorch exports nothing to compare"
            if any(cells):
                table.writerow([name, *cells, codes, reason])


if __name__ == "__main__":
    write(read(Path(sys.argv[1])))
