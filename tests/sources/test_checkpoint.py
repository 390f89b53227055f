import re
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
import safetensors.torch
import torch
import transformers as tf
from huggingface_hub import errors

import pippin
from pippin import PippinError
from pippin.sources import checkpoint
from pippin.sources.checkpoint import Checkpoint
from pippin.sources.mapping import InFloat32, release
from tests.support.language import byte_tokenizer, converted, edit_json, tiny

IDS = torch.tensor([[5, 9, 77, 3]])


def load(folder, **options):
    return Checkpoint(folder, **options).load_model(tf.AutoModelForCausalLM)


def edit_config(folder, **changes):
    edit_json(folder / "config.json", **changes)


def resident_bytes():
    return 1024 * int(re.search(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[1])


@pytest.fixture
def folder(tmp_path):
    tiny().save_pretrained(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [("gemma2", {"head_dim": 8}), ("mixtral", {"intermediate_size": 4096, "num_hidden_layers": 1})],
)
def test_sharded_bfloat16_runs_as_if_loaded_in_float32(model_type, settings, tmp_path):
    tiny(model_type, **settings).bfloat16().save_pretrained(tmp_path, max_shard_size="20KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    model = load(tmp_path)
    assert {weight.dtype for weight in model.parameters()} == {torch.bfloat16}
    expected = tf.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)(IDS).logits
    for _ in range(2):  # The second pass reads weights that the first released.
        with InFloat32():
            torch.testing.assert_close(model(IDS).logits, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_weights_take_memory_only_until_they_are_released(tmp_path):
    tiny(vocab_size=400_000, tie_word_embeddings=True).save_pretrained(tmp_path)
    table = load(tmp_path).lm_head.weight
    before = resident_bytes()
    total = table.sum()
    assert resident_bytes() - before > 0.8 * table.nbytes
    release(table)
    assert resident_bytes() - before < 0.2 * table.nbytes
    assert table.sum() == total


def test_releasing_an_ordinary_tensor_leaves_it_alone():
    ones = torch.ones(1 << 20)
    release(ones)
    assert ones.all()


def test_pickles_load_only_on_request(folder):
    (folder / "model.safetensors").unlink()
    torch.save(tiny().state_dict(), folder / "pytorch_model.bin")
    with pytest.raises(PippinError, match="allow_pickle"):
        load(folder)
    torch.testing.assert_close(load(folder, allow_pickle=True)(IDS).logits, tiny()(IDS).logits)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_with_a_byte_order_mark(tmp_path, encoding):
    folder, model = tmp_path / "checkpoint", tiny(vocab_size=259)
    model.generation_config.repetition_penalty = 1.5
    model.save_pretrained(folder, max_shard_size="20KB")
    byte_tokenizer().save_pretrained(folder)
    expected = converted(folder, tmp_path, verify=False).generate("Café", 8, chat=True)
    for file in [*folder.glob("*.json"), *folder.glob("*.jinja")]:
        file.write_text(file.read_text("utf-8"), encoding)
    before = {file: file.read_bytes() for file in folder.iterdir()}
    lm = converted(folder, tmp_path, verify=False)
    assert (lm.generate("Café", 8, chat=True), lm.settings.repetition_penalty) == (expected, 1.5)
    assert {file: file.read_bytes() for file in folder.iterdir()} == before


def test_remote_code_does_not_run_unasked(folder):
    (folder / "own.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    edit_config(folder, model_type="own", auto_map={"AutoConfig": "own.Config"})
    with pytest.raises(PippinError, match="trust_remote_code"):
        load(folder)
    assert not (folder / "ran").exists()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "config.json").unlink(), "no config.json"),
        (lambda folder: (folder / "config.json").write_text("{"), "Cannot load"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"cut"), "Cannot load"),
        (lambda folder: edit_config(folder, vocab_size="128"), "vocab_size.*expected int"),
        (lambda folder: edit_config(folder, hidden_act="SILU"), "does not know, 'SILU'"),
        (lambda folder: edit_config(folder, num_hidden_layers=3), r"model\.layers\.2.*random"),
        (lambda folder: edit_config(folder, intermediate_size=8), "wrong shape"),
        (lambda folder: edit_config(folder, quantization_config={"bits": 4}), "already quantized"),
    ],
)
def test_a_bad_checkpoint_gets_one_clear_error(folder, damage, message):
    damage(folder)
    with pytest.raises(PippinError, match=message):
        load(folder)


