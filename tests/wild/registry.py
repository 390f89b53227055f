"""Other people's models, as their libraries build them, in their smallest forms.

Importing a module of models fills `MODELS`. Nothing is downloaded: weights are random, unless the
library carries its own.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import nn


@dataclass
class Wild:
    model: Callable
    call: Callable[[], tuple]
    """Makes fresh arguments."""
    options: dict = field(default_factory=dict)
    """For `pippin.convert`."""
    other_calls: list = field(default_factory=list)
    """Makers of arguments at other sizes."""
    split: Callable = field(default=lambda tensors: ([], tensors))
    """Parts a result into tables whose rows may come in any order, and other tensors."""


MODELS = {}


def models(library, **variants):
    """Registers a builder once for each variant, which gives its arguments."""

    def register(build):
        for name, arguments in variants.items():
            arguments = arguments if isinstance(arguments, tuple) else (arguments,)
            MODELS[f"{library}-{name}"] = functools.partial(build, *arguments)
        return build

    return register


def model(library):
    return lambda build: models(library, **{build.__name__: ()})(build)


def picture(*shape):
    """Smooth shapes with some grain, between 0 and 1."""
    coarse = torch.rand(1, shape[-3], 6, 6)
    smooth = nn.functional.interpolate(coarse, shape[-2:], mode="bilinear")
    return (0.8 * smooth + 0.2 * torch.rand(smooth.shape)).reshape(shape)


def sound(*shape):
    """A tone that swells, in some noise."""
    time = torch.arange(shape[-1]) / 16000
    tone = torch.sin(time * 2 * torch.pi * (100 + 400 * torch.rand(()))) * torch.sin(time * 30)
    return 0.3 * tone + 0.05 * torch.randn(shape)


def with_statistics(module, *batch, floor=1.0):
    """Gives batch norms the statistics of a batch. With their first ones, signals die out.

    A `floor`, as a share of the mean variance, keeps any channel from being magnified far more than
    its neighbours. It also damps the signal, so deep networks need a lower one.
    """
    norms = [x for x in module.eval().modules() if isinstance(x, nn.modules.batchnorm._BatchNorm)]
    for norm in norms:
        norm.train().momentum = 1.0
    with torch.no_grad():
        module(*batch)
    for norm in norms:
        norm.running_var += floor * norm.running_var.mean()
    return module.eval()
