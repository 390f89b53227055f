"""Sees each PyTorch call that a model makes, and gives it stand-ins for the model's tensors.

The real tensors are never computed with or written to, wherever the model keeps them.
"""

from collections.abc import Container, Mapping
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.overrides import TorchFunctionMode
from torch.utils._mode_utils import no_dispatch

from pippin.capture.equivalents import CPU, traceable
from pippin.capture.mapping import HALVES
from pippin.capture.nodes import new_placeholder
from pippin.capture.notes import Notes
from pippin.capture.origins import Author
from pippin.capture.quantized import is_quantized, plain
from pippin.capture.replay import Replayer, track

_ACCELERATORS = ("cuda", "mps", "xpu")
_DESCRIBE = {
    *(Tensor.shape.__get__, Tensor.dtype.__get__, Tensor.ndim.__get__),  # type: ignore[attr-defined]
    *(Tensor.size, Tensor.dim, Tensor.is_floating_point),
}
_READ = {
    *(Tensor.item, Tensor.tolist, Tensor.__bool__),
    *(Tensor.__int__, Tensor.__float__, Tensor.__index__),
}


class UnusableTensor(Exception):
    """With the reason and the cure."""


class Recorder(TorchFunctionMode):
    def __init__(
        self,
        fake_mode: FakeTensorMode,
        paths: Mapping[nn.Module, str],
        changing: Container[Tensor],
        widens: bool,
        replays: bool,
    ) -> None:
        """With `widens`, 16-bit floats become 32. With `replays`, repeated calls are copied."""
        super().__init__()
        self.tracer: Any = get_proxy_mode().tracer  # type: ignore[union-attr]
        self.held: dict[fx.Node, Tensor] = {}
        """The real tensor of each placeholder that was added."""
        self.stand_ins: dict[Tensor, Tensor] = {}
        self.read: set[Tensor] = set()
        """Real tensors whose values may have gone into Python, and so into the graph."""
        self.replayer = Replayer(self.tracer)
        self.notes = Notes(self.tracer.graph, fake_mode.shape_env, paths)
        self._fake_mode = fake_mode
        self._changing = changing
        self._widens = widens
        self._replays = replays

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **kwargs)
        if getattr(get_proxy_mode(), "tracer", None) is not self.tracer:
            return func(*args, **kwargs)
        with torch._C.DisableTorchFunction():
            if func in _READ and is_real(args[0]) and args[0] not in self._changing:
                self.read.add(args[0])
                with no_dispatch():
                    return func(*args)
            args = self.substitute(args)
            kwargs = {name: self.substitute(item) for name, item in kwargs.items()}
            if func in _DESCRIBE:
                return func(*args, **kwargs)
            func = traceable(func, args)
        if self._widens and func in (Tensor.half, Tensor.bfloat16):
            func = Tensor.float
        self.notes.catch_up(Author.USER)
        result = self.replayer.call(func, args, kwargs) if self._replays else func(*args, **kwargs)
        self.notes.catch_up(Author.FRAMEWORK)
        return result

    def substitute(self, item: Any) -> Any:
        kind = type(item)
        if kind is FakeTensor:
            return item
        if kind is tuple or kind is list:
            return kind(map(self.substitute, item))
        if kind is slice:
            return slice(*self.substitute((item.start, item.stop, item.step)))
        if kind is torch.dtype:
            return torch.float32 if self._widens and item in HALVES else item
        if kind is torch.device or kind is str:
            return CPU if str(item).partition(":")[0] in _ACCELERATORS else item
        if isinstance(item, nn.ParameterList):
            return self.substitute(list(item))
        if not is_real(item):
            return item
        if item not in self.stand_ins:
            self.stand_ins[item] = self._stand_in(item)
        return self.stand_ins[item]

    def _stand_in(self, tensor: Tensor) -> Tensor:
        dtype, constant = self.substitute(tensor.dtype), None
        with no_dispatch():
            blank = _blank_like(tensor, dtype)
            fake, example = (FakeTensor(self._fake_mode, blank.detach(), CPU) for _ in range(2))
            # The tracer computes with a single known number, so that Python can branch on it.
            if tensor.numel() == 1 and tensor not in self._changing and not tensor.is_meta:
                constant = plain(tensor).detach().to(CPU, dtype, copy=True)
                self.read.add(tensor)
        node = new_placeholder(self.tracer.graph, f"held_{len(self.held)}", example)
        self.held[node] = tensor
        track(self.tracer, fake, node, constant)
        return fake


def _blank_like(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    if nn.parameter.is_lazy(tensor):
        raise UnusableTensor("a lazy module has no weights yet", "Call the model once first.")
    if is_quantized(tensor):
        return torch.empty(tensor.shape, dtype=dtype, device="meta")
    is_wrapper = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    if is_wrapper or tensor.is_quantized or tensor.layout is not torch.strided:
        raise UnusableTensor(
            "a weight is sparse, or quantized in a way that Pippin cannot read",
            "Pass the model with dense float weights, and quantize with compress=.",
        )
    return torch.empty_like(tensor, dtype=dtype, device="meta")


def is_real(item: Any) -> bool:
    return (
        isinstance(item, Tensor)
        and not isinstance(item, FakeTensor)
        and not torch._C._functorch.is_functorch_wrapped_tensor(item)
    )
