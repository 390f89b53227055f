import json
import re
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
import transformers as tf
from huggingface_hub import errors

from pippin import PippinError
from pippin.sources import checkpoint
from pippin.sources.checkpoint import Checkpoint
from pippin.sources.mapping import InFloat32, release
from tests.support.language import tiny

IDS = torch.tensor([[5, 9, 77, 3]])


def load(folder, **options):
    return Checkpoint(folder, **options).load_model(tf.AutoModelForCausalLM)


def edit_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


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
