"""The arguments that a model is traced with: tensors without data, and symbols for sizes."""

import itertools
from collections.abc import Mapping
from types import MethodType
from typing import Any

import torch

from pippin.capture import nesting
from pippin.capture.sizes.dims import Flexible, Form, Multiple, between
from pippin.capture.trace.assumptions import Assumptions
from pippin.capture.trace.internals import (
    DimDynamic,
    FakeTensorMode,
    LocalSource,
    ShapeEnv,
    functorch_config,
    shape_config,
)
from pippin.capture.trace_input import TraceInput
from pippin.sources.mapping import HALVES


def new_size(env: ShapeEnv, name: str, lower: int, upper: int, hint: int) -> Any:
    """A flexible size for a graph that is traced already."""
    source = LocalSource(name)
    symbol = env.create_symbol(hint, source, DimDynamic.DYNAMIC, do_not_specialize_zero_one=True)
    env._constrain_range(symbol, lower, upper)
    return env.create_symintnode(symbol, hint=hint, source=source)


def _dispatch(mode: Any, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    # PyTorch finds this shape by a loop over the window, which for `istft` takes many seconds.
    if func is torch.ops.aten.unfold_backward.default and not kwargs:
        func, args = torch.ops.aten.new_empty.default, args[:2]
    return FakeTensorMode.dispatch(mode, func, types, args, kwargs or {})


class Fakes:
    def __init__(
        self, source: TraceInput, sizes: Mapping[str, int], widens: bool, shape_env: Assumptions
    ) -> None:
        """`sizes` are values to trace with, in place of the example's. An axis of 1 is fixed."""
        self._source, self._widens, self.shape_env = source, widens, shape_env
        with functorch_config.patch(fake_tensor_allow_unsafe_data_ptr_access=False):
            self.mode = FakeTensorMode(
                shape_env=self.shape_env, allow_non_fake_inputs=True, export=True
            )
        # Not by a subclass, since `cond` and its kind look up a mode's exact type.
        vars(self.mode)["dispatch"] = MethodType(_dispatch, self.mode)
        self._sizes: dict[str, Any] = {}
        self.symbols = {}
        for name, flexible in source.dims.flexible.items():
            size = sizes.get(name, flexible.traced)
            is_fixed = size < 2 and not flexible.is_number
            symbolic = self._symbolic(name, flexible, flexible.traced if is_fixed else size)
            self._sizes[name], self.symbols[name] = (
                size if is_fixed else symbolic,
                symbolic.node.expr,
            )

    def call(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """New arguments like the example's. Call it with `mode` on."""
        example = self._source.args, self._source.kwargs
        pairs = zip(nesting.leaves(example), self._source.dims.forms, strict=True)
        return nesting.with_leaves(example, itertools.starmap(self._fake, pairs))

    def _symbolic(self, name: str, flexible: Flexible, hint: int) -> Any:
        env, source = self.shape_env, LocalSource(name)
        if flexible.is_number:
            lower = flexible.lower
            symbol = env.create_unspecified_symbol(hint, source, DimDynamic.DYNAMIC)
        else:
            reaches_one = shape_config.backed_size_oblivious
            lower = max(flexible.lower, 1 if reaches_one else 2)
            symbol = env.create_symbol(
                hint,
                source,
                DimDynamic.DYNAMIC,
                positive=flexible.lower > 0 or None,
                do_not_specialize_zero_one=reaches_one,
            )
        # A range that holds only the hint would make the size a constant.
        allowed = between(lower, max(flexible.upper, lower + 1, 3))
        env._constrain_range(symbol, allowed.lower, allowed.upper)
        return env.create_symintnode(symbol, hint=hint, source=source)

    def _fake(self, example: Any, form: Form) -> Any:
        if form is None:
            return example
        if isinstance(form, Multiple):
            return self._size(form)
        dtype = torch.float32 if self._widens and example.dtype in HALVES else example.dtype
        return torch.empty(list(map(self._size, form)), dtype=dtype)

    def _size(self, size: int | Multiple) -> Any:
        return size if isinstance(size, int) else size.at(self._sizes)
