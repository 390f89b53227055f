"""A package that differs from its source is mended or refused, and the message says where."""

import pytest
import torch

import pippin
from pippin import language
from pippin.generation import from_models
from pippin.lowering import finish
from tests.support.language import assert_matches, converted, tiny
from tests.support.zoo import LOCAL_GLOBAL

pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.fixture
def no_grad():
    with torch.no_grad():
        yield


def built(source, layout="gpu"):
    (part,) = language.build(source, layout)
    finished = {name: finish(lowered, half=True) for name, lowered in part.functions.items()}
    return from_models([part.assemble(finished)])


@pytest.mark.parametrize("layout", ["gpu", "ane"])
@pytest.mark.parametrize("model_type", ["llama", "mixtral"])
def test_a_mismatch_names_the_first_module(model_type, layout):
    source = language.Source(tiny(model_type))
    package = built(source, layout)
    changed = tiny(model_type)
    changed.model.layers[1].self_attn.o_proj.weight.mul_(-1)
    with pytest.raises(pippin.Mismatch, match=r"first part in model\.layers\.1\.self_attn\.o_proj"):
        language.verify(language.Source(changed), package)


def test_routing_that_is_no_near_tie_is_a_mismatch():
    package = built(language.Source(tiny("mixtral")))
    changed = tiny("mixtral")
    changed.model.layers[0].mlp.gate.weight.mul_(-1)
    with pytest.raises(pippin.Mismatch, match=r"model\.layers\.0\.mlp"):
        language.verify(language.Source(changed), package)


def test_verification_passes_the_sliding_window():
    def model(window):
        return tiny("mistral", sliding_window=window, max_position_embeddings=256)

    package = built(language.Source(model(None)))
    with pytest.raises(pippin.Mismatch, match=r"from position 1[01]\d"):
        language.verify(language.Source(model(100)), package)


@pytest.mark.parametrize("layout", ["gpu", "ane"])
def test_a_residual_stream_that_outgrows_fp16_is_right_without_verification(layout, tmp_path):
    model = tiny("gemma3_text", **LOCAL_GLOBAL, head_dim=8)
    for layer in model.model.layers:
        layer.post_attention_layernorm.weight.mul_(2e4).add_(3e4)
        layer.post_feedforward_layernorm.weight.mul_(2e4).add_(3e4)
    assert_matches(
        converted(model, tmp_path, layout=layout, precision="float16", verify=False), model
    )


def test_other_overflows_are_mended_or_named(tmp_path):
    model = tiny()
    model.model.layers[1].mlp.up_proj.weight.mul_(1e3)
    model.model.layers[1].mlp.down_proj.weight.mul_(1e3)
    with pytest.raises(pippin.Mismatch, match=r"model\.layers\.1\.mlp\.down_proj.*float16"):
        converted(model, tmp_path, layout="ane")
    assert not (tmp_path / "model.mlpackage").exists()
    report = pippin.convert(model, path=tmp_path / "model.mlpackage")
    assert_matches(pippin.load_lm(report.path), model)
    assert "model.layers.1.mlp.down_proj" in report.kept_in_float32
    assert not any(module.startswith("model.layers.0") for module in report.kept_in_float32)


def test_a_compressed_package_is_told_from_another_model(tmp_path):
    package = converted(tiny(), tmp_path, compress="int4", verify=False)
    assert language.verify(language.Source(tiny()), package).worst_error > 0.05
    for other in (tiny("qwen2"), tiny(vocab_size=100)):
        with pytest.raises(pippin.Mismatch):
            language.verify(language.Source(other), package)


def test_the_source_model_is_left_as_it_was(tmp_path):
    model = tiny(attention_dropout=0.5).bfloat16().train()
    package = converted(model, tmp_path)
    assert (model.training, model.dtype) == (True, torch.bfloat16)
    assert model.config._attn_implementation == "eager"
    assert_matches(package, model.float().eval())


def test_logits_too_large_for_float16_to_tell_apart_stay_in_float32(tmp_path):
    model = tiny("phi", tie_word_embeddings=False)
    model.lm_head.bias.add_(2000)
    with pytest.raises(pippin.Mismatch, match=r"mean KL.*float16 is too coarse"):
        converted(model, tmp_path, precision="float16")
    report = pippin.convert(model, path=tmp_path / "model.mlpackage")
    assert report.kept_in_float32 == ["lm_head"]
    assert report.verification.mean_kl < 1e-4


def test_a_broken_checkpoint_is_not_blamed_on_float16(tmp_path):
    model = tiny()
    model.model.norm.weight[0] = torch.nan
    with pytest.raises(pippin.PippinError, match="PyTorch itself gives NaN"):
        converted(model, tmp_path)
