"""Loss is measured on samples that calibration never saw."""

import pytest

from pippin.verification.prose import HELD_OUT
from pippin.verification.speech import passage_clip
from tests.support.sound import RATE


def loud_runs(seed):
    """Of a clear clip, which has no noise, and is long enough to reach all that the seed may."""
    _, clip = passage_clip(RATE, 60 * RATE, 3 * seed, seed)
    return {clip[at : at + 4].tobytes() for at in (clip[:-4] > 0.1).nonzero()[0]}


@pytest.mark.parametrize("seed", [HELD_OUT + 1, HELD_OUT + 7])
def test_held_out_speech_is_not_calibrated_on(seed):
    held, calibrated = loud_runs(HELD_OUT), loud_runs(seed)
    assert held
    assert held <= loud_runs(0)
    assert len(calibrated) > len(held)
    assert not held & calibrated
