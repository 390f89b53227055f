"""Running a user's module without leaving a mark on it."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn


class Snapshot:
    """What a forward pass can change in modules: attributes, buffers and the buffers' contents."""

    def __init__(self, *roots: nn.Module) -> None:
        modules = {module: None for root in roots for module in root.modules()}
        self._attributes = {module: dict(vars(module)) for module in modules}
        held = [item for attributes in self._attributes.values() for item in attributes.values()]
        self._containers = [(item, item.copy()) for item in held if type(item) in (dict, list)]
        held += [buffer for module in modules for buffer in module._buffers.values()]
        self._tensors = {
            item: item.detach().clone()
            for item in held
            if isinstance(item, torch.Tensor) and not item.is_meta
        }

    def restore(self) -> None:
        for module, attributes in self._attributes.items():
            vars(module).clear()
            vars(module).update(attributes)
        for container, contents in self._containers:
            container.clear()
            (container.update if isinstance(container, dict) else container.extend)(contents)
        with torch.no_grad():
            for tensor, contents in self._tensors.items():
                if tensor.layout is torch.strided and not torch.equal(tensor, contents):
                    tensor.copy_(contents)


@contextmanager
def unchanged(*modules: nn.Module) -> Iterator[None]:
    snapshot = Snapshot(*modules)
    try:
        yield
    finally:
        snapshot.restore()
