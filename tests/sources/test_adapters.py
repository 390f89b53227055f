import contextlib

import peft
import pytest
import torch
import transformers as tf

import pippin
from pippin.sources.adapters import with_adapters_merged
from pippin.sources.checkpoint import Checkpoint
from pippin.sources.mapping import InFloat32
from tests.support.language import assert_matches, converted, edit_json, tiny

IDS = torch.tensor([[5, 9, 77, 3]])


def adapted(model, config=None):
    torch.manual_seed(0)
    model = peft.get_peft_model(model, config or peft.LoraConfig(target_modules="all-linear"))
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += torch.randn_like(weight) / 8
    return model.eval()


@pytest.fixture
def folder(tmp_path):
    tiny().bfloat16().save_pretrained(tmp_path / "both")
    adapted(tiny()).save_pretrained(tmp_path / "both")
    return tmp_path / "both"


def test_an_adapter_beside_the_weights_is_applied(folder, tmp_path):
    expected = tf.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    assert expected.peft_config
    merged = Checkpoint(folder).load_model(tf.AutoModelForCausalLM)
    with InFloat32():
        torch.testing.assert_close(merged(IDS).logits, expected(IDS).logits, atol=1e-4, rtol=1e-4)
    assert_matches(converted(folder, tmp_path), expected)
    assert_matches(converted(expected, tmp_path), expected)


def test_a_peft_model_gets_a_cache(tmp_path):
    model = adapted(tiny())
    assert_matches(converted(model, tmp_path), model)


@pytest.mark.parametrize("is_on", [True, False])
@pytest.mark.parametrize(
    "config",
    [
        lambda: peft.LoraConfig(target_modules=["v_proj"], use_dora=True, use_rslora=True),
        lambda: peft.LoraConfig(target_modules=["embed_tokens", "lm_head"]),
        lambda: peft.LoraConfig(target_modules=["v_proj"], modules_to_save=["lm_head"]),
        lambda: peft.LoraConfig(target_modules=["v_proj"], trainable_token_indices=[5, 9]),
        lambda: peft.IA3Config(target_modules=["up_proj"], feedforward_modules=["up_proj"]),
    ],
)
def test_merging_keeps_the_results_and_the_original(config, is_on):
    model = adapted(tiny(tie_word_embeddings=True), config())
    with contextlib.nullcontext() if is_on else model.disable_adapter():
        expected = model(IDS).logits
        merged = with_adapters_merged(model)
        assert torch.equal(model(IDS).logits, expected)
    torch.testing.assert_close(merged(IDS).logits, expected, atol=1e-4, rtol=1e-4)
    assert not any(type(module).__module__.startswith("peft") for module in merged.modules())


def test_an_adapter_that_changes_no_weights_is_refused():
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with pytest.raises(pippin.PippinError, match=r"adapter.*PROMPT_TUNING"):
        pippin.explain(adapted(tiny(), config))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda at: edit_json(at / "adapter_config.json", target_modules=["q_proj"]), "not fit"),
        (lambda at: edit_json(at / "adapter_config.json", r=3), "adapter"),
        (lambda at: (at / "adapter_model.safetensors").unlink(), "no adapter_model.*allow_pickle"),
        (lambda at: (at / "model.safetensors").unlink(), "peft adapter, without the model"),
    ],
)
def test_a_bad_adapter_is_not_dropped(folder, damage, message):
    damage(folder)
    with pytest.raises(pippin.PippinError, match=message):
        pippin.explain(folder)


def test_without_peft_an_adapter_is_refused(folder, monkeypatch):
    monkeypatch.setattr(tf.utils, "is_peft_available", lambda: False)
    with pytest.raises(pippin.PippinError, match=r"pippin\[adapters\]"):
        pippin.explain(folder)
