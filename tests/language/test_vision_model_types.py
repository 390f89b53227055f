"""Each type in the image-text-to-text mapping is right, or is refused with its true cause."""

from contextlib import nullcontext

import numpy as np
import pytest

import pippin
from pippin.recipes.vision import recipe
from tests import conftest
from tests.language.model_types import PAGE, rows
from tests.language.vision_model_types import (
    CONVERTED,
    NEED_TORCHVISION,
    REFUSED,
    WINDOWED,
    section,
)
from tests.support.vision import converted, picture, step_errors
from tests.support.vision_types import TYPES, tiny_pair


@pytest.fixture(autouse=True)
def small_images(monkeypatch):
    monkeypatch.setattr(recipe, "USUAL_SIZES", [(112, 84)])


def pair_of(model_type):
    if model_type in NEED_TORCHVISION:
        pytest.importorskip("torchvision")
        pytest.importorskip("timm")
    return tiny_pair(model_type)


def errors_of(package, model, processor):
    takes_one = package.media.about.takes_one_image or not processor.chat_template
    images = [picture(112, 84, seed) for seed in range(1 if takes_one else 2)]
    return step_errors(package, model, processor, images)


def test_the_page_is_current_and_three_in_four_convert():
    assert section(rows) in PAGE.read_text("utf-8")
    assert len(CONVERTED) >= 0.75 * len(TYPES)


@pytest.mark.sweep
@pytest.mark.parametrize("model_type", CONVERTED)
def test_converts(model_type, tmp_path, monkeypatch):
    if model_type in WINDOWED:
        monkeypatch.setattr(conftest, "UNAVOIDABLE", {*conftest.UNAVOIDABLE, "W-SDPA-GPU"})
    model, processor = pair_of(model_type)
    package = converted(model, processor, tmp_path, precision="float32", context=704)
    assert errors_of(package, model, processor).max() < 0.01
    is_refused = model_type == "chameleon"
    with pytest.raises(pippin.Mismatch, match="too large") if is_refused else nullcontext():
        package = converted(model, processor, tmp_path, layout="ane", context=704, verify=False)
        assert np.median(errors_of(package, model, processor)) < 0.02


@pytest.mark.sweep
@pytest.mark.parametrize("model_type", REFUSED)
def test_is_refused(model_type, tmp_path):
    with pytest.raises(pippin.Refused, match=REFUSED[model_type][1]):
        converted(*pair_of(model_type), tmp_path, context=704)
