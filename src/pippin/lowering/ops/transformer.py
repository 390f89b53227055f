"""The fast paths of `nn.MultiheadAttention` and its encoder layer, which strict export records."""

from typing import Any

from torch import ops

from pippin.lowering import shapes
from pippin.lowering.builder import Builder
from pippin.lowering.ops import attention
from pippin.lowering.ops.normalization import layer_norm
from pippin.lowering.ops.products import linear
from pippin.lowering.registry import lowers
from pippin.lowering.value import Value

aten = ops.aten

_KEY_PADDING = 1


@lowers(aten._native_multi_head_attention)
def multi_head_attention(
    b: Builder,
    query: Value,
    key: Value,
    value: Value,
    width: int,
    heads: int,
    in_weight: Value,
    in_bias: Value,
    out_weight: Value,
    out_bias: Value,
    mask: Value | None = None,
    need_weights: bool = False,
    average_weights: bool = False,
    mask_type: int | None = None,
) -> list[Value | None]:
    def project(x: Value, index: int) -> Value:
        rows = 0, index * width, (index + 1) * width
        projected = linear(b, x, shapes.narrow(in_weight, *rows), shapes.narrow(in_bias, *rows))
        return shapes.transpose(
            shapes.reshape(projected, (*x.shape[:2], heads, width // heads)), 1, 2
        )

    if mask is not None and mask_type == _KEY_PADDING:
        mask = shapes.reshape(mask, (mask.shape[0], 1, 1, mask.shape[1]))
    # Here even a float mask hides the keys at which it is not zero.
    hiding = attention.Mask() if mask is None else attention.prepare_mask(~mask)
    q, k, v = project(query, 0), project(key, 1), project(value, 2)
    attended = shapes.flatten(shapes.transpose(attention.attend(q, k, v, hiding), 1, 2), 2)
    weights = attention.attention_weights(q, k, hiding.bias) if need_weights else None
    if weights is not None and average_weights:
        weights = b.emit("reduce_mean", x=weights, axes=[1], keep_dims=False)
    return [linear(b, attended, out_weight, out_bias), weights]


@lowers(aten._transformer_encoder_layer_fwd)
def encoder_layer(b: Builder, x: Value, *arguments: Any) -> Value:
    attention_parameters, (use_gelu, norm_first, eps) = arguments[:6], arguments[6:9]
    first_norm, second_norm, up, down = (arguments[i : i + 2] for i in range(9, 17, 2))
    mask, mask_type = arguments[17:]

    def attend(y: Value) -> Any:
        options = {"mask": mask, "mask_type": mask_type}
        return multi_head_attention(b, y, y, y, *attention_parameters, **options)[0]

    def feed_forward(y: Value) -> Value:
        return linear(b, b.emit("gelu" if use_gelu else "relu", x=linear(b, y, *up)), *down)

    for branch, (weight, bias) in ((attend, first_norm), (feed_forward, second_norm)):
        if norm_first:
            x = x + branch(layer_norm(b, x, [x.shape[-1]], weight, bias, eps))
        else:
            x = layer_norm(b, x + branch(x), [x.shape[-1]], weight, bias, eps)
    return x
