"""Converts OpInfo samples, and says what became of each."""

import contextlib
import re
import tempfile
import traceback
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

import torch

import pippin
from pippin.runtime.noise import fixed_noise
from pippin.verification.noise import FixedNoise
from tests.opinfo.samples import export, samples
from tests.opinfo.variants import VARIANTS, flexed
from tests.support.apple import read_back
from tests.support.compare import TOLERANCES, assert_same
from tests.support.zoo import tensors


class Verdict(StrEnum):
    MATCHES = "matches"
    REFUSED = "refused"
    NOT_EXPORTED = "not exported"
    WRONG = "wrong"
    CRASHES = "crashes"


FAULTS = (Verdict.WRONG, Verdict.CRASHES)
# PyTorch does not say which of equal entries these give the index of, and small integers repeat.
_OPEN_TIES = ("kthvalue", "topk")
# These combine entries in another order, or with other weights of zero, so that NaN can reach more
# or fewer results than in PyTorch. Any other result must still be right.
_SPREADS_NAN = re.compile(
    "fft|conv|interpolate|upsample|adaptive_avg|grid_sample|cdist|cholesky|_mean|group_norm|margin"
    "|stft|embedding_bag"
)
_NO_REFERENCE = re.compile("PyTorch itself fails|PyTorch gives an empty or NaN")


class Outcome(NamedTuple):
    verdict: Verdict
    detail: str = ""
    code: str = ""


def try_op(op, variant):
    """One outcome for each sample. They are converted together, and apart only if that fails."""
    if op.name in variant.undefined:
        return []
    chosen = samples(op, variant.dtype, variant.samples)
    together = None
    if len(chosen) > 1 and not variant.flexible:
        together = try_module(variant.module(op, chosen), variant)
        if together.verdict is Verdict.MATCHES:
            return [together] * len(chosen)
    apart = [try_module(variant.module(op, [sample]), variant) for sample in chosen]
    if together and together.verdict in FAULTS and not any(v in FAULTS for v, *_ in apart):
        apart[0] = together
    return apart


def try_module(module, variant=VARIANTS["float32"]):
    dims, others = flexed(module.inputs) if variant.flexible else (None, [])
    program = export(module)
    if program is None or (variant.flexible and not dims):
        return Outcome(Verdict.NOT_EXPORTED)
    source = (module.eval(), module.inputs) if dims else (program,)
    try:
        with tempfile.TemporaryDirectory() as folder:
            converted = _convert(source, Path(folder) / "op.mlpackage", variant, dims)
            calls = [module.inputs, *(call for call in others if _takes(converted, call))]
            expected = _expected(module, calls, _draws_noise(program))
            with fixed_noise():
                pairs = [(converted(*call), result) for call, result in expected]
    except pippin.Refused as refused:
        return Outcome(Verdict.REFUSED, refused.refusals[0].reason, refused.refusals[0].code)
    except Exception as error:
        if isinstance(error, pippin.PippinError) and "does not fit in int32" in str(error):
            return Outcome(
                Verdict.REFUSED, "a value does not fit int32 at run time", "integer-range"
            )
        if isinstance(error, pippin.PippinError) and _NO_REFERENCE.search(str(error)):
            return Outcome(Verdict.NOT_EXPORTED)
        return Outcome(Verdict.CRASHES, traceback.format_exc(limit=-4))
    try:
        for actual, expected in pairs:
            _compare(module, variant, actual, expected)
    except (AssertionError, ValueError) as error:
        return Outcome(Verdict.WRONG, str(error))
    return Outcome(Verdict.MATCHES if pairs else Verdict.NOT_EXPORTED)


def _compare(module, variant, actual, expected):
    if module.op.name in _OPEN_TIES and not module.inputs[0].is_floating_point():
        actual, expected = ([values for values, _ in results] for results in (actual, expected))
    if variant.non_finite and _SPREADS_NAN.search(module.op.full_name):
        pairs = list(zip(tensors(actual), tensors(expected), strict=True))
        actual, expected = (
            [torch.where(pair[0].isfinite() & ~pair[1].isnan(), pair[side], 0) for pair in pairs]
            for side in (0, 1)
        )
    assert_same(actual, expected, TOLERANCES[variant.precision])


def _draws_noise(program):
    tags = (getattr(node.target, "tags", ()) for node in program.graph.nodes)
    return any(torch.Tag.nondeterministic_seeded in each for each in tags)


def _expected(module, calls, draws_noise):
    """The calls that eager PyTorch accepts, each with its result."""
    found = []
    for call in calls:
        noise = FixedNoise() if draws_noise else contextlib.nullcontext()
        with contextlib.suppress(RuntimeError, IndexError, ValueError, AssertionError), noise:
            found.append((call, module.expected(call)))
    return found


def _convert(source, path, variant, dims):
    """In float32 Pippin's own verification is off, so that it cannot catch a fault first."""
    pippin.convert(
        *source,
        path=path,
        precision=variant.precision,
        target=variant.target,
        dynamic_shapes=dims,
        verify=variant.precision != "float32",
    )
    read_back(path)
    errors = [finding for finding in pippin.check(path) if finding.level == "error"]
    assert not errors, errors
    return pippin.load(path)


def _takes(converted, call):
    """A flexible size keeps only the part of its range that the op allows."""
    try:
        converted(*call)
    except pippin.PippinError as error:
        return "the package takes" not in str(error)
    return True
