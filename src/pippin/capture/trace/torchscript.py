"""Runs TorchScript in Python while tracing, so that it is followed like any other code.

PyTorch's own converter to an exported program takes attributes for constants and both sides of each
`if` for a `torch.cond`, so it loses state, and fails on code that checks its arguments.
"""

import functools
import math
import operator
from collections import namedtuple
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from pippin.capture.nodes import SYMBOLIC
from pippin.capture.origins import call_script_node
from pippin.capture.trace.internals import parse_schema, script_type_of
from pippin.capture.trace.numbers import SYMBOLIC_BUILTINS
from pippin.capture.trace.recorder import Untraceable, is_real
from pippin.capture.trace.recurrent import KINDS
from pippin.isolation import patched_in_this_thread

_COMPILED_CLASSES = "__torch__.torch.classes."
_NUMBERS = (bool, int, float, *SYMBOLIC)
_int, _float, _len = (SYMBOLIC_BUILTINS[name] for name in ("int", "float", "len"))

# TorchScript has an integer for each of these, which is its place here.
_ENUMS: dict[str, tuple[Any, ...]] = {
    "ScalarType": (
        *(torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.float16),
        *(torch.float32, torch.float64, torch.complex32, torch.complex64, torch.complex128),
        *(torch.bool, torch.qint8, torch.quint8, torch.qint32, torch.bfloat16),
    ),
    "Layout": (torch.strided, torch.sparse_coo),
    "MemoryFormat": (
        *(torch.contiguous_format, torch.preserve_format),
        *(torch.channels_last, torch.channels_last_3d),
    ),
}
# The tracer knows these by their names in `torch`.
_FUNCTIONS = {
    *(function.__name__ for function in KINDS),
    *("_pack_padded_sequence", "_pad_packed_sequence", "_shape_as_tensor", "tensor", "as_tensor"),
    *("quantize_per_tensor", "quantize_per_channel", "dequantize"),
}


def _raise(message: str, _kind: str | None = None) -> None:
    raise RuntimeError(message)


def _method(name: str) -> Callable[..., Any]:
    return lambda owner, *args: getattr(owner, name)(*args)


