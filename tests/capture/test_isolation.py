"""Converting leaves the process as it was, and leaves its other threads alone."""

import builtins
import collections
import contextlib
import gc
import logging
import math
import random
import threading
import types
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from transformers.activations import ACT2FN

import pippin
from tests.support.compare import Fn, assert_converts, rand

X = rand(2, 8)


def process_state():
    namespaces = (math, builtins, logging.Logger, nn.Module, torch.compiler, torch.backends.mha)
    return (
        [{name: id(item) for name, item in vars(each).items()} for each in namespaces],
        (logging.root.manager.disable, list(logging.root.handlers), list(warnings.filters)),
        (gc.isenabled(), gc.get_threshold(), torch.is_grad_enabled(), torch.get_default_dtype()),
        (torch.backends.mkldnn.enabled, torch.get_num_threads()),
        (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()),
    )


class NamesTheTable(nn.Module):
    def forward(self, x):
        return ACT2FN["gelu"](x)


def test_a_table_that_makes_its_items_when_read_is_left_alone(tmp_path):
    before = list(collections.OrderedDict.items(ACT2FN))
    pippin.convert(NamesTheTable().eval(), X, path=tmp_path / "m")
    assert list(collections.OrderedDict.items(ACT2FN)) == before


def test_a_model_with_an_adapter(tmp_path):
    peft = pytest.importorskip("peft")
    base = nn.Sequential(nn.Linear(8, 8), nn.GELU())
    config = peft.LoraConfig(target_modules=["0"], init_lora_weights=False)
    before = list(collections.OrderedDict.items(ACT2FN))
    assert_converts(peft.get_peft_model(base, config), X)
    assert list(collections.OrderedDict.items(ACT2FN)) == before


def fails(x):
    raise KeyError


@pytest.mark.parametrize(
    "function",
    [
        torch.relu,
        fails,
        lambda x: x if x.sum() > 0 else -x,
        lambda x: x + torch.rand_like(x) * 0,
        lambda x: x * random.random() * np.random.rand(),
    ],
)
def test_no_global_differs_afterwards(function, tmp_path, monkeypatch):
    monkeypatch.setattr(threading, "active_count", lambda: 1)  # pytest may have threads of its own.
    model, path = Fn(function).eval(), tmp_path / "m.mlpackage"
    pippin.convert(torch.relu, X, path=path)
    before = process_state()
    for step in (
        lambda: pippin.verify(path, model, (X,)),
        lambda: pippin.explain(model, X),
        lambda: pippin.convert(model, X, path=path),
    ):
        with contextlib.suppress(pippin.PippinError):
            step()
        assert process_state() == before


def test_conversions_in_several_threads(tmp_path):
    models = [nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 8)).eval() for _ in range(8)]
    pippin.convert(models[0], X, path=tmp_path / "first")
    before = process_state()

    def convert(index):
        return pippin.convert(models[index], X, path=tmp_path / f"m{index}").path

    with ThreadPoolExecutor(4) as pool:
        paths = list(pool.map(convert, range(len(models))))
    assert process_state() == before
    for model, path in zip(models, paths, strict=True):
        torch.testing.assert_close(pippin.load(path)(X), model(X), rtol=0.02, atol=0.02)


def test_another_thread_works_as_usual_during_a_conversion(tmp_path, caplog):
    convolution, image = nn.Conv2d(4, 4, 3).eval(), rand(2, 4, 16, 16)
    seen = []

    def work():
        logging.getLogger("other").warning("heard")
        with pytest.raises(UserWarning):
            warnings.warn("heard", stacklevel=1)
        with torch.no_grad():
            results = convolution(image).tolist(), max(X[0]).item(), repr(math.pow(2, 3))
        return results, torch.backends.mha.get_fastpath_enabled()

    def meanwhile():
        other = threading.Thread(target=lambda: seen.append(work()))
        other.start()
        other.join()

    # Out of the model's sight, which would put back whatever it refers to.
    hidden = types.ModuleType("hidden")
    hidden.meanwhile = meanwhile

    def model(x):
        hidden.meanwhile()
        return x + 1

    with warnings.catch_warnings():
        warnings.filterwarnings("error", "heard")
        expected = work()
        pippin.convert(model, X, path=tmp_path / "m")
    assert len(seen) >= 2
    assert seen == [expected] * len(seen)
    assert caplog.messages.count("heard") == 1 + len(seen)
