"""Converts OpInfo samples, and says what became of each."""

import tempfile
import traceback
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

import torch

import pippin
from tests.opinfo.samples import Calls, export
from tests.support.apple import read_back
from tests.support.compare import TOLERANCES, assert_same

SAMPLES = {torch.float32: 12, torch.int64: 3, torch.bool: 2}
"""The most samples of one op that the full sweep takes."""


class Verdict(StrEnum):
    MATCHES = "matches"
    REFUSED = "refused"
    RANDOM = "random"
    NOT_EXPORTED = "not exported"
    WRONG = "wrong"
    CRASHES = "crashes"


FAULTS = (Verdict.WRONG, Verdict.CRASHES)
# PyTorch does not say which of equal entries these give the index of, and small integers repeat.
_OPEN_TIES = ("kthvalue", "topk")


class Outcome(NamedTuple):
    verdict: Verdict
    detail: str = ""


def try_samples(op, samples):
    """One outcome for each. They are converted together, and apart only if that fails."""
    if not samples:
        return []
    outcome = try_module(Calls(op, samples))
    if outcome.verdict is Verdict.MATCHES or len(samples) == 1:
        return [outcome] * len(samples)
    apart = [try_module(Calls(op, [sample])) for sample in samples]
    if outcome.verdict in FAULTS and not any(verdict in FAULTS for verdict, _ in apart):
        apart[0] = outcome
    return apart


def try_module(module):
    program = export(module)
    if program is None:
        return Outcome(Verdict.NOT_EXPORTED)
    try:
        actual = _convert_and_run(program, module.inputs)
    except pippin.Refused as refused:
        reason = refused.refusals[0].reason
        return Outcome(Verdict.RANDOM if "random" in reason else Verdict.REFUSED, reason)
    except Exception as error:
        if isinstance(error, pippin.PippinError) and "does not fit in int32" in str(error):
            return Outcome(Verdict.REFUSED, "a value does not fit int32 at run time")
        return Outcome(Verdict.CRASHES, traceback.format_exc(limit=-4))
    expected = module.expected()
    if module.op.name in _OPEN_TIES and not module.inputs[0].is_floating_point():
        actual, expected = ([values for values, _ in results] for results in (actual, expected))
    try:
        assert_same(actual, expected, TOLERANCES["float32"])
    except (AssertionError, ValueError) as error:
        return Outcome(Verdict.WRONG, str(error))
    return Outcome(Verdict.MATCHES)


def _convert_and_run(program, inputs):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "op.mlpackage"
        pippin.convert(program, path=path, precision="float32", verify=False)
        read_back(path)
        errors = [finding for finding in pippin.check(path) if finding.level == "error"]
        assert not errors, errors
        return pippin.load(path)(*inputs)
