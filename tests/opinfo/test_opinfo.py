"""Each sample matches or is refused, just as the table of known gaps says."""

import random
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from tests import conftest
from tests.opinfo.gaps import expected_letters, known_gaps, letters
from tests.opinfo.samples import OPS
from tests.opinfo.trial import FAULTS, Verdict, try_op
from tests.opinfo.variants import VARIANTS

SLICE = random.Random(0).sample(sorted(OPS), 100)
# Each release of PyTorch has its own samples, and the table is of the pinned one.
PINS = (Path(__file__).parents[2] / "constraints.txt").read_text().split()
HAS_TABLE = f"torch=={torch.__version__.partition('+')[0]}" in PINS


def assert_as_known(name, variant, samples=None):
    settings = VARIANTS[variant]
    # On integers, these ops are themselves the cast that this rule warns of.
    allowed = conftest.UNAVOIDABLE | ({"W-INT-FP16"} if name in ("half", "chalf") else set())
    with patch.object(conftest, "UNAVOIDABLE", allowed):
        outcomes = try_op(OPS[name], settings._replace(samples=samples or settings.samples))
    faults = [outcome for outcome in outcomes if outcome.verdict in FAULTS]
    assert not faults, f"{name}: {faults}"
    if not HAS_TABLE:
        return
    moved = f"{name} ({variant}) has moved. If that is meant, update gaps.csv. {outcomes}"
    assert letters(outcomes) == expected_letters(name, variant, len(outcomes)), moved
    codes = {outcome.code for outcome in outcomes if outcome.verdict is Verdict.REFUSED}
    assert codes <= set(known_gaps().get(name, {}).get("codes", "").split()), moved


@pytest.mark.parametrize(("variant", "samples"), [("float32", 3), ("int64", 2), ("bool", 1)])
def test_a_slice_of_the_ops(variant, samples):
    for name in SLICE:
        assert_as_known(name, variant, samples)


@pytest.mark.parametrize("variant", [name for name in VARIANTS if name != "float32"])
def test_a_smaller_slice_in_each_other_variant(variant):
    for name in random.Random(variant).sample(SLICE, 12):
        assert_as_known(name, variant)


@pytest.mark.sweep
@pytest.mark.parametrize("name", OPS)
def test_every_sample_matches_or_is_a_known_gap(name):
    for variant in VARIANTS:
        assert_as_known(name, variant)
