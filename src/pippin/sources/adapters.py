"""Merges peft's adapters, such as LoRA, into the weights that they adapt."""

import copy
from typing import Any

from torch import nn

from pippin.errors import PippinError
from pippin.sources.mapping import copies_on_disk, release


def with_adapters_merged(model: Any) -> Any:
    """A plain model that computes what this one does with its active adapters.

    The model is left as it was, and shares the weights that no adapter changes.
    """
    if not getattr(model, "peft_config", None):
        return model
    from peft import PeftModel
    from peft.tuners.tuners_utils import BaseTunerLayer

    try:
        if isinstance(model, PeftModel):
            if model.active_peft_config.is_prompt_learning:
                raise ValueError(f"{model.active_peft_config.peft_type.value} changes no weights")
            model = model.get_base_model()
        shared = {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())}
        merged = copy.deepcopy(model, shared)
        layers = [layer for layer in merged.modules() if isinstance(layer, BaseTunerLayer)]
        if not layers:
            raise ValueError("it has no layer that peft can merge")
        _unshare({part for layer in layers for part in layer.get_base_layer().modules()})
        _merge_children(merged)
    except (ValueError, TypeError, NotImplementedError) as error:
        raise PippinError(
            f"This model's adapter cannot be merged into its weights: {error}. Give an example"
            " call, to convert it as an ordinary module."
        ) from error
    vars(merged).pop("peft_config", None)
    merged._hf_peft_config_loaded = False
    return merged


def _unshare(layers: set[nn.Module]) -> None:
    """Gives layers float32 weights of their own, as merging writes in place."""
    places = [
        (layer, *named) for layer in layers for named in layer.named_parameters(recurse=False)
    ]
    if any(type(weight) is not nn.Parameter for *_, weight in places):
        raise ValueError("they are quantized")
    copies = copies_on_disk([weight for *_, weight in places])
    for (layer, name, weight), values in zip(places, copies, strict=True):
        own = nn.Parameter(values, requires_grad=False)
        vars(own).update(vars(weight))
        setattr(layer, name, own)


def _merge_children(parent: nn.Module) -> None:
    for name, child in parent.named_children():
        while isinstance(getattr(child, "disable_adapters", None), bool):
            child = _merged_layer(child)
            setattr(parent, name, child)
            for weight in child.parameters():
                release(weight)
        _merge_children(child)


def _merged_layer(layer: Any) -> nn.Module:
    is_on = not layer.disable_adapters
    if not is_on and hasattr(layer, "original_module"):
        return layer.original_module
    if not is_on and layer.merged:
        layer.unmerge()
    if hasattr(layer, "unload_and_optionally_merge_module"):
        return layer.unload_and_optionally_merge_module(is_on, safe_merge=False, adapter_names=None)
    if is_on and not layer.merged:
        layer.merge()
    return layer.get_base_layer()
