"""Each type in transformers' causal-LM mapping is right, or is refused with its true cause."""

import numpy as np
import pytest

import pippin
from tests.language.model_types import CONVERTED, NOT_BUILT, PAGE, REFUSED, context_of
from tests.support.causal_types import TYPES, tiny_of
from tests.support.language import conversation_errors, converted


def in_several_texts(package, model):
    """Float16, even in the cache, can tip a near-tie between experts. A fault is in each text."""
    has_experts = any("expert" in name for name, _ in model.named_parameters())
    return (conversation_errors(package, model, seed=n) for n in range(1, 4 if has_experts else 2))


def test_the_page_lists_every_type_and_nine_in_ten_convert():
    page = PAGE.read_text("utf-8")
    assert [name for name in TYPES if f"`{name}`" not in page] == []
    assert f"{len(CONVERTED)} convert, {len(REFUSED)} are refused" in " ".join(page.split())
    assert len(CONVERTED) >= 0.9 * (len(TYPES) - len(NOT_BUILT))


@pytest.mark.sweep
@pytest.mark.parametrize("model_type", CONVERTED)
def test_converts(model_type, tmp_path):
    model = tiny_of(model_type)
    options = {"context": context_of(model), "verify": False}
    package = converted(model, tmp_path, precision="float32", **options)
    assert any(errors.max() < 0.01 for errors in in_several_texts(package, model))
    package = converted(model, tmp_path, layout="ane", **options)
    assert any(
        max(map(np.median, np.split(errors, [70, 80]))) < 0.02
        for errors in in_several_texts(package, model)
    )


@pytest.mark.sweep
@pytest.mark.parametrize("model_type", REFUSED)
def test_is_refused(model_type, tmp_path):
    with pytest.raises(pippin.Refused, match=REFUSED[model_type][1]):
        converted(tiny_of(model_type), tmp_path, context=224, verify=False)
