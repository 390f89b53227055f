"""Finds attention that a model computes by code of its own, and not through transformers.

That is a product of queries and keys, steps that depend on positions alone, a softmax, and a
product with values. The steps are run on trial scores, to learn their scale and their mask.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from pippin.capture.nodes import arguments_of, operator_of
from pippin.graph.decoder import Decoder, flexible_axes, shape_of
from pippin.graph.masks import checked_rows, from_bias
from pippin.graph.ops.attention import attend, cached_attention
from pippin.graph.passes.tables import Evaluator

aten = torch.ops.aten

_PRODUCTS = (aten.matmul, aten.bmm, aten.baddbmm)
_REGROUP_HEADS = (aten.view, aten.reshape, aten._unsafe_view)
_MASKINGS = (aten.where, aten.masked_fill, aten.max)
_TRIAL_SCORES = (-64.0, 8.0, 256.0)


def replace_manual_attention(decoder: Decoder) -> None:
    """Leaves alone what it cannot follow, which is then refused for mixing tokens."""
    finder = _Finder(decoder)
    for node in list(finder.from_tokens):
        if operator_of(node) is aten.softmax and _is_square(node):
            finder.replace_softmax(node)
        elif operator_of(node) is aten.scaled_dot_product_attention:
            finder.replace_fused(node)
        elif node.target is attend:
            finder.replace_masked(node)
    decoder.prune()


class _Finder:
    def __init__(self, decoder: Decoder) -> None:
        self.from_tokens = decoder.from_tokens()
        self._decoder = decoder
        self._whole = Evaluator(decoder, decoder.context)
        self._rows = checked_rows(decoder.context)

    def replace_softmax(self, softmax: fx.Node) -> None:
        steps, mixing = self._steps_before(softmax), _product_after(softmax)
        if not steps or not mixing or arguments_of(softmax)["dim"] not in _last_axis(softmax):
            return

        def scores(trial: float) -> Tensor:
            return self._run(steps, trial)

        query, keys = steps[0].all_input_nodes[-2:]
        if operator_of(steps[0]) is aten.baddbmm:
            query, keys = (arguments_of(steps[0])[name] for name in ("batch1", "batch2"))
        key = self._call(mixing, aten.transpose.int, keys, -2, -1)
        self._replace(mixing, (query, key, mixing.args[1]), scores)

    def replace_fused(self, call: fx.Node) -> None:
        given = arguments_of(call)
        mask, scale = given["attn_mask"], given["scale"] or shape_of(given["query"])[-1] ** -0.5
        if mask in self.from_tokens or given["dropout_p"] or len(flexible_axes(given["key"])) != 1:
            return
        seen = torch.arange(self._decoder.context) <= self._rows[:, None]
        bias = seen | (not given["is_causal"]) if mask is None else self._at_rows(mask)
        if bias.dtype is torch.bool:
            bias = torch.where(bias, 0.0, -torch.inf)
        shape = *shape_of(call)[:-2], *seen.shape
        operands = given["query"], given["key"], given["value"]
        self._replace(call, operands, lambda trial: bias.expand(shape) + trial * scale)

    def replace_masked(self, call: fx.Node) -> None:
        """A call of `attend` among the tokens, under a bias that the model wrote out."""
        arguments: Any = call.args
        query, key, value, bias, *options = arguments
        joined = [x.args[0] for x in (key, value, bias) if _joins_a_source(x)]
        memory = None
        if len(joined) == 3:
            (key, value, bias), memory = zip(*joined, strict=True)
        if bias is None or bias in self.from_tokens or not _is_square(bias):
            return
        rows = self._at_rows(bias).reshape(-1, len(self._rows), self._decoder.context)
        if mask := from_bias(rows, self._rows):
            arguments = query, key, value, self._decoder.intern(mask), *options[:3], None, memory
            call.target, call.args = cached_attention, arguments

    def _replace(
        self, result: fx.Node, operands: tuple[Any, ...], scores: Callable[[float], Tensor]
    ) -> None:
        """`scores(n)` is what the softmax sees at the checked rows, if every product is n."""
        is_by_token = all(flexible_axes(x) == [len(shape_of(x)) - 2] for x in operands)
        if not is_by_token or any(shape_of(x)[:-3] not in ((), (1,)) for x in operands):
            return
        bias = scores(0).reshape(-1, len(self._rows), self._decoder.context)
        if (mask := from_bias(bias, self._rows)) is None:
            return
        # The first token's score for itself has the least bias to lose digits to.
        first = [scores(trial).flatten()[0] - bias.flatten()[0] for trial in _TRIAL_SCORES]
        scale = float(first[-1]) / _TRIAL_SCORES[-1]
        seen = mask.sees(self._rows)
        for trial in _TRIAL_SCORES:
            gain = (scores(trial).view_as(bias) - bias)[:, seen]
            if not torch.allclose(gain, torch.tensor(trial * scale), rtol=1e-4, atol=2e-3):
                return
        query, key, value = (self._with_heads(x, result) for x in operands)
        example = query.meta["val"].new_empty(*query.meta["val"].shape[:3], shape_of(value)[3])
        operands = query, key, value, self._decoder.intern(mask), scale, None, None, None
        attended = self._call(result, cached_attention, *operands, example=example)
        for _ in range(4 - len(shape_of(result))):
            attended = self._call(result, aten.squeeze.dim, attended, 0)
        result.replace_all_uses_with(attended)

    def _steps_before(self, softmax: fx.Node) -> list[fx.Node]:
        """From the product of queries and keys on. Empty if tokens come in any other way."""
        steps = [softmax.all_input_nodes[0]]
        while operator_of(steps[0]) not in _PRODUCTS:
            sources = [x for x in steps[0].all_input_nodes if x in self.from_tokens]
            if len(sources) != 1 or not _is_square(sources[0]) or not _is_by_score(steps[0]):
                return []
            steps.insert(0, sources[0])
        is_biased = operator_of(steps[0]) is aten.baddbmm
        return [] if is_biased and steps[0].args[0] in self.from_tokens else steps

    def _run(self, steps: list[fx.Node], trial: float) -> Tensor:
        product, tail = steps[0], (len(self._rows), self._decoder.context)
        scores = torch.tensor(float(trial)).expand(*shape_of(product)[:-2], *tail)
        if operator_of(product) is aten.baddbmm:
            given = arguments_of(product)
            scores = given["beta"] * self._at_rows(given["self"]) + given["alpha"] * scores
        for step in steps[1:]:
            if operator_of(step) in _REGROUP_HEADS:
                scores = scores.reshape(*shape_of(step)[:-2], *tail)
                continue
            values = {
                source: scores if source in self.from_tokens else self._at_rows(source)
                for source in step.all_input_nodes
            }
            args, kwargs = fx.map_arg((step.args, step.kwargs), values.__getitem__)
            scores = step.target(*args, **kwargs)  # type: ignore[operator]
        return scores

    def _at_rows(self, node: fx.Node) -> Any:
        value = self._whole.value(node)
        is_by_query = value.ndim > 1 and value.shape[-2] > 1
        return value[..., self._rows, :] if is_by_query else value

    def _with_heads(self, x: fx.Node, before: fx.Node) -> fx.Node:
        while len(shape_of(x)) < 4:
            x = self._call(before, aten.unsqueeze.default, x, 0)
        return x

    def _call(self, before: fx.Node, op: Any, *args: Any, example: Any = None) -> fx.Node:
        if example is None:
            example = op(*fx.map_arg(args, lambda source: source.meta["val"]))
        call = self._decoder.call(before, op, *args, example=example)
        self.from_tokens[call] = None
        return call


def _joins_a_source(node: Any) -> bool:
    """Whether it puts a fixed number of keys, values or scores after those of the tokens."""
    if operator_of(node) is not aten.cat or len(node.args[0]) != 2:
        return False
    own, other = (shape_of(x)[arguments_of(node)["dim"]] for x in node.args[0])
    return not isinstance(own, int) and isinstance(other, int)


def _is_square(node: fx.Node) -> bool:
    rank = len(shape_of(node))
    return flexible_axes(node) == [rank - 2, rank - 1] and len(set(shape_of(node)[-2:])) == 1


def _last_axis(node: fx.Node) -> tuple[int, int]:
    return -1, len(shape_of(node)) - 1


def _is_by_score(step: fx.Node) -> bool:
    """Whether it treats each score alone, and the same at every length of the text."""
    if operator_of(step) in _REGROUP_HEADS:
        return True
    is_pointwise = torch.Tag.pointwise in getattr(step.target, "tags", ())
    has_size = any(not isinstance(x.meta.get("val"), Tensor) for x in step.all_input_nodes)
    return (is_pointwise or operator_of(step) in _MASKINGS) and not has_size


def _product_after(softmax: fx.Node) -> fx.Node | None:
    weights = softmax
    while len(weights.users) == 1 and _is_square(weights):
        (user,) = weights.users
        if operator_of(user) in (aten.matmul, aten.bmm) and user.args[0] is weights:
            return user
        is_idle = operator_of(user) is aten.dropout and not arguments_of(user)["train"]
        if not is_idle and operator_of(user) not in _REGROUP_HEADS:
            return None
        weights = user
    return None
