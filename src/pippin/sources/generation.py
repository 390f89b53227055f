"""Reads the generation settings of a transformers model."""

from typing import Any

import pydantic

from pippin.errors import PippinError, explain_invalid
from pippin.package.generation import GenerationSettings
from pippin.sources.notices import notify

# What changes transformers' text and not a package's, with the value at which it does nothing.
_NOT_APPLIED = {
    "num_beams": 1,
    "guidance_scale": 1,
    "penalty_alpha": 0,
    "token_healing": False,
    **dict.fromkeys(["watermarking_config", "dola_layers", "constraints", "force_words_ids"]),
    "max_time": None,
}
_SAMPLING = (
    *("do_sample", "temperature", "top_k", "top_p"),
    *("min_p", "top_h", "typical_p", "epsilon_cutoff", "eta_cutoff"),
)


def generation_settings(model: Any) -> GenerationSettings:
    """Those that a package applies. The rest are named in a warning."""
    config = getattr(model, "generation_config", None)
    chosen = {name: v for name, v in (vars(config) if config else {}).items() if v is not None}
    if isinstance(biases := chosen.get("sequence_bias"), dict):
        chosen["sequence_bias"] = list(biases.items())
    left_out = [name for name, idle in _NOT_APPLIED.items() if chosen.get(name, idle) != idle]
    left_out += [name for name in _SAMPLING if chosen.get("do_sample") and name in chosen]
    if left_out:
        notify(
            "The package takes the likeliest token unless it is given a temperature. It does not"
            f" apply this model's {', '.join(f'{name}={chosen[name]}' for name in left_out)}."
        )
    try:
        return GenerationSettings.model_validate(chosen)
    except pydantic.ValidationError as error:
        raise PippinError(f"In the generation config, {explain_invalid(error)}") from None
