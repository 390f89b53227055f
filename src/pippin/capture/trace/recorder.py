"""Sees each PyTorch call that a model makes, and gives it stand-ins for the model's tensors.

The real tensors are never computed with or written to, wherever the model keeps them.
"""

import inspect
from collections.abc import Container
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn
from torch.linalg import LinAlgError
from torch.overrides import TorchFunctionMode

from pippin.capture.nodes import (
    dtype_of,
    new_placeholder,
    nodes_after,
    operator_of,
    sizes_in,
    symbols_from_data,
)
from pippin.capture.quantized import is_quantized, plain
from pippin.capture.sizes.dims import between
from pippin.capture.trace.constants import ConstantEvaluator
from pippin.capture.trace.equivalents import CPU, traceable
from pippin.capture.trace.fakes import Fakes
from pippin.capture.trace.internals import (
    DataDependentOutputException,
    DisableTorchFunction,
    DynamicOutputShapeException,
    FakeTensor,
    GuardOnDataDependentSymNode,
    get_proxy_mode,
    ignore_backend_decomps,
    is_functorch_wrapped_tensor,
    no_dispatch,
)
from pippin.capture.trace.replay import Replayer, track
from pippin.sources.mapping import HALVES

aten = torch.ops.aten

_ACCELERATORS = ("cuda", "mps", "xpu")
_DESCRIBE = {
    *(Tensor.shape.__get__, Tensor.dtype.__get__, Tensor.ndim.__get__),  # type: ignore[attr-defined]
    *(Tensor.size, Tensor.dim, Tensor.is_floating_point),
}
_LEAVE_PYTORCH = {Tensor.numpy, Tensor.__array__, Tensor.data_ptr, Tensor.__dlpack__}
_SET_DATA = inspect.getattr_static(Tensor, "data").__set__
_READ = {
    *(Tensor.item, Tensor.tolist, Tensor.__bool__),
    *(Tensor.__int__, Tensor.__float__, Tensor.__index__, Tensor.__format__),
    *(Tensor.numpy, Tensor.__array__, Tensor.__contains__),
    *(torch.equal, Tensor.equal, torch.allclose, Tensor.allclose),
}
_TAKE_SIZES = {torch.arange, torch.zeros, torch.ones, torch.empty, Tensor.expand, Tensor.repeat}
_OF_MEMORY = {
    *(Tensor._base.__get__, Tensor._version.__get__, Tensor._is_view),  # type: ignore[attr-defined,union-attr]
    *(Tensor.untyped_storage, Tensor.storage, Tensor.data_ptr, Tensor.is_set_to),
}


class _FailedCheck(AssertionError, RuntimeError):
    """Stands for the errors of both `torch._assert` and `torch._assert_async`."""


# What each op raises for some data, where a package would just go on.
_RAISES = {
    aten._assert_async: _FailedCheck,
    **dict.fromkeys((aten.embedding, aten.index, aten.index_select, aten.take), IndexError),
    **dict.fromkeys((aten.index_put, aten.index_put_), IndexError),
    **dict.fromkeys((aten.gather, aten.scatter, aten.scatter_, aten.one_hot), RuntimeError),
    **dict.fromkeys((aten.linalg_cholesky, aten.linalg_solve), LinAlgError),
    **dict.fromkeys((aten.linalg_inv, aten.inverse), LinAlgError),
}
NOISE_AS_INPUT = "Draw the numbers outside the model, and pass them as an input."
NEEDS_DATA = (
    GuardOnDataDependentSymNode,
    DataDependentOutputException,
    DynamicOutputShapeException,
)


class Untraceable(Exception):
    """Something that tracing cannot follow. Its arguments are the op, the reason and the cure."""


