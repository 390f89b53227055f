"""Reads the generation settings of a transformers model."""

from collections.abc import Collection
from typing import Any

import pydantic

from pippin.errors import Mismatch, PippinError, explain_invalid
from pippin.package.generation import GenerationSettings
from pippin.package.language_model import LanguageModel
from pippin.package.metadata import stored_sections
from pippin.package.program import Model
from pippin.sources.notices import notify

# What changes transformers' text and not a package's, with the value at which it does nothing.
_NOT_APPLIED = {
    "num_beam_groups": 1,
    "num_return_sequences": 1,
    "guidance_scale": 1,
    "penalty_alpha": 0,
    "token_healing": False,
    **dict.fromkeys(["watermarking_config", "dola_layers", "constraints", "force_words_ids"]),
    "max_time": None,
}
_SAMPLING = (
    *("temperature", "top_k", "top_p", "top_h"),
    *("min_p", "typical_p", "epsilon_cutoff", "eta_cutoff"),
)
_FIRST_FORMAT_WITH_ALL = 3


def generation_settings(model: Any) -> GenerationSettings:
    """Those that a package applies. The rest are named in a warning."""
    config = getattr(model, "generation_config", None)
    chosen = {name: v for name, v in (vars(config) if config else {}).items() if v is not None}
    if isinstance(biases := chosen.get("sequence_bias"), dict):
        chosen["sequence_bias"] = list(biases.items())
    if chosen.get("top_k") == -1:  # Checkpoints made for vLLM say so for all tokens.
        chosen["top_k"] = 0
    if chosen.get("top_p") == 0:  # transformers keeps one token.
        chosen |= {"top_p": 1, "top_k": 1}
    if not chosen.get("do_sample"):  # transformers then never looks at these.
        chosen = {name: v for name, v in chosen.items() if name not in _SAMPLING or _fits(name, v)}
    if left_out := [name for name, idle in _NOT_APPLIED.items() if chosen.get(name, idle) != idle]:
        listed = ", ".join(f"{name}={chosen[name]}" for name in left_out)
        notify(f"The package does not apply this model's {listed}.")
    try:
        return GenerationSettings.model_validate(chosen)
    except pydantic.ValidationError as error:
        raise PippinError(f"In the generation config, {explain_invalid(error)}") from None


def _fits(name: str, value: Any) -> bool:
    try:
        GenerationSettings.model_validate({name: value})
    except pydantic.ValidationError:
        return False
    return True


def require_same_generation(
    package: Model, wanted: GenerationSettings, stop_tokens: Collection[int]
) -> None:
    """Raises `Mismatch` if a package would choose tokens, or stop, otherwise than its source."""
    carried = GenerationSettings.read(package) or GenerationSettings()
    has_all = stored_sections(package)["format"] >= _FIRST_FORMAT_WITH_ALL
    differences = [
        f"{name} is {value} in the package, and {getattr(wanted, name)} in the source"
        for name, value in carried
        if value != getattr(wanted, name) and (has_all or name in carried.model_fields_set)
    ]
    about = LanguageModel.read(package)
    if about and (missing := sorted(set(stop_tokens) - set(about.stop_tokens))):
        differences.append(f"the source stops at the tokens {missing}, and the package does not")
    if differences:
        raise Mismatch(
            f"The package's generation settings are not the source's: {'; '.join(differences)}."
            " Convert again."
        )
