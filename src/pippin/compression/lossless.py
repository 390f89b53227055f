"""Which weights need no search and no calibration, as a format holds the values that they have."""

from collections.abc import Sequence

from pippin.capture.quantized import Quantization
from pippin.compression.decoding import Decoded
from pippin.compression.encoded import Encoded
from pippin.compression.exact import Exact, exact_encodings, exactly_as
from pippin.compression.floats import Floats, Sparse
from pippin.compression.formats import Format
from pippin.compression.options import Compression
from pippin.compression.plan import Plan, make_plan, suited
from pippin.compression.storage import Scratch
from pippin.compression.tables import table_kind
from pippin.compression.uniform import W8A8, Uniform
from pippin.compression.weights import Weight

# With fewer zeros than this in its first rows, a weight is not read further to count them.
_PRUNED_SHARE = 0.25
_PROBED_ELEMENTS = 1 << 14
_WORTHWHILE_SHARE = 0.85


def plan_lossless_first(
    weights: Sequence[Weight],
    options: Compression,
    quantization: Quantization | None,
    neural_engine: bool,
) -> tuple[Plan, dict[Weight, Encoded]]:
    """The plan for the weights that are still to be fitted, and the encodings of the others."""
    scratch = Scratch()
    kept = _as_in_source(weights, quantization, neural_engine, scratch) if quantization else {}
    plan = make_plan(weights, options, kept)
    found = {weight: encoded for weight, encoded in kept.items() if encoded}
    for weight, format in list(plan.formats.items()):
        if _is_small_already(weight, format):
            plan.dense[weight] = "compressed already"
        elif isinstance(format, Floats):
            found[weight] = (Exact if isinstance(format, Sparse) else Encoded)(
                weight, format, scratch
            )
        elif exact := exactly_as(weight, format, scratch):
            found[weight] = exact
        elif not isinstance(format, W8A8) and (
            sparse := _if_pruned(weight, format.nbytes(weight), scratch)
        ):
            found[weight] = sparse
        else:
            continue
        del plan.formats[weight]
    plan.dense |= {x: "compressed already" for x in plan.dense if isinstance(x.constant, Decoded)}
    if quantization and options.named == ["none"]:
        reason = "float in the source, or on no grid that Core ML has"
        plan.dense |= {weight: reason for weight, why in plan.dense.items() if why == "as asked"}
    return plan, found


def _is_small_already(weight: Weight, format: Format) -> bool:
    """Rounding a second time must save enough to be worth its loss, or give 8-bit activations."""
    if not isinstance(weight.constant, Decoded):
        return False
    share = format.nbytes(weight) / weight.constant.stored_bytes
    return share > (1 / _WORTHWHILE_SHARE if isinstance(format, W8A8) else _WORTHWHILE_SHARE)


def _as_in_source(
    weights: Sequence[Weight], quantization: Quantization, neural_engine: bool, scratch: Scratch
) -> dict[Weight, Encoded | None]:
    """For each weight that was quantized or pruned: its encoding, or None if it must stay dense."""
    kept: dict[Weight, Encoded | None] = {}
    for weight in weights:
        if table_kind(weight) == "mask" or not suited(Uniform(8), weight):
            continue
        if quantization.has_weight(weight.name):
            kept[weight] = None
        for exact in exact_encodings(weight, scratch):
            runs = exact.format.suits_neural_engine or not neural_engine
            kept[weight] = exact if runs and exact.format.first_target <= weight.target else None
            if kept[weight]:
                break
        chosen = kept.get(weight)
        if sparse := _if_pruned(weight, (chosen or weight.constant).nbytes, scratch):
            kept[weight] = sparse
    return kept


def _if_pruned(weight: Weight, most_bytes: int, scratch: Scratch) -> Encoded | None:
    first = next(weight.matrices(elements=_PROBED_ELEMENTS))
    if (first == 0).float().mean() < _PRUNED_SHARE:
        return None
    format = Sparse().sized_for(weight)
    return Exact(weight, format, scratch) if format.nbytes(weight) < most_bytes else None
