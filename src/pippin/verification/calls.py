"""The calls that a module is verified with."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import sympy
import torch
from torch import Tensor, fx, nn

from pippin.capture import nesting
from pippin.capture.nodes import dtype_of, operator_of
from pippin.capture.program import Capture, shape_at, size_at
from pippin.errors import Mismatch, PippinError
from pippin.isolation import patched_in_this_thread
from pippin.package.signature import Leaf, Signature, ends, leaves
from pippin.runtime import LoadedModel, calling
from pippin.runtime.samples import listed, read_call
from pippin.sources.mapping import HALVES, InFloat32
from pippin.verification.agreement import Kind
from pippin.verification.noise import FixedNoise
from pippin.verification.samples import Input, Inputs, Role, is_mask, similar, stressed

aten = torch.ops.aten

Sizes = Mapping[sympy.Symbol, int]
Example = tuple[tuple[Any, ...], dict[str, Any]]
Outputs = dict[str, Tensor]

# Past this many elements in all inputs and results, a call is reported as not tried.
MOST_ELEMENTS = 1 << 27
# A call's cost is the number of values that it computes, and this many for starting each op.
_COST_OF_AN_OP = 2000
_CHEAP = 1 << 24
# With all sizes at their largest, the batch is cut to the first cost, and the rest to the second.
_MOST_FOR_BATCH, _MOST_FOR_CORNER = 1 << 27, 1 << 31
_MOST_CORNERS = 8
_SEARCHES = (aten.searchsorted, aten.bucketize)
_KEEP_IDS = (aten.view, aten.reshape, aten.to, aten._to_copy, aten.unsqueeze, aten.contiguous)


def _without_fast_path() -> AbstractContextManager[None]:
    """Export never takes `nn.TransformerEncoder`'s fast path, which zeroes padded positions."""
    return patched_in_this_thread(torch.backends.mha, "get_fastpath_enabled", lambda: False)


@dataclass(frozen=True)
class Call:
    entry: str
    module: nn.Module
    signature: Signature
    arguments: Example
    title: str
    """What the report calls this sort of call."""
    label: str
    """What an error calls this one."""
    kind: Kind = Kind.GIVEN
    cost: int = 1
    fallback: "Call | None" = None
    """What to try if PyTorch rejects these arguments."""

    def inputs(self) -> dict[str, Any]:
        return calling.flatten(self.signature, *self.arguments)

    def noise(self) -> AbstractContextManager[Any]:
        return FixedNoise() if self.signature.draws_noise else nullcontext()

    def answer(self) -> Outputs:
        """What PyTorch returns, by feature name."""
        # A module may write to its arguments.
        args, kwargs = nesting.cloned(self.arguments)
        is_narrow = any(p.dtype in HALVES for p in self.module.parameters())
        with torch.no_grad(), _without_fast_path(), InFloat32() if is_narrow else nullcontext():
            with self.noise():
                result = self.module(*args, **kwargs)
            result = nesting.without_caches(result, self.arguments)
        as_argument = Signature(
            parameters=["result"],
            arguments={"result": self.signature.result},
            result=self.signature.result,
        )
        try:
            outputs = calling.flatten(as_argument, [result], {})
        except PippinError as error:
            raise Mismatch(f"The model's result changes form from call to call: {error}") from None
        return {name: tensor.cpu().clone() for name, tensor in outputs.items()}

    def with_features(self, values: Mapping[str, Any], **changes: Any) -> "Call":
        """The same call, with these values for the arguments that the features stand for."""
        items = nesting.leaves(self.arguments)
        for at, end in enumerate(ends(*self.signature.arguments.values())):
            if isinstance(end, Leaf) and end.feature in values:
                old, new = items[at], values[end.feature]
                items[at] = new.to(old.device) if isinstance(old, Tensor) else new
        return replace(self, arguments=nesting.with_leaves(self.arguments, items), **changes)


def example_call(entry: str, module: nn.Module, signature: Signature, example: Example) -> Call:
    return Call(entry, module, signature, example, "the example", f"{_prefix(entry)}the example")


def sample_calls(samples: Any, package: LoadedModel, examples: Sequence[Call]) -> list[Call]:
    """The user's samples, each as a call of the entry point that takes it."""
    by_entry = {call.entry: call for call in examples}
    calls = []
    for number, item in enumerate(() if samples is None else listed(samples), 1):
        try:
            entry, inputs = read_call(package, item, by_entry)
        except PippinError as error:
            raise PippinError(f"Sample {number} does not fit the model. {error}") from None
        example = by_entry[entry]
        found = (leaf for tree in example.signature.arguments.values() for leaf in leaves(tree))
        values = {leaf.feature: calling.unflatten(leaf, inputs) for leaf in found}
        label = f"{_prefix(entry)}sample {number}"
        calls.append(example.with_features(values, title="the samples", label=label))
    return calls


def _prefix(entry: str) -> str:
    return "" if entry == "main" else f"{entry}: "


