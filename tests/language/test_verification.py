"""A package that differs from its source is mended or refused, and the message says where."""

import numpy as np
import pytest
import torch

import pippin
from tests.support.causal_types import tiny_of
from tests.support.language import assert_matches, byte_tokenizer, converted, tiny
from tests.support.zoo import LOCAL_GLOBAL

pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.fixture
def no_grad():
    with torch.no_grad():
        yield


def saved(model, folder, **options):
    return pippin.convert(model, path=folder / "model.mlpackage", verify=False, **options).path


@pytest.mark.parametrize("layout", ["gpu", "ane"])
@pytest.mark.parametrize("model_type", ["llama", "mixtral"])
def test_a_mismatch_names_the_first_module(model_type, layout, tmp_path):
    path = saved(tiny(model_type), tmp_path, layout=layout)
    changed = tiny(model_type)
    changed.model.layers[1].self_attn.o_proj.weight.mul_(-1)
    with pytest.raises(pippin.Mismatch, match=r"first part in model\.layers\.1\.self_attn\.o_proj"):
        pippin.verify(path, changed)


def test_routing_that_is_no_near_tie_is_a_mismatch(tmp_path):
    path = saved(tiny("mixtral"), tmp_path)
    changed = tiny("mixtral")
    changed.model.layers[0].mlp.gate.weight.mul_(-1)
    with pytest.raises(pippin.Mismatch, match=r"model\.layers\.0\.mlp"):
        pippin.verify(path, changed)


def test_verification_passes_the_sliding_window(tmp_path):
    def model(window):
        return tiny("mistral", sliding_window=window, max_position_embeddings=256)

    path = saved(model(None), tmp_path)
    with pytest.raises(pippin.Mismatch, match=r"from position 1\d\d"):
        pippin.verify(path, model(100))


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
        converted(model, tmp_path, layout="ane", precision="float16")
    assert not (tmp_path / "model.mlpackage").exists()
    report = pippin.convert(model, path=tmp_path / "model.mlpackage")
    assert_matches(pippin.load_lm(report.path), model)
    assert any("model.layers.1.mlp.down_proj" in call for call in report.kept_in_float32)
    assert not any("model.layers.0" in call for call in report.kept_in_float32)


def test_a_compressed_package_is_told_from_another_model(tmp_path):
    path = saved(tiny(), tmp_path, compress="int4")
    assert pippin.verify(path, tiny()).worst_error > 0.05
    for other in (tiny("qwen2"), tiny(vocab_size=100)):
        with pytest.raises(pippin.Mismatch):
            pippin.verify(path, other)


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
    (kept,) = report.kept_in_float32
    assert "in lm_head" in kept
    assert report.verification.mean_kl < 1e-4


def test_a_broken_checkpoint_is_not_blamed_on_float16(tmp_path):
    model = tiny()
    model.model.norm.weight[0] = torch.nan
    with pytest.raises(pippin.PippinError, match="PyTorch itself gives NaN"):
        converted(model, tmp_path)


def test_a_collapsed_compressed_package_fails(tmp_path):
    model = tiny(tie_word_embeddings=False)
    path = saved(model, tmp_path, compress=pippin.Compression("int8", method="round"))
    assert pippin.verify(path, model).mean_kl < 0.01
    model.lm_head.weight.mul_(8)
    with pytest.raises(pippin.Mismatch, match=r"mean KL.*the limit is 1\.5"):
        pippin.verify(path, model)


def test_a_difference_that_only_a_long_text_shows(tmp_path):
    def model():
        return tiny("gpt2", max_position_embeddings=1024)

    path, changed = saved(model(), tmp_path), model()
    changed.transformer.wpe.weight[900:].neg_()
    with pytest.raises(pippin.Mismatch, match="1024 random tokens"):
        pippin.verify(path, changed)


def test_samples_are_texts_or_ids(tmp_path):
    model, path = tiny(vocab_size=260), tmp_path / "model.mlpackage"
    samples = ["A text of the user's own.", [5, 6, 7], [9]]
    report = pippin.convert(model, path=path, tokenizer=byte_tokenizer(), samples=samples)
    assert "the samples" in report.verification.inputs
    assert "(limit 0.005)" in str(report)


def test_pytorch_never_attends_over_the_square_of_a_window(tmp_path):
    model = tiny("mistral", sliding_window=2048, max_position_embeddings=4096)
    lengths = []
    model.model.embed_tokens.register_forward_hook(
        lambda _, ids, __: lengths.append(ids[0].shape[1])
    )
    path = saved(model, tmp_path, context=4096)
    lengths.clear()
    assert "2120 random tokens" in pippin.verify(path, model).inputs
    assert max(lengths) <= 256


def test_a_model_that_float16_alone_upsets_is_told_so(tmp_path):
    model = tiny(num_hidden_layers=4)
    for layer in model.model.layers:
        layer.self_attn.q_proj.weight.mul_(30)
    with pytest.raises(pippin.Mismatch, match=r"PyTorch's own logits move.*float16.*gpu layout"):
        converted(model, tmp_path, layout="ane")


def test_near_ties_are_followed_past_a_sparse_index(tmp_path):
    model = tiny_of("dots3_note")
    package = converted(model, tmp_path, layout="ane", context=224)
    assert_matches(package, model, summary=np.median)


@pytest.mark.parametrize("layout", ["gpu", "ane"])
@pytest.mark.parametrize("model_type", ["qwen3_5_text", "qwen3_next", "granitemoehybrid", "mamba"])
def test_recurrent_models_verify_by_default(model_type, layout, tmp_path):
    model, path = tiny_of(model_type), tmp_path / "model.mlpackage"
    assert pippin.convert(model, path=path, layout=layout, context=96).verification.mean_kl < 5e-3