@pytest.mark.parametrize(
    ("error", "message"),
    [(errors.GatedRepoError, "gated.*hf auth login"), (errors.RepositoryNotFoundError, "spelling")],
)
def test_hub_errors(error, message, monkeypatch):
    def refuse(*_, **__):
        raise error("no", response=Mock(headers={}))

    monkeypatch.setattr(checkpoint, "hf_hub_download", refuse)
    with pytest.raises(PippinError, match=message):
        Checkpoint("someone/model")


@pytest.fixture
def hub(folder, monkeypatch):
    """Serves the folder as a Hub repository, but fails on the names in the set that it gives."""
    byte_tokenizer().save_pretrained(folder)
    failing = set()

    def download(hub_id, name, revision):
        if name in failing:
            raise errors.LocalEntryNotFoundError("503")
        if not (folder / name).exists():
            as_from_a_mirror = errors.HfHubHTTPError("", response=Mock(status_code=404, headers={}))
            raise errors.LocalEntryNotFoundError("404") from as_from_a_mirror
        return folder / name

    monkeypatch.setattr(checkpoint, "hf_hub_download", download)
    monkeypatch.setattr(Checkpoint, "load", lambda _, loader: loader.from_pretrained(folder))
    return failing


@pytest.mark.parametrize(
    "name",
    ["generation_config.json", "chat_template.jinja", "tokenizer_config.json", "modules.json"],
)
def test_a_hub_error_is_not_an_absent_file(hub, name):
    hub.add(name)
    with pytest.raises(PippinError, match=f"Cannot get {name}"):
        pippin.explain("someone/model")


def test_offline_the_cache_is_the_whole_checkpoint(hub, monkeypatch):
    hub.add("generation_config.json")
    monkeypatch.setattr(checkpoint, "is_offline_mode", lambda: True)
    assert load("someone/model").generation_config.eos_token_id == 2


def test_a_loaded_model_does_not_lose_its_tokenizer_to_a_hub_error(hub):
    hub.add("config.json")
    model = tiny()
    model.name_or_path = "someone/model"
    with pytest.raises(PippinError, match="For the tokenizer"):
        pippin.explain(model)


def test_stored_layers_that_the_config_leaves_out_are_named(folder, caplog):
    edit_config(folder, num_hidden_layers=1)
    assert pippin.explain(folder) == []
    assert "model.layers.1." in caplog.text


@pytest.mark.parametrize(
    ("extra", "is_named"),
    [
        ("model.layers.0.self_attn.q_proj.bias", True),
        ("model.layers.0.self_attn.q_norm.weight", True),
        ("lm_head.bias", True),
        ("model.layers.0.self_attn.rotary_emb.inv_freq", False),
        ("model.layers.0.self_attn.masked_bias", False),
        ("model.pooler.dense.weight", False),
        ("model.position_ids", False),
        ("v_head.summary.weight", False),
    ],
)
def test_only_extras_that_matter_are_named(folder, caplog, extra, is_named):
    weights = tiny().state_dict() | {extra: torch.ones(4)}
    safetensors.torch.save_file(weights, folder / "model.safetensors")
    load(folder)
    assert (extra in caplog.text) == is_named


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("model_index.json", "{}", "diffusers pipeline.*example call"),
        ("config.json", '{"_diffusers_version": "0.30"}', "model of diffusers.*example call"),
        ("adapter_config.json", "{}", "peft adapter.*PeftModel"),
        ("Manifest.json", "{}", "Core ML package already"),
    ],
)
def test_other_kinds_of_folder_are_named(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(PippinError, match=message):
        pippin.explain(tmp_path)


def test_a_vision_language_model_does_not_become_a_text_encoder(tmp_path):
    vision = tf.CLIPVisionConfig(
        hidden_size=8, intermediate_size=8, num_hidden_layers=2, num_attention_heads=2
    )
    model = tf.LlavaForConditionalGeneration(
        tf.LlavaConfig(vision_config=vision, text_config=tiny().config, image_token_index=5)
    )
    model.save_pretrained(tmp_path)
    for source in (tmp_path, model):
        with pytest.raises(PippinError, match=r"no processor.*text_only=True"):
            pippin.explain(source)
    with pytest.raises(PippinError, match="no default interface"):
        pippin.explain(tf.LlavaModel.from_pretrained(tmp_path))
