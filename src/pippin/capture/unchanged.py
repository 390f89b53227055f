"""Running a user's module without leaving a mark on it."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from pippin.capture.holdings import Holdings


class Snapshot:
    """What a forward pass can change in modules: attributes, buffers and the buffers' contents."""

    def __init__(self, *roots: nn.Module) -> None:
        self._holdings = Holdings({str(index): root for index, root in enumerate(roots)})
        self._contents = {
            tensor: tensor.detach().clone()
            for tensor in self._holdings.tensors
            if type(tensor) is torch.Tensor
            and not isinstance(tensor, nn.Parameter)
            and tensor.layout is torch.strided
            and not tensor.is_meta
        }

    def restore(self) -> None:
        self._holdings.restore()
        with torch.no_grad():
            for tensor, contents in self._contents.items():
                if not torch.equal(tensor, contents):
                    tensor.copy_(contents)


@contextmanager
def unchanged(*modules: nn.Module) -> Iterator[None]:
    snapshot = Snapshot(*modules)
    try:
        yield
    finally:
        snapshot.restore()
