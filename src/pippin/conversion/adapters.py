"""Opens the adapters that a package keeps apart from its base weights."""

from collections.abc import Mapping
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from pippin.conversion.options import Options
from pippin.errors import PippinError
from pippin.layouts.adapters import function_prefixes
from pippin.recipes.bundle import Bundle
from pippin.recipes.source import Source
from pippin.sources.adapters import CONFIG_FILE, Adapter, base_name, with_adapters_merged
from pippin.sources.checkpoint import Checkpoint
from pippin.sources.notices import notify
from pippin.sources.tokenizer import own_tokenizer

# An adapter with more than this share of the base's weights saves little by sharing them.
_LARGE = 0.5


def adapted_sources(base: Source, options: Options) -> dict[str, Source]:
    """The source with each adapter, which is not merged, so that all share the base's weights."""
    if options.adapters is None:
        return {}
    if not isinstance(options.adapters, Mapping):
        raise PippinError('adapters must be a dict of folders or Hub ids, as in {"legal": folder}.')
    function_prefixes(options.adapters)
    return {name: _adapted(base, name, given, options) for name, given in options.adapters.items()}


def name_as_in_base(bundle: Bundle) -> Bundle:
    """peft moves each weight that it wraps, and constants are shared by name."""
    for weights in (each.capture.weights for each in bundle.components):
        for node, weight in weights.items():
            weights[node] = weight._replace(name=base_name(weight.name))
    return bundle


def _adapted(base: Source, name: str, given: Any, options: Options) -> Source:
    tokenizer = base.tokenizer
    if isinstance(given, str | PathLike):
        files = Checkpoint(
            given,
            holding=[CONFIG_FILE],
            trust_remote_code=options.trust_remote_code,
            allow_pickle=options.allow_pickle,
        )
        adapter = files.read_adapter()
        if base.has_own_tokenizer and (found := own_tokenizer(files)) is not None:
            # A vision-language model's template may be its processor's, which the adapter lacks.
            found.chat_template = found.chat_template or getattr(tokenizer, "chat_template", None)
            tokenizer = found
    else:
        adapter = Adapter.of(given, f"The adapter {name!r}")
    meant, used = adapter.config.base_model_name_or_path, base.model.name_or_path
    if meant and used and Path(meant).name.lower() != Path(used).name.lower():
        notify(f"The adapter {name!r} was trained on {meant}, and is applied to {used}.")
    model = adapter.applied_to(base.model)
    # peft adapts bare parameters, such as a stack of experts, by making the whole sum at each call.
    if any(type(layer).__name__ == "ParamWrapper" for layer in model.modules()):
        model = with_adapters_merged(model)
    shared = {weight.data_ptr(): weight.numel() for weight in base.model.parameters()}
    own = sum(each.numel() for each in model.parameters() if each.data_ptr() not in shared)
    if own > _LARGE * sum(shared.values()):
        notify(f"The adapter {name!r} has {own:,} weights of its own, so it shares little.")
    return replace(base, model=model, tokenizer=tokenizer)