class Recorder(TorchFunctionMode):
    def __init__(
        self, fakes: Fakes, changing: Container[Tensor], widens: bool, replays: bool
    ) -> None:
        """With `widens`, 16-bit floats become 32. With `replays`, repeated calls are copied."""
        super().__init__()
        self.tracer: Any = get_proxy_mode().tracer  # type: ignore[union-attr]
        self.held: dict[fx.Node, Tensor] = {}
        """The real tensor of each placeholder that was added."""
        self.stand_ins: dict[Tensor, Tensor] = {}
        self.rebound: dict[Tensor, Tensor] = {}
        """What was assigned to the `data` of real tensors."""
        self.reads_memory = False
        """Whether Python has asked which tensors share memory, or how often one was written."""
        self.constants = ConstantEvaluator(self.tracer, self.held, changing)
        self.replayer = Replayer(self.tracer, replays)
        self._assumptions = fakes.shape_env
        self._placed = self.tracer.graph._root.prev
        self._fake_mode, self._is_flexible = fakes.mode, bool(fakes.symbols)
        self._changing = changing
        self._widens = widens

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            with self._assumptions.running(is_own=False):
                return self._call(func, args, kwargs or {})
        except (*NEEDS_DATA, Untraceable) as error:
            self._assumptions.swallowed = error
            raise

    def place_new_nodes(self) -> list[fx.Node]:
        """Marks the nodes that are new since last time with the running module and line."""
        if nodes := nodes_after(self._placed):
            place, self._placed = self._assumptions.place(), nodes[-1]
            for node in nodes:
                node.meta["place"] = place
        return nodes

    def _call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **kwargs)
        if getattr(get_proxy_mode(), "tracer", None) is not self.tracer:
            return func(*args, **kwargs)
        with DisableTorchFunction():
            if func == _SET_DATA:
                return self._set_data(*args)
            args = self.substitute(args)
            if func in _READ and (values := self._values(args)):
                return _read(func, values, kwargs)
            if func in _LEAVE_PYTORCH:
                reason = "a tensor's values leave PyTorch here, where tracing cannot follow them"
                raise Untraceable("Tensor.numpy", reason, "Write this step with torch functions.")
            if kwargs.get("generator") is not None:
                reason = "it draws random numbers from a generator of its own"
                raise Untraceable(func.__name__, reason, NOISE_AS_INPUT)
            self.reads_memory |= func in _OF_MEMORY
            kwargs = {name: self.substitute(item) for name, item in kwargs.items()}
            if func is Tensor.__len__ and args[0].ndim and type(args[0].size(0)) is not int:
                self._assumptions.note_builtins("len")
            if func in _DESCRIBE:
                return func(*args, **kwargs)
            if func in _TAKE_SIZES:
                args = tuple(map(self._known_number, args))
            func = traceable(func, args, self._assumptions)
        if self._widens and func in (Tensor.half, Tensor.bfloat16):
            func = Tensor.float
        # The choice of a kernel would test flexible sizes. Its flags are those of every thread.
        is_choosing = self._is_flexible and "conv" in getattr(func, "__name__", "")
        with ignore_backend_decomps() if is_choosing else nullcontext():
            result = self.replayer.call(func, args, kwargs)
        for node in self.place_new_nodes():
            self._bound_selection(node)
            if (error := self._error_for_some_data(node)) and self._assumptions.should_raise():
                raise error("for some data")
        return result

    def _known_number(self, item: Any) -> Any:
        is_number = isinstance(item, Tensor) and not item.ndim and item.dtype is torch.int64
        return (
            _read(Tensor.item, known, {})
            if is_number and (known := self._values((item,)))
            else item
        )

    def _bound_selection(self, node: fx.Node) -> None:
        """torchvision says that suppression keeps two boxes or more, and gives no upper bound."""
        if str(operator_of(node)) == "torchvision.nms":
            env, (given, *_) = self._assumptions, sizes_in(node.all_input_nodes[0])
            most = given if isinstance(given, int) else env.bound_sympy(given.node.expr).upper
            for symbol in symbols_from_data(node):
                env.var_to_range[symbol] = between(0, max(most, 1))

    def _error_for_some_data(self, node: fx.Node) -> type[Exception] | None:
        if (error := _RAISES.get(operator_of(node))) not in (IndexError, RuntimeError):
            return error
        indices = (x for x in node.all_input_nodes if dtype_of(x) in (torch.int32, torch.int64))
        with DisableTorchFunction():
            return error if any(map(self.constants.depends_on_inputs, indices)) else None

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

    def forget(self) -> None:
        """Drops the stand-ins, so that the next call starts from the real tensors again."""
        self.stand_ins.clear()
        self.rebound.clear()

    def _values(self, args: tuple[Any, ...]) -> list[Any] | None:
        """The arguments with real tensors in place of fake ones, if all are known."""
        values = [self.constants.value(x) if isinstance(x, Tensor) else x for x in args]
        unknown = [x for x, value in zip(args, values, strict=True) if value is None is not x]
        for tensor in unknown:
            # The tracer goes on believing in a small constant that was written through a view.
            if tracked := self.tracer.tensor_tracker.get(tensor):
                track(self.tracer, tensor, tracked.proxy.node)
        return None if unknown else values

    def _set_data(self, tensor: Tensor, data: Tensor) -> None:
        """Follows `tensor.data = data`. Earlier views keep the old memory."""
        old, new = self.substitute((tensor, data))
        if old is new:
            return
        if is_real(tensor):
            self.stand_ins[tensor] = self.rebound[tensor] = new
        elif old not in set(self.stand_ins.values()) and self.replayer.have_same_form(old, new):
            self.tracer.tensor_tracker[old] = self.tracer.tensor_tracker[new]
        else:
            raise Untraceable(
                "Tensor.data", "tracing cannot follow this assignment", "Assign to the variable."
            )

    def _stand_in(self, tensor: Tensor) -> Tensor:
        dtype, constant = self.substitute(tensor.dtype), None
        with no_dispatch():
            blank = _blank_like(tensor, dtype)
            fake, example = (FakeTensor(self._fake_mode, blank.detach(), CPU) for _ in range(2))
            # The tracer computes with a single known number, so that Python can branch on it.
            if tensor.numel() == 1 and tensor not in self._changing and not tensor.is_meta:
                constant = plain(tensor).detach().to(CPU, dtype, copy=True)
                self.constants.read.add(tensor)
        node = new_placeholder(self.tracer.graph, f"held_{len(self.held)}", example)
        self.held[node] = tensor
        track(self.tracer, fake, node, constant)
        return fake


def _read(func: Any, values: list[Any], kwargs: dict[str, Any]) -> Any:
    with no_dispatch():
        result = func(*values, **kwargs)
    if isinstance(result, np.ndarray):
        result.flags.writeable = False  # The graph would miss a write to it.
    return result


def _blank_like(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    if nn.parameter.is_lazy(tensor):
        raise Untraceable("a weight", "a lazy module has none yet", "Call the model once first.")
    if is_quantized(tensor):
        return torch.empty(tensor.shape, dtype=dtype, device="meta")
    is_wrapper = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    if is_wrapper or tensor.is_quantized or tensor.layout is not torch.strided:
        raise Untraceable(
            "a weight",
            "it is sparse, or quantized in a way that Pippin cannot read",
            "Pass the model with dense float weights, and quantize with compress=.",
        )
    return torch.empty_like(tensor, dtype=dtype, device="meta")


def is_real(item: Any) -> bool:
    return (
        isinstance(item, Tensor)
        and not isinstance(item, FakeTensor)
        and not is_functorch_wrapped_tensor(item)
    )
