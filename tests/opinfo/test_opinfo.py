import random

import pytest

from tests.opinfo.samples import OPS
from tests.opinfo.trial import FAULTS, Verdict, try_op
from tests.opinfo.variants import VARIANTS

SLICE = random.Random(0).sample(sorted(OPS), 100)


def verdicts(name, variant):
    outcomes = try_op(OPS[name], variant)
    faults = [outcome for outcome in outcomes if outcome.verdict in FAULTS]
    assert not faults, f"{name}: {faults}"
    return {verdict for verdict, *_ in outcomes}


def test_a_slice_of_the_ops():
    found = [verdicts(name, VARIANTS["float32"]._replace(samples=3)) for name in SLICE]
    for name in SLICE:
        verdicts(name, VARIANTS["int64"]._replace(samples=2))
        verdicts(name, VARIANTS["bool"]._replace(samples=1))
    judged = [each for each in found if each & {Verdict.MATCHES, Verdict.REFUSED}]
    assert sum(Verdict.REFUSED not in each for each in judged) >= 0.8 * len(judged)


@pytest.mark.parametrize("variant", [name for name in VARIANTS if name != "float32"])
def test_a_smaller_slice_in_each_other_variant(variant):
    found = [verdicts(name, VARIANTS[variant]) for name in random.Random(variant).sample(SLICE, 12)]
    assert any(Verdict.MATCHES in each for each in found)


@pytest.mark.sweep
@pytest.mark.parametrize("name", OPS)
def test_every_sample_matches_or_is_refused(name):
    for variant in VARIANTS.values():
        verdicts(name, variant)
