"""What is to be captured: a callable with an example call, checked once."""

import functools
import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn
from torch.export import AdditionalInputs, ShapesCollection

from pippin.capture import nesting
from pippin.capture.quantized import has_modes
from pippin.capture.sizes.dims import Dims, Form, Multiple, read_dims
from pippin.errors import PippinError
from pippin.package.names import Names

_EXAMPLE = (
    "Pass an example call, as in pippin.convert(model, (x,), path=...), or give the command"
    " --shape 1,3,224,224."
)
PACK_INSIDE = "Pass the padded batch and its lengths, and call pack_padded_sequence in forward."
_KIND = inspect.Parameter


@dataclass
class TraceInput:
    """A callable, its example call and its flexible sizes."""

    function: Callable[..., Any]
    owner: Any
    """The module whose paths name the weights, or else the function itself."""
    parameters: list[str]
    """The names that positional arguments take."""
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    dims: Dims
    is_exported: bool = False

    def named(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        return dict(zip(self.parameters, args, strict=False)) | kwargs

    def at(self, sizes: Mapping[str, int]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Returns a copy of the example at other sizes. Tensors are cut short or repeated."""
        example = nesting.cloned((self.args, self.kwargs))
        pairs = zip(nesting.leaves(example), self.dims.forms, strict=True)
        return nesting.with_leaves(example, [_resized(*pair, sizes) for pair in pairs])

    def inputs_at(self, sizes: Mapping[str, int]) -> list[Any]:
        """The leaves of `at(sizes)` that are inputs of the graph."""
        pairs = zip(nesting.leaves(self.at(sizes)), self.dims.forms, strict=True)
        return [leaf for leaf, form in pairs if form is not None]


class Method(nn.Module):
    """A function or a bound method, as a module that holds what its owner does."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.forward = function
        owner = owner_of(function)
        if isinstance(owner, nn.Module):
            self._modules, self._parameters = owner._modules, owner._parameters
            self._buffers = owner._buffers


def owner_of(function: Any) -> Any:
    while isinstance(function, functools.partial):
        function = function.func
    is_of_module = isinstance(function, MethodType) and isinstance(function.__self__, nn.Module)
    return function.__self__ if is_of_module else function


def eager_input(
    model: Any, args: tuple[Any, ...], kwargs: dict[str, Any], dynamic_shapes: Any
) -> TraceInput:
    function = getattr(model, "_orig_mod", model)  # What torch.compile wraps.
    owner = owner_of(function)
    _require_callable(function)
    forward = function.forward if isinstance(function, nn.Module) else function
    bound = bind(forward, args, kwargs)
    dims = dims_of(forward, bound, args, kwargs, dynamic_shapes)
    parameters = _positional_names(bound)
    holder = owner if isinstance(owner, nn.Module) else function
    return TraceInput(function, holder, parameters, args, kwargs, dims)


def signature_of(forward: Any) -> inspect.Signature:
    if isinstance(forward, torch.ScriptMethod | torch.jit.ScriptFunction):
        schema: Any = forward.schema
        declared = schema.arguments[isinstance(forward, torch.ScriptMethod) :]
        names = Names()
        return inspect.Signature([
            _KIND(
                names.claim(each.name),
                _KIND.POSITIONAL_OR_KEYWORD,
                default=each.default_value if each.has_default_value() else _KIND.empty,
            )
            for each in declared
        ])  # fmt: skip
    try:
        return inspect.signature(forward)
    except ValueError:  # PyTorch's built-in functions do not tell.
        return inspect.signature(lambda *input, **kwargs: None)


def bind(forward: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> inspect.BoundArguments:
    signature = signature_of(forward)
    try:
        bound = signature.bind(*args, **kwargs)
    except TypeError as error:
        if not args and not kwargs:
            raise PippinError(f"The model needs arguments ({error}). {_EXAMPLE}") from None
        raise PippinError(
            f"The example does not fit the model, which takes {list(signature.parameters)}:"
            f" {error}. Pass positional arguments as a tuple, and then keyword ones as a dict."
        ) from None
    for name, argument in bound.arguments.items():
        if isinstance(argument, nn.utils.rnn.PackedSequence):
            raise PippinError(f"The example's {name} is packed. {PACK_INSIDE}")
        for leaf in nesting.leaves(argument):
            _require_argument(name, leaf)
    return bound


def dims_of(
    forward: Any, bound: inspect.BoundArguments, args: Any, kwargs: Any, dynamic_shapes: Any
) -> Dims:
    arguments = dict(bound.arguments)
    if isinstance(dynamic_shapes, ShapesCollection):
        given = dict(dynamic_shapes._shapes)
        if not given.keys() <= set(map(id, nesting.leaves(arguments))):
            raise PippinError("The ShapesCollection has tensors that are not in the example.")
        dynamic_shapes = _mirror(arguments, lambda leaf: given.get(id(leaf)))
    elif isinstance(dynamic_shapes, AdditionalInputs):
        dynamic_shapes = dynamic_shapes.dynamic_shapes(forward, args, kwargs)
    elif isinstance(dynamic_shapes, tuple | list) and _has_one_each(dynamic_shapes, bound):
        dynamic_shapes = bound.signature.bind_partial(*dynamic_shapes).arguments
    dims = read_dims(arguments, dynamic_shapes)
    # Binding puts keyword arguments in the order of the parameters, and the call's own counts.
    numbers = itertools.count()
    numbered_args = [[next(numbers) for _ in nesting.leaves(item)] for item in args]
    numbered_kwargs = {key: [next(numbers) for _ in nesting.leaves(kwargs[key])] for key in kwargs}
    order = nesting.leaves(bound.signature.bind(*numbered_args, **numbered_kwargs).arguments)
    dims.forms = [form for _, form in sorted(zip(order, dims.forms, strict=True))]
    return dims


def require_evaluation_mode(source: TraceInput, found: Mapping[nn.Module, str]) -> None:
    """Refuses training mode. Of a function's modules, only dropout and batch norm count."""
    owner, sensitive = (
        source.owner,
        (nn.modules.dropout._DropoutNd, nn.modules.batchnorm._NormBase),
    )
    if isinstance(owner, fx.GraphModule):
        return  # Its calls have their mode built in, and an exported one refuses `eval()`.
    is_module = isinstance(owner, nn.Module)
    for module in owner.modules() if is_module else found:
        is_training = getattr(module, "training", False)  # Frozen TorchScript has no mode.
        if is_training and (is_module or isinstance(module, sensitive)) and has_modes(module):
            name = "The model" if module is owner else f"The module {found[module]}"
            raise PippinError(
                f"{name} is in training mode, and a package only infers. Pass model.eval()."
            )


def _resized(leaf: Any, form: Form, sizes: Mapping[str, int]) -> Any:
    if isinstance(form, Multiple):
        return form.at(sizes)
    for axis, size in enumerate(form or ()):
        if isinstance(size, Multiple) and size.at(sizes) != leaf.shape[axis]:
            kept = torch.arange(size.at(sizes), device=leaf.device) % leaf.shape[axis]
            leaf = leaf.index_select(axis, kept)
    return leaf


def _has_one_each(specs: Sequence[Any], bound: inspect.BoundArguments) -> bool:
    """Whether the specs for `*args` are flat, where torch.export wants a tuple of their own."""
    if not specs or len(specs) != len(bound.args) or bound.kwargs:
        return False
    last = bound.signature.parameters[next(reversed(bound.arguments))]
    is_flat = len(specs) != len(bound.arguments) or isinstance(specs[-1], dict)
    return last.kind is _KIND.VAR_POSITIONAL and is_flat


def _mirror(item: Any, spec_of: Callable[[Any], Any]) -> Any:
    held = nesting.children(item)
    return spec_of(item) if held is None else {k: _mirror(v, spec_of) for k, v in held.items()}


def _positional_names(bound: inspect.BoundArguments) -> list[str]:
    names = []
    for name, parameter in bound.signature.parameters.items():
        if parameter.kind is _KIND.VAR_POSITIONAL:
            names += [f"{name}_{index}" for index in range(len(bound.arguments.get(name, ())))]
        elif parameter.kind in (_KIND.POSITIONAL_ONLY, _KIND.POSITIONAL_OR_KEYWORD):
            names.append(name)
    return names


def _require_callable(model: Any) -> None:
    if isinstance(model, type) or not callable(model):
        what = f"the class {model.__name__}" if isinstance(model, type) else type(model).__name__
        raise PippinError(
            f"Pippin cannot convert {what}. Pass an nn.Module, one of its methods, a function or"
            " an exported program."
        )


def _require_argument(name: str, leaf: Any) -> None:
    if isinstance(leaf, np.ndarray):
        raise PippinError(f"The example's {name} is a NumPy array. Pass torch.from_numpy(array).")
    if isinstance(leaf, Tensor):
        if leaf.layout is not torch.strided or leaf.is_nested or leaf.is_quantized:
            raise PippinError(f"The example's {name} is not a dense tensor. Pass a dense one.")
    elif not callable(leaf) and any(map(torch.is_tensor, getattr(leaf, "__dict__", {}).values())):
        raise PippinError(
            f"The example's {name} is a {type(leaf).__name__} that holds tensors. Pass them in a"
            " dataclass, dict, list or tuple, so that they become inputs."
        )
