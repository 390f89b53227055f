"""Which function lowers which op, and how a call's arguments reach it."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import Tensor, fx

from pippin.capture.trace.internals import OpOverload

F = TypeVar("F", bound=Callable[..., Any])

# Arguments that say nothing of the values computed. The graph already gives each result's dtype.
_IRRELEVANT = {
    *("dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking", "copy"),
    *("implicit", "cudnn_enable", "cudnn_enabled", "requires_grad"),
}


@dataclass(frozen=True)
class Lowering:
    function: Callable[..., Any]
    promotes: bool
    folds: bool


LOWERINGS: dict[Any, Lowering] = {}
DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {}
# Calls that take or give complex numbers look only here.
PAIR_LOWERINGS: dict[Any, Lowering] = {}
PAIR_DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {}


def lowers(
    *ops: Any, promote: bool = False, fold: bool = True, pairs: bool = False
) -> Callable[[F], F]:
    """Registers `function(builder, *arguments)` for overloads, or for all overloads of an op.

    It takes the schema's arguments in order, and its keyword-only ones by name. A call that sets
    an argument which the function does not take is never passed to it. It returns values, raises
    `Unsupported`, or returns `NotImplemented` to have the call decomposed instead.

    `promote` casts tensor arguments to the result's dtype first. With `fold=False`, a call whose
    arguments are all constant comes here too, instead of being computed by PyTorch. With `pairs`,
    it is for calls on complex tensors, which come and go as `torch.view_as_real` shows them.
    """

    def register(function: F) -> F:
        _add(PAIR_LOWERINGS if pairs else LOWERINGS, ops, Lowering(function, promote, fold))
        return function

    return register


def decomposes(*ops: Any, pairs: bool = False) -> Callable[[F], F]:
    """Registers a function that computes these ops with other PyTorch ops.

    It is called like the op, and may raise `Unsupported` or return `NotImplemented`. With
    `pairs`, it is for calls on complex numbers.
    """

    def register(function: F) -> F:
        _add(PAIR_DECOMPOSITIONS if pairs else DECOMPOSITIONS, ops, function)
        return function

    return register


def _add(table: dict[Any, Any], ops: tuple[Any, ...], entry: Any) -> None:
    for op in ops:
        # A custom op's definition object holds its overload.
        op = getattr(op, "_opoverload", op)
        if op in table and str(op).startswith(("aten.", "prims.")):
            raise ValueError(f"{op} is registered already")
        table[op] = entry


def is_complex(node: fx.Node) -> bool:
    """Whether an ATen call takes or gives complex numbers."""
    examples = (item.meta.get("val") for item in (node, *node.all_input_nodes))
    return isinstance(node.target, OpOverload) and any(
        isinstance(item, complex) or (isinstance(item, Tensor) and item.is_complex())
        for item in (*examples, *node.args)
    )


def uses_only_first(node: fx.Node) -> bool:
    """Whether the graph reads no other of a call's several results."""
    return all(
        user.args[1:] == (0,) or not (user.users or user.op == "output") for user in node.users
    )


def look_up(table: dict[Any, Any], op: Any) -> Any:
    """An op's entry in a table: by overload, by packet, or by name if it was not yet defined."""
    packet = getattr(op, "overloadpacket", None)
    return table.get(op) or table.get(packet) or table.get(str(packet))


def bind(
    function: Callable[..., Any], op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[list[Any], dict[str, Any]] | None:
    """Arguments for a lowering, defaults filled in; None if it would ignore one that matters."""
    if not isinstance(op, OpOverload):
        return list(args), dict(kwargs)
    slots, names = _parameters(function)
    positional, named = [], {}
    for index, (name, default, keyword_only) in enumerate(_schema(op)):
        given = args[index] if index < len(args) else kwargs.get(name, default)
        if not keyword_only and index < slots and name not in names:
            positional.append(given)
        elif name in names:
            named[name] = given
        elif name not in _IRRELEVANT and given is not default and given != default:
            return None
    return positional, named


@functools.cache
def _schema(op: OpOverload) -> list[tuple[str, Any, bool]]:
    return [(item.name, item.default_value, item.kwarg_only) for item in op._schema.arguments]


@functools.cache
def _parameters(function: Callable[..., Any]) -> tuple[float, set[str]]:
    _, *parameters = inspect.signature(function).parameters.values()
    kinds = [parameter.kind for parameter in parameters]
    is_variadic = inspect.Parameter.VAR_POSITIONAL in kinds
    slots = float("inf") if is_variadic else kinds.count(inspect.Parameter.POSITIONAL_OR_KEYWORD)
    return slots, {item.name for item in parameters if item.kind is item.KEYWORD_ONLY}
