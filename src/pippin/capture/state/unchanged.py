"""Running a user's module without leaving a mark on it."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from pippin.capture.state.objects import ObjectSnapshot
from pippin.capture.state.places import outline


class Snapshot:
    """What a forward pass can change in modules: attributes, buffers and the buffers' contents."""

    def __init__(self, *roots: nn.Module) -> None:
        self._holdings = ObjectSnapshot({str(index): root for index, root in enumerate(roots)})
        self._memory = {
            tensor: tensor.data
            for tensor in self._holdings.tensors
            if type(tensor) in (torch.Tensor, nn.Parameter)
            and tensor.layout is torch.strided
            and not (tensor.is_meta or tensor.is_quantized)
        }
        # A model that writes to a parameter is refused, and copies would double its memory.
        buffers = (data for held, data in self._memory.items() if type(held) is torch.Tensor)
        self._contents = {data: data.clone() for data in buffers}

    def restore(self) -> None:
        self._holdings.restore()
        self._restore_contents()

    def restore_tensors(self) -> None:
        """Puts back the tensors that were there, and leaves all else that a call has done."""
        for change in self._holdings.changes():
            if outline(change.new) == outline(change.old):
                change.undo()
        self._restore_contents()

    def _restore_contents(self) -> None:
        for tensor, data in self._memory.items():
            if tensor.data_ptr() != data.data_ptr() or tensor.shape != data.shape:
                tensor.data = data
        for data, contents in self._contents.items():
            if not torch.equal(data, contents):
                data.copy_(contents)


@contextmanager
def unchanged(*modules: nn.Module) -> Iterator[None]:
    snapshot = Snapshot(*modules)
    try:
        yield
    finally:
        snapshot.restore()
