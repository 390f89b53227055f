import random

import pytest
import torch

from tests.opinfo.samples import OPS, samples
from tests.opinfo.trial import FAULTS, SAMPLES, Verdict, try_samples

SLICE = random.Random(0).sample(sorted(OPS), 100)


def outcomes(name, counts):
    found = {
        dtype: try_samples(OPS[name], samples(OPS[name], dtype, count))
        for dtype, count in counts.items()
    }
    faults = [(dtype, *item) for dtype in found for item in found[dtype] if item.verdict in FAULTS]
    assert not faults, f"{name}: {faults}"
    return found


def test_a_slice_of_the_ops():
    counts = {torch.float32: 3, torch.int64: 2, torch.bool: 1}
    verdicts = [{verdict for verdict, _ in outcomes(name, counts)[torch.float32]} for name in SLICE]
    judged = [found for found in verdicts if found & {Verdict.MATCHES, Verdict.REFUSED}]
    assert sum(Verdict.REFUSED not in found for found in judged) >= 0.8 * len(judged)


@pytest.mark.sweep
@pytest.mark.parametrize("name", OPS)
def test_every_sample_matches_or_is_refused(name):
    outcomes(name, SAMPLES)
