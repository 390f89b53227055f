"""Packages that a release wrote open whole in every later one.

`python -m tests.test_stored` adds an archive for a new metadata format. Never rewrite an old one.
"""

import shutil
import tempfile
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
from torch import nn
from torch.export import Dim

import pippin
from pippin.package.metadata import FORMAT
from tests.support.compare import assert_same
from tests.support.language import byte_tokenizer, reference_logits, tiny, token_errors
from tests.support.seq2seq_types import picture_pair, tiny_seq2seq
from tests.support.sound import tone
from tests.support.speech import whisper_checkpoint
from tests.support.vision import picture
from tests.support.vision_types import tiny_pair

STORED = Path(__file__).parent / "stored"
TOKENS = [1, 40, 77, 258, 5]
X = torch.linspace(-1, 2, 12).view(3, 4)
WRITERS = {
    "t5": {"prompt": "Hi"},
    "whisper": {"audio": tone(1)},
    "reader": {"images": picture(60, 40)},
    "llava": {"prompt": "Hi", "images": picture(60, 40)},
    "adapted": {"prompt": "Hi"},
}


class Running(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.ones(4))

    def forward(self, x, *, rows):
        self.total += x[rows].sum(0)
        return {"total": self.total * 2, "flags": (x > 0, rows[0])}


def spectrum(x):
    return torch.linalg.svdvals(x @ torch.arange(16.0).view(4, 4).cos()) * 2


def store():
    model = tiny(vocab_size=259, hidden_size=16, intermediate_size=16, num_hidden_layers=2)
    language = {"tokenizer": byte_tokenizer(), "context": 64}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        np.save(folder / "logits.npy", reference_logits(model, TOKENS))
        pippin.convert(model, path=folder / "gpu", **language)
        pippin.convert(model, path=folder / "ane", layout="ane", parts=2, **language)
        pippin.convert(
            Running().eval(),
            (X,),
            {"rows": torch.tensor([0, 2])},
            path=folder / "state",
            dynamic_shapes={"rows": {0: Dim("count")}},
            sizes={"count": [2, 3]},
        )
        pippin.convert(spectrum, (X,), path=folder / "plan", fallback=True)
        store_writers(folder)
        shutil.make_archive(STORED / f"format-{FORMAT}", "xztar", folder)


def store_writers(folder):
    """Packages of each kind that writes text about something, and their first scores."""
    source, small = folder / "source", {"context": 64, "tokenizer": byte_tokenizer(None)}
    t5 = tiny_seq2seq("t5", vocab_size=259)
    pippin.convert(t5, path=folder / "t5", sizes={"source": [8, 16]}, **small)
    whisper_checkpoint(source)
    pippin.convert(source, path=folder / "whisper")
    shutil.rmtree(source)
    for name, (model, processor) in {
        "reader": picture_pair("vision-encoder-decoder"),
        "llava": tiny_pair("llava"),
    }.items():
        pippin.convert(model, path=folder / name, processor=processor, context=128)
    adapter = peft.LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False)
    adapters = {"legal": peft.get_peft_model(tiny(vocab_size=259), adapter)}
    pippin.convert(tiny(vocab_size=259), path=folder / "adapted", adapters=adapters, **small)
    np.savez(folder / "scores.npz", **{name: first_scores(folder, name) for name in WRITERS})


def first_scores(folder, name):
    package = pippin.load_lm(folder / name, adapter="legal" if name == "adapted" else None)
    seen = []

    def keep(_, scores):
        seen.append(scores.nan_to_num(neginf=0).numpy())
        return scores

    package.generate(max_new_tokens=1, logits_processor=[keep], **WRITERS[name])
    return seen[0]


def unpacked(number, folder):
    shutil.unpack_archive(STORED / f"format-{number}.tar.xz", folder)
    return folder


@pytest.fixture(params=range(1, FORMAT + 1))
def folder(request, tmp_path):
    return unpacked(request.param, tmp_path)


@pytest.mark.parametrize("number", range(3, FORMAT + 1))
def test_packages_that_write_about_something(number, tmp_path):
    with np.load(unpacked(number, tmp_path) / "scores.npz") as stored:
        for name, scores in stored.items():
            assert token_errors(first_scores(tmp_path, name), scores).max() < 0.01, name


@pytest.mark.parametrize("layout", ["gpu", "ane"])
def test_a_language_model(folder, layout):
    package = pippin.load_lm(folder / layout)
    assert token_errors(package.logits(TOKENS), np.load(folder / "logits.npy")).max() < 0.01
    assert package.text.encode("Hi") == byte_tokenizer().encode("Hi")
    assert package.generate("Hi", 4, chat=True) == package.generate(
        "<s>user: Hi</s><s>assistant: ", 4
    )


def test_a_module_with_state_and_listed_sizes(folder):
    package, model = pippin.load(folder / "state"), Running()
    for rows in map(torch.tensor, ([0, 2], [1, 1, 2])):
        assert_same(package(X, rows=rows), model(X, rows=rows), 1e-2)


def test_a_plan(folder):
    assert_same(pippin.load(folder / "plan")(X), spectrum(X), 1e-2)


if __name__ == "__main__":
    store()
