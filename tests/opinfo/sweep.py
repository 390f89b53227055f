"""Runs the sweep: `python -m tests.opinfo.sweep FILE [--variants NAME ...] [--ops NAME ...]`.

Each result adds a line to the file, so a run that is stopped goes on where it was. Ops that are
named are run again.
"""

import argparse
import gc
import json
import logging
import warnings
from collections import defaultdict
from pathlib import Path

from tests.opinfo.samples import OPS
from tests.opinfo.trial import FAULTS, Outcome, Verdict, try_op
from tests.opinfo.variants import VARIANTS


def read(path):
    """By variant and then by op, the latest outcomes."""
    results = defaultdict(dict)
    for variant, name, outcomes in map(json.loads, path.read_text().splitlines()):
        results[variant][name] = [Outcome(Verdict(verdict), *rest) for verdict, *rest in outcomes]
    return results


def sweep(path, variants=VARIANTS, ops=()):
    path.touch()
    done = read(path)
    for variant in variants:
        for name in ops or [name for name in OPS if name not in done[variant]]:
            outcomes = try_op(OPS[name], VARIANTS[variant])
            with path.open("a") as file:
                print(json.dumps([variant, name, outcomes]), file=file)
            for verdict, detail, _ in dict.fromkeys(outcomes):
                if verdict in FAULTS:
                    print(f"{name} ({variant}) {verdict}: {detail}", flush=True)


def quieten():
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("path", type=Path)
    parser.add_argument("--variants", nargs="+", default=VARIANTS)
    parser.add_argument("--ops", nargs="+")
    quieten()
    gc.freeze()
    sweep(**vars(parser.parse_args()))