def _extreme(of_two: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda *items: functools.reduce(of_two, items if len(items) > 1 else items[0])


# What is Python whatever its operands.
_LANGUAGE: dict[str, Callable[..., Any]] = {
    "ListConstruct": lambda *items: list(items),
    "DictConstruct": lambda *items: dict(zip(items[::2], items[1::2], strict=True)),
    **dict.fromkeys(("TupleIndex", "__getitem__"), operator.getitem),
    **dict.fromkeys(("unchecked_cast", "unchecked_unwrap_optional"), lambda item: item),
    # A tracer's size stays a number until an op needs a tensor, so that it stays flexible.
    **dict.fromkeys(("NumToTensor", "_unwrap_optional", "data"), lambda item: item),
    **dict.fromkeys(("Uninitialized", "Print", "warn"), lambda *_: None),
    **dict.fromkeys(("Int", "IntImplicit"), _int),
    **dict.fromkeys(("Float", "FloatImplicit"), _float),
    **dict.fromkeys(("item", "ScalarImplicit"), lambda x: x.item() if torch.is_tensor(x) else x),
    **{name: operator.attrgetter(name) for name in ("device", "is_cuda", "is_nested")},
    **{name: _method(name) for name in ("dim", "numel", "is_floating_point", "is_contiguous")},
    **{name: _method(name) for name in ("append", "extend", "insert", "pop", "update", "get")},
    "size": lambda x, axis=None: list(x.shape) if axis is None else x.shape[axis],
    "shape": lambda x: list(x.shape),
    "dtype": lambda x: _ENUMS["ScalarType"].index(x.dtype),
    "tolist": lambda x, *_: x.tolist(),
    "format": lambda text, *items: text.format(*items),
    "keys": list,
    "items": lambda table: list(table.items()),
    "RaiseException": _raise,
    "Bool": bool,
    "len": _len,
    "list": list,
    "__is__": operator.is_,
    "__isnot__": operator.is_not,
    "__not__": operator.not_,
    "__contains__": operator.contains,
    "_set_item": operator.setitem,
    "__range_length": lambda start, stop, step: len(range(start, stop, step)),
    "__derive_index": lambda index, start, step: start + index * step,
}
# What is Python where no operand is a tensor.
_ON_PLAIN: dict[str, Callable[..., Any]] = {
    **{
        name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge", "mul", "neg")
    },
    **dict.fromkeys(("floordiv", "floor_divide"), operator.floordiv),
    **{name: getattr(math, name) for name in ("floor", "ceil")},
    "add": lambda x, y, alpha=1: x + y * alpha,
    "sub": lambda x, y, alpha=1: x - y * alpha,
    "rsub": lambda x, y, alpha=1: y - x * alpha,
    "div": lambda x, y, mode=None: {None: x / y, "floor": x // y, "trunc": _int(x / y)}[mode],
    "add_": operator.iadd,
    "remainder": operator.mod,
    "pow": operator.pow,
    "sqrt": lambda x: math.sqrt(x),
    "min": _extreme(torch.sym_min),
    "max": _extreme(torch.sym_max),
    "slice": lambda items, *bounds: items[slice(*bounds)],
    "values": lambda table: list(table.values()),
    "reverse": _method("reverse"),
    "__and__": operator.and_,
    "__or__": operator.or_,
}


@contextmanager
def interpreted_torchscript() -> Iterator[None]:
    natively = torch.ScriptMethod.__call__

    def call_method(method: Any, *args: Any, **kwargs: Any) -> Any:
        if method.raw_owner._type().qualified_name().startswith(_COMPILED_CLASSES):
            return natively(method, *args, **kwargs)
        return call(method, method.owner, *args, **kwargs)

    def call(code: Any, *args: Any, **kwargs: Any) -> Any:
        rest = code.schema.arguments[len(args) :]
        given = [*args, *(kwargs.get(each.name, each.default_value) for each in rest)]
        interpreter = _Interpreter()
        (result,) = interpreter.run(code.inlined_graph, given)
        interpreter.store_containers()
        return result

    with (
        patched_in_this_thread(torch.ScriptMethod, "__call__", call_method),
        patched_in_this_thread(torch.jit.ScriptFunction, "__call__", call),
    ):
        yield


class _Interpreter:
    def __init__(self) -> None:
        self._values: dict[int, Any] = {}
        self._containers: dict[tuple[int, str], tuple[Any, Any]] = {}
        """A module gives out copies of its lists and dicts, which code may then change."""

    def run(self, block: Any, arguments: list[Any]) -> list[Any]:
        self._bind(block.inputs(), arguments)
        for node in block.nodes():
            inputs = [self._values[each.unique()] for each in node.inputs()]
            self._bind(node.outputs(), call_script_node(self._results, node, inputs))
        return [self._values[each.unique()] for each in block.outputs()]

    def store_containers(self) -> None:
        for (_, name), (owner, container) in self._containers.items():
            owner.setattr(name, container)

    def _bind(self, names: Iterator[Any], items: Any) -> None:
        self._values.update(zip((each.unique() for each in names), items, strict=True))

    def _results(self, node: Any, inputs: list[Any]) -> Any:
        match node.kind():
            case "prim::Constant":
                if isinstance(constant := node.output().toIValue(), Tensor) and not constant.ndim:
                    vars(constant)["is_literal"] = True
                return [constant]
            case "prim::If":
                return self.run(list(node.blocks())[0 if inputs[0] else 1], [])
            case "prim::Loop":
                (most, goes_on, *carried), turn = inputs, 0
                while goes_on and turn < most:
                    goes_on, *carried = self.run(next(node.blocks()), [turn, *carried])
                    turn += 1
                return carried
            case "prim::GetAttr":
                return [self._get(inputs[0], node.s("name"))]
            case "prim::SetAttr":
                return self._set(inputs[0], node.s("name"), inputs[1])
            case "prim::CallMethod":
                return [inputs[0]._get_method(node.s("name"))(*inputs[1:])]
            case "prim::CreateObject":
                return [SimpleNamespace()]
            case "prim::TupleConstruct":
                return [_tuple(node.output().type(), inputs)]
            case "prim::TupleUnpack" | "prim::ListUnpack":
                return inputs[0]
            case "prim::ConstantChunk":
                return inputs[0].chunk(node.i("chunks"), node.i("dim"))
            case "prim::isinstance":
                found = script_type_of(inputs[0]).type()
                return [any(map(found.isSubtypeOf, node.tys("types")))]
        result = _call(node, inputs)
        return [result][: node.outputsSize()] if node.outputsSize() <= 1 else result

    def _get(self, owner: Any, name: str) -> Any:
        if not _is_scripted(owner):
            return getattr(owner, name)
        if isinstance(item := owner.getattr(name), list | dict):
            return self._containers.setdefault((hash(owner), name), (owner, item))[1]
        return item

    def _set(self, owner: Any, name: str, item: Any) -> list[Any]:
        if not _is_scripted(owner):
            setattr(owner, name, item)
        elif isinstance(item, list | dict):
            self._containers[hash(owner), name] = owner, item
        else:
            self._containers.pop((hash(owner), name), None)
            owner.setattr(name, item)
        return []


def _is_scripted(item: Any) -> bool:
    return isinstance(item, torch.ScriptObject)


def _tuple(kind: Any, items: list[Any]) -> tuple[Any, ...]:
    names = getattr(kind, "field_names", lambda: None)()
    return namedtuple("Fields", names)(*items) if names else tuple(items)


def _call(node: Any, inputs: list[Any]) -> Any:
    space, _, name = node.kind().partition("::")
    if space in ("aten", "prim") and name in _LANGUAGE:
        return _LANGUAGE[name](*inputs)
    if name in _ON_PLAIN and (plain := _plain(inputs)) is not None:
        return _ON_PLAIN[name](*plain)
    if "(" not in node.schema().removeprefix("("):
        cure = "Convert the nn.Module that the TorchScript was made from."
        raise Untraceable(node.kind(), "Pippin does not follow this part of TorchScript", cure)
    schema = parse_schema(node.schema())
    packet = getattr(getattr(torch.ops, space), name)
    args, kwargs = [], {}
    for parameter, item in zip(schema.arguments, inputs, strict=True):
        item = _as_argument(str(parameter.real_type), item)
        if parameter.kwarg_only:
            kwargs[parameter.name] = item
        else:
            args.append(item)
    if name in _FUNCTIONS:
        return getattr(torch, name)(*args, **kwargs)
    op = packet if space == "quantized" else getattr(packet, schema.overload_name or "default")
    result = op(*args, **kwargs)
    return list(result) if isinstance(result, tuple) and len(schema.returns) == 1 else result


def _plain(inputs: list[Any]) -> list[Any] | None:
    """The operands as Python's own values, if any tensor is one of a tracer's constant numbers."""
    tensors = [item for item in inputs if isinstance(item, Tensor)]
    has_number = any(isinstance(item, _NUMBERS) for item in inputs[:2])
    if tensors and not (has_number and all(_is_literal(item) for item in tensors)):
        return None
    return [item.item() if isinstance(item, Tensor) else item for item in inputs]


def _is_literal(tensor: Tensor) -> bool:
    return is_real(tensor) and "is_literal" in vars(tensor)


def _as_argument(kind: str, item: Any) -> Any:
    kind = kind.removeprefix("Optional[")
    if kind.rstrip("]") in _ENUMS and isinstance(item, int):
        return _ENUMS[kind.rstrip("]")][item]
    if kind.startswith("List[Tensor") and item is not None:
        return [_as_argument("Tensor", each) for each in item]
    if kind.startswith("Tensor") and isinstance(item, _NUMBERS):
        is_float = isinstance(item, float | torch.SymFloat)
        return torch.scalar_tensor(item, dtype=torch.float32 if is_float else torch.int64)  # type: ignore[arg-type]
    return item
