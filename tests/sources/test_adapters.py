import contextlib

import peft
import pytest
import torch
import transformers as tf

import pippin
from pippin.sources.adapters import with_adapters_merged
from pippin.sources.checkpoint import Checkpoint
from pippin.sources.mapping import InFloat32
from tests.support.language import (
    adapted,
    assert_matches,
    byte_tokenizer,
    converted,
    edit_json,
    tiny,
)

IDS = torch.tensor([[5, 9, 77, 3]])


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


def alone(folder, base, model):
    model.peft_config["default"].base_model_name_or_path = str(base)
    model.save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("model_type", "config"),
    [
        ("llama", {"target_modules": ["v_proj"], "modules_to_save": ["lm_head", "norm"]}),
        ("llama", {"target_modules": ["q_proj"], "init_lora_weights": "pissa"}),
        ("qwen2", {"target_modules": ["q_proj", "embed_tokens"], "bias": "all"}),
        ("mixtral", {"target_modules": ["q_proj"], "target_parameters": ["experts.down_proj"]}),
    ],
)
def test_an_adapter_alone_brings_the_model_that_it_names(tmp_path, model_type, config):
    base = tiny(model_type, tie_word_embeddings=True).bfloat16()
    base.save_pretrained(tmp_path / "base")
    base = tf.AutoModelForCausalLM.from_pretrained(tmp_path / "base", dtype=torch.float32)
    model = adapted(base, peft.LoraConfig(**config))
    folder = alone(tmp_path / "adapter", tmp_path / "base", model)
    merged = Checkpoint(folder).load_model(tf.AutoModelForCausalLM)
    with InFloat32():
        torch.testing.assert_close(merged(IDS).logits, model(IDS).logits, atol=2e-4, rtol=2e-4)


def test_an_adapter_on_the_hub_with_added_tokens(a_hub, tmp_path):
    base, tokenizer = tiny(vocab_size=259), byte_tokenizer()
    for part in (base, tokenizer):
        part.save_pretrained(a_hub.root / "me/base")
    tokenizer.add_tokens(["<pippin>"])
    base.resize_token_embeddings(264)
    config = peft.LoraConfig(target_modules=["v_proj"], modules_to_save=["embed_tokens", "lm_head"])
    model = adapted(base, config)
    tokenizer.save_pretrained(folder := alone(a_hub.root / "me/adapter", "me/base", model))
    file = folder / "adapter_config.json"
    file.write_text(file.read_text(), "utf-8-sig")
    lm = converted("me/adapter", tmp_path)
    assert_matches(lm, model)
    assert lm.text.encode("<pippin>") == [259]


def test_an_adapter_brings_its_tasks_head(tmp_path):
    torch.manual_seed(0)
    config = tf.DistilBertConfig(vocab_size=128, dim=16, hidden_dim=16, n_layers=1, n_heads=2)
    tf.DistilBertForMaskedLM(config).save_pretrained(tmp_path / "base")
    base = tf.AutoModelForSequenceClassification.from_pretrained(tmp_path / "base", num_labels=3)
    model = adapted(base, peft.LoraConfig(task_type="SEQ_CLS", target_modules=["q_lin"]))
    folder = alone(tmp_path / "adapter", tmp_path / "base", model)
    package = pippin.load(pippin.convert(folder, path=tmp_path / "tuned").path)
    found = package.run({"input_ids": IDS, "attention_mask": torch.ones_like(IDS)})
    torch.testing.assert_close(found["logits"].float(), model(IDS).logits, atol=5e-3, rtol=0)


def test_an_adapter_whose_base_is_gone(a_hub, tmp_path):
    folder = alone(tmp_path / "adapter", "me/gone", adapted(tiny()))
    with pytest.raises(pippin.PippinError, match=r"for me/gone.*base_model_name_or_path"):
        pippin.explain(folder)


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
        (lambda at: (at / "model.safetensors").unlink(), "adapter that names no model"),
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