class CallMaker:
    """Makes calls from the example, at any sizes that its capture allows."""

    def __init__(self, example: Call, capture: Capture) -> None:
        self._capture = capture
        values = (node.meta.get("val") for node in capture.graph.nodes)
        self._shapes = Counter(
            tuple(n if isinstance(n, int) else n.node.expr for n in value.shape)
            for value in values
            if isinstance(value, Tensor)
        )
        self.usual_sizes: Sizes = capture.example_sizes()
        self.example = replace(example, cost=self.cost(self.usual_sizes))
        pairs = zip(
            ends(*example.signature.arguments.values()),
            nesting.leaves(example.arguments),
            strict=False,
        )
        given = {end.feature: (end, value) for end, value in pairs if isinstance(end, Leaf)}
        tensors = {
            name: Input(value.detach().cpu(), Role.SIGNAL, pixels=leaf.pixels)
            for name, (leaf, value) in given.items()
            if isinstance(value, Tensor)
        }
        has_data = not all(is_mask(each.value) for each in tensors.values())
        self.inputs = {
            name: _with_role(each, capture.inputs[name], has_data) for name, each in tensors.items()
        }
        self._numbers = given.keys() - tensors.keys()
        self._searches = [node for node in capture.graph.nodes if operator_of(node) in _SEARCHES]
        self._made = 0
        self.skipped: list[str] = []

    def cost(self, sizes: Sizes) -> int:
        def elements(shape: tuple[Any, ...]) -> int:
            if isinstance(size := math.prod(shape), int):
                return size
            known = {symbol: sympy.Integer(sizes.get(symbol, 1)) for symbol in size.free_symbols}
            return max(0, int(size.xreplace(known)))

        return sum(n * (elements(shape) + _COST_OF_AN_OP) for shape, n in self._shapes.items())

    def shapes(self, sizes: Sizes) -> dict[str, tuple[int, ...]]:
        return {name: shape_at(node, sizes) for name, node in self._capture.inputs.items()}

    def sizes_of(self, shapes: Mapping[str, Sequence[int]]) -> Sizes:
        """Those that give the inputs these shapes, as far as an axis is one size alone."""
        sizes = dict(self.usual_sizes)
        for name, node in self._capture.inputs.items():
            own = getattr(node.meta["val"], "shape", ())
            # An image has leading axes that its tensor may lack.
            given_shape = (
                shapes[name][-len(own) :]
                if name in self.inputs and self.inputs[name].pixels
                else shapes[name]
            )
            for size, given in zip(own, given_shape, strict=False):
                if not isinstance(size, int) and size.node.expr in sizes:
                    sizes[size.node.expr] = given
        return sizes

    def similar_at(self, all_sizes: Sequence[Sizes]) -> Iterator[Call]:
        for sizes in all_sizes:
            if self._is_too_large(sizes):
                self.skipped.append(f"{self._described(sizes)}, which is too large")
                continue
            is_usual = sizes == self.usual_sizes
            title = "inputs like it" if is_usual else "other sizes"
            inputs = self._similar(sizes)
            call = self._call(inputs, {}, sizes, title, Kind.SIMILAR)
            # At a small size, the example's indices may be out of range.
            indices = (name for name, x in inputs.items() if x.role in (Role.INDICES, Role.TOKENS))
            zeros = {name: torch.zeros_like(inputs[name].value) for name in indices}
            yield replace(call, fallback=self._call(inputs, zeros, sizes, title, Kind.SIMILAR))

    def stressed_at(self, sizes: Sizes) -> Iterator[Call]:
        if any(node.target is torch.ops.higher_order.while_loop for node in self._all_nodes()):
            self.skipped.append("extreme inputs, on which its loop might never end")
        elif not self._is_too_large(sizes):
            inputs = self._similar(sizes)
            for stress, values in stressed(inputs, self.cost(sizes) <= _CHEAP):
                yield self._call(inputs, values, sizes, stress.title, stress.kind)

    def corners(self) -> list[Sizes]:
        """The example's sizes, and each size at either end of its range, alone and together."""
        example, ranges = self.usual_sizes, self._capture.ranges
        least = {s: int(max(1, ranges[s].lower)) for s in example}
        # An integer argument need have no upper bound.
        most = {
            s: int(ranges[s].upper) if ranges[s].upper.is_Integer else abs(example[s]) + 1
            for s in example
        }
        alone = [least | {symbol: most[symbol]} for symbol in example]
        but_one = [most | {symbol: least[symbol]} for symbol in example][:_MOST_CORNERS]
        together = [self._affordable(corner, least) for corner in (most, *but_one)]
        if together[0] != most:
            self.skipped.append(f"{self._described(most)}, but {self._described(together[0])}")
        tried = [example, least, *alone, *together]
        return [sizes for index, sizes in enumerate(tried) if sizes not in tried[:index]]

    def _affordable(self, corner: Sizes, least: Sizes) -> Sizes:
        sizes = dict(corner)
        if sum(sizes[symbol] > least[symbol] for symbol in sizes) <= 1:
            return sizes
        shapes: list[Any] = [
            getattr(x.meta["val"], "shape", ()) for x in self._capture.inputs.values()
        ]
        leading = (shape[0] for shape in shapes if len(shape) > 1)
        batches = {s for n in leading if not isinstance(n, int) for s in n.node.expr.free_symbols}
        for symbols, most in ((batches & sizes.keys(), _MOST_FOR_BATCH), (sizes, _MOST_FOR_CORNER)):
            while self.cost(sizes) > most or self._is_too_large(sizes):
                if not (large := [symbol for symbol in symbols if sizes[symbol] > least[symbol]]):
                    break
                largest = max(large, key=lambda symbol: (sizes[symbol], str(symbol)))
                sizes[largest] = max(least[largest], sizes[largest] // 2)
        return sizes

    def _all_nodes(self) -> Iterator[fx.Node]:
        graphs = (
            each for each in self._capture.module.modules() if isinstance(each, fx.GraphModule)
        )
        return (node for each in graphs for node in each.graph.nodes)

    def _is_too_large(self, sizes: Sizes) -> bool:
        nodes = (*self._capture.inputs.values(), *self._capture.outputs.values())
        return sum(math.prod(shape_at(node, sizes)) for node in nodes) > MOST_ELEMENTS

    def _described(self, sizes: Sizes) -> str:
        return ", ".join(f"{name} {list(shape)}" for name, shape in self.shapes(sizes).items())

    def _similar(self, sizes: Sizes) -> Inputs:
        self._made += 1
        return similar(self.inputs, self.shapes(sizes), self._made)

    def _call(
        self, inputs: Inputs, changed: Mapping[str, Tensor], sizes: Sizes, title: str, kind: Kind
    ) -> Call:
        values = {name: changed.get(name, each.value) for name, each in inputs.items()}
        nodes = self._capture.inputs
        numbers = {name: size_at(nodes[name].meta["val"], sizes) for name in self._numbers}
        what = "a sample" if kind is Kind.SIMILAR else f"a sample of {', '.join(changed)}: {title}"
        label = f"{_prefix(self.example.entry)}{what} ({self._described(sizes)})"
        values = self._searchable(values) if self._searches else values
        return self.example.with_features(
            values | numbers, title=title, label=label, kind=kind, cost=self.cost(sizes)
        )

    def _searchable(self, values: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The result of searching a sequence that is out of order is undefined."""
        ordered = {
            name: value.sort().values if _is_sorted(self.inputs[name].value) else value
            for name, value in values.items()
        }
        names: dict[Any, str] = {node: name for name, node in self._capture.inputs.items()}
        for search in self._searches:
            sequence, sorter = names.get(search.args[0]), names.get(search.kwargs.get("sorter"))
            if sequence and sorter:
                ordered[sorter] = ordered[sequence].argsort()
        return ordered


def _is_sorted(tensor: Tensor) -> bool:
    return not tensor.is_complex() and torch.equal(tensor, tensor.sort().values)


def _with_role(x: Input, node: fx.Node, has_data: bool) -> Input:
    """`has_data` says whether any input is more than zeros and ones."""
    if x.pixels:
        return replace(x, role=Role.IMAGE)
    is_real = x.value.is_floating_point() or x.value.is_complex()
    rows = [] if is_real else list(_embedding_rows(node))
    # Segment ids are rows too, and tokens of an example may be all zeros.
    if rows and (min(rows) > 2 or not is_mask(x.value)):
        return replace(x, role=Role.TOKENS, vocabulary=min(rows))
    is_binary = is_mask(x.value) and (x.value.numel() > 1 or x.value.dtype is torch.bool)
    if is_binary and not rows and (has_data or not is_real):
        is_placeholder = is_real and not x.value.any() and "mask" not in node.name
        return replace(x, role=Role.SIGNAL if is_placeholder else Role.MASK)
    return x if is_real or _is_only_cast(node) else replace(x, role=Role.INDICES)


def _embedding_rows(node: fx.Node) -> Iterator[int]:
    for user in node.users:
        if operator_of(user) is aten.embedding:
            if isinstance(rows := user.all_input_nodes[0].meta["val"].shape[0], int):
                yield rows
        elif operator_of(user) in _KEEP_IDS:
            yield from _embedding_rows(user)


def _is_only_cast(node: fx.Node) -> bool:
    """Whether these integers all become floats, by a cast or by arithmetic."""

    def casts(user: fx.Node) -> bool:
        is_float = getattr(dtype_of(user), "is_floating_point", False)
        if operator_of(user) in _KEEP_IDS or getattr(user.target, "is_view", False):
            return is_float or _is_only_cast(user)
        return is_float and torch.Tag.pointwise in getattr(user.target, "tags", ())

    return bool(node.users) and all(map(casts, node.users))
