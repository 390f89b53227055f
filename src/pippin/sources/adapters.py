"""Applies peft's adapters, such as LoRA, to a model, and merges them into its weights."""

import copy
import re
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from transformers.models.auto import modeling_auto

from pippin.errors import PippinError
from pippin.sources.mapping import copies_on_disk, release

CONFIG_FILE = "adapter_config.json"
_PREFIX = "base_model.model."
_HEADS = {
    "SEQ_CLS": "SEQUENCE_CLASSIFICATION",
    "TOKEN_CLS": "TOKEN_CLASSIFICATION",
    "QUESTION_ANS": "QUESTION_ANSWERING",
}
_CLASSIFIER = re.compile(r"(classifier|classification_head|score)(\.out_proj)?\.weight")
_WRAPPER = re.compile(r"\.(base_layer|original_module|token_adapter)(?=\.)")
# peft may save these beside the copy of a module that it loads.
_SPARE = re.compile(r"\.(modules_to_save|original_module)\.")
# They act through peft's own `forward`, on more than one token's values.
_NOT_IN_LAYERS = {"ADAPTION_PROMPT", "POLY", "XLORA"}


@dataclass
class Adapter:
    title: str
    """How a message begins that speaks of it."""
    config: Any
    weights: dict[str, Tensor]
    """As peft saves them."""

    @classmethod
    def of(cls, model: Any, title: str) -> "Adapter":
        """The active adapter of a `PeftModel`."""
        if not getattr(model, "peft_config", None):
            raise PippinError(
                f"{title} must be a folder, a Hub id or a PeftModel, not {type(model).__name__}."
            )
        from peft import get_peft_model_state_dict

        active = model.active_adapters
        name, *others = active() if callable(active) else active
        if others:
            raise PippinError(f"{title} has several active adapters. Choose one with set_adapter.")
        weights = get_peft_model_state_dict(model, adapter_name=name, save_embedding_layers=True)
        weights = {_PREFIX + key.removeprefix(_PREFIX): each for key, each in weights.items()}
        return cls(title, model.peft_config[name], weights)

    @property
    def replaced(self) -> dict[str, Tensor]:
        """Its weights by the names that they would have in the base model. Some do."""
        return {
            base_name(key.removeprefix(_PREFIX)): weight
            for key, weight in self.weights.items()
            if not _SPARE.search(key)
        }

    def give_head(self, config: Any, own_settings: dict[str, Any]) -> None:
        """Makes a base's config that of the adapter's task, whose head the adapter holds."""
        task = getattr(self.config.task_type, "value", self.config.task_type)
        names = getattr(modeling_auto, f"MODEL_FOR_{_HEADS.get(task)}_MAPPING_NAMES", {})
        if config.model_type not in names:
            return
        config.architectures = [names[config.model_type]]
        for key, weight in self.replaced.items():
            if _CLASSIFIER.fullmatch(key):
                config.num_labels = len(weight)
        if len(labels := own_settings.get("id2label") or {}) == config.num_labels:
            config.id2label = {int(number): label for number, label in labels.items()}

    def applied_to(self, base: Any) -> Any:
        """A copy of the model with peft's layers in it. It shares the weights that stay."""
        import peft

        config = copy.deepcopy(self.config)
        kind = (
            "aLoRA" if getattr(config, "alora_invocation_tokens", None) else config.peft_type.value
        )
        if config.is_prompt_learning or kind in {"aLoRA", *_NOT_IN_LAYERS}:
            raise PippinError(
                f"{self.title} is {kind}, which does more than change weights. Load it with peft,"
                " and convert that with an example call, as an ordinary module."
            )
        model, stand_ins = self._copy_to_change(base, config)
        config.inference_mode = True
        weights = {key: each for key, each in self.weights.items() if not _SPARE.search(key)}
        try:
            self._resize_embeddings(model)
            wrapped = peft.get_peft_model(model, config)
            report: Any = peft.set_peft_model_state_dict(wrapped, weights)
        except (ValueError, TypeError, KeyError, RuntimeError) as error:
            raise self._unfit(" ".join(str(error).split())[:300].rstrip(".")) from error
        own = [key for key in report.missing_keys if wrapped.base_model.prefix in key]
        if unfit := sorted({*report.unexpected_keys, *own}):
            raise self._unfit(f"{unfit[0]} is in only one of them")
        for weight, stand_in in stand_ins.items():
            is_apart = stand_in.data_ptr() != weight.data_ptr()
            if is_apart and stand_in.shape == weight.shape and (stand_in == weight).all():
                stand_in.data = weight.data
        return wrapped.get_base_model().eval().requires_grad_(False)

    def _copy_to_change(self, base: Any, config: Any) -> tuple[Any, dict[Tensor, Tensor]]:
        """peft writes some weights in place, so those are copied, in float32 to round nothing."""
        # PiSSA and its kin take the adapter's first values out of the base's weights.
        start = getattr(config, "init_lora_weights", True)
        changes_any, replaced = isinstance(start, str) and start != "gaussian", self.replaced
        stand_ins: dict[Tensor, Tensor] = {}
        written: dict[Tensor, None] = {}
        for name, weight in base.named_parameters(remove_duplicate=False):
            stand_ins[weight] = weight
            if type(weight) is nn.Parameter:
                stand_ins[weight] = _like(weight, weight.data)
                if changes_any or name in replaced:
                    written[weight] = None
        for weight, values in zip(
            written, copies_on_disk(list(written)) if written else (), strict=True
        ):
            stand_ins[weight].data = values
        model = copy.deepcopy(base, {id(weight): own for weight, own in stand_ins.items()})
        return model, {weight: stand_ins[weight] for weight in written}

    def _resize_embeddings(self, model: Any) -> None:
        """An adapter that was trained with added tokens holds the whole table."""
        for name, layer in model.named_modules():
            saved = self.replaced.get(f"{name}.weight") if isinstance(layer, nn.Embedding) else None
            is_resized = saved is not None and len(saved) != len(layer.weight)
            if saved is not None and is_resized and layer is model.get_input_embeddings():
                model.resize_token_embeddings(len(saved), mean_resizing=False)
                return

    def _unfit(self, reason: str) -> PippinError:
        return PippinError(
            f"{self.title} does not fit the model: {reason}. Give the model that it was trained on."
        )


def base_name(name: str) -> str:
    """What a weight was called before peft wrapped its layer."""
    return _WRAPPER.sub("", name)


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
        setattr(layer, name, _like(weight, values))


def _like(weight: Tensor, values: Tensor) -> nn.Parameter:
    own = nn.Parameter(values, requires_grad=False)
    vars(own).update(vars(weight))
    return own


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
