"""Packages that a release wrote open whole in every later one.

`python -m tests.test_stored` adds an archive for a new metadata format. Never rewrite an old one.
"""

import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim

import pippin
from pippin.package.metadata import FORMAT
from tests.support.compare import assert_same
from tests.support.language import byte_tokenizer, reference_logits, tiny, token_errors

STORED = Path(__file__).parent / "stored"
TOKENS = [1, 40, 77, 258, 5]
X = torch.linspace(-1, 2, 12).view(3, 4)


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
        shutil.make_archive(STORED / f"format-{FORMAT}", "xztar", folder)


@pytest.fixture(params=range(1, FORMAT + 1))
def folder(request, tmp_path):
    shutil.unpack_archive(STORED / f"format-{request.param}.tar.xz", tmp_path)
    return tmp_path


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
