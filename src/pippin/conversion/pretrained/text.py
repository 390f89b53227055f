"""Text encoders, classifiers and sentence embedders, at a flexible length."""

import json
from collections.abc import Callable
from typing import Any

import safetensors.torch
import torch
import transformers
from torch import Tensor, nn
from torch.export import Dim

from pippin.capture.entries import Entry
from pippin.conversion.options import Options
from pippin.conversion.pretrained.defaults import as_classifier, with_defaults
from pippin.conversion.sizes import combinations
from pippin.errors import PippinError
from pippin.language.source import tokenizer_files
from pippin.sources.checkpoint import Checkpoint

_LONGEST = 512
_LARGEST_BATCH = 64
_TEXTS = ["A pippin is an apple grown from a seed, and no two are quite alike.", "Is it ripe yet?"]

# Each takes the tokens' states (batch, length, width) and their mask (batch, length, 1).
_POOLINGS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cls": lambda states, mask: _pick(states, mask.cumsum(1) * mask == 1),
    "max": lambda states, mask: states.masked_fill(mask == 0, -1e4).amax(1),
    "mean": lambda states, mask: (states * (mask / mask.sum(1, keepdim=True).clamp(min=1))).sum(1),
    "mean_sqrt_len": lambda states, mask: (states * mask).sum(1) / mask.sum(1).clamp(min=1).sqrt(),
    "lasttoken": lambda states, mask: _pick(states, mask.flip(1).cumsum(1).flip(1) * mask == 1),
}
_ACTIVATIONS = {"Identity": nn.Identity, "Tanh": nn.Tanh, "ReLU": nn.ReLU, "GELU": nn.GELU}


def text_model(
    checkpoint: Checkpoint, model: Any, options: Options
) -> tuple[dict[str, Entry], Options]:
    module, options = as_classifier(model, options)
    return _flexible(checkpoint, module, options, _LONGEST)


def is_embedder(checkpoint: Checkpoint) -> bool:
    """Whether it is a sentence-transformers model, with steps after the transformer."""
    return len(_settings(checkpoint, "modules.json")) > 1


def embedder(checkpoint: Checkpoint, options: Options) -> tuple[dict[str, Entry], Options]:
    steps = _settings(checkpoint, "modules.json")
    kinds = [step["type"].rpartition(".")[2] for step in steps]
    if kinds[:2] != ["Transformer", "Pooling"] or not set(kinds[2:]) <= {"Dense", "Normalize"}:
        raise _cannot_build(checkpoint, f"the modules {kinds}")
    head = [
        _dense(checkpoint, step["path"]) if kind == "Dense" else _Normalize()
        for kind, step in zip(kinds[2:], steps[2:], strict=True)
    ]
    is_t5 = checkpoint.config.model_type in ("t5", "mt5", "umt5")
    model_class = transformers.AutoModelForTextEncoding if is_t5 else transformers.AutoModel
    model = checkpoint.load_model(model_class, unused=("pooler.",)).float()
    module = _Embedder(model, _pooling_modes(checkpoint, steps[1]["path"]), nn.Sequential(*head))
    longest = _settings(checkpoint, "sentence_bert_config.json").get("max_seq_length")
    return _flexible(checkpoint, module.eval(), options, longest or _LONGEST)


def example_text(tokenizer: Any, count: int = 1, **padding: Any) -> dict[str, Tensor]:
    return dict(tokenizer(_TEXTS[:count], return_tensors="pt", truncation=True, **padding))


def _flexible(
    checkpoint: Checkpoint, module: nn.Module, options: Options, longest: int
) -> tuple[dict[str, Entry], Options]:
    tokenizer = checkpoint.load(transformers.AutoTokenizer)
    options = with_defaults(options, attachments=tokenizer_files(tokenizer))
    positions = getattr(checkpoint.config, "max_position_embeddings", None) or longest
    longest = min(longest, tokenizer.model_max_length, positions)
    listed = combinations(options.sizes)[0] if options.sizes else None
    dims = {}
    # A Core ML classifier takes one text at a time.
    if (listed is None or "batch" in listed) and options.labels is None and tokenizer.pad_token:
        dims[0] = Dim("batch", min=1, max=_LARGEST_BATCH)
    dims[1] = Dim("length", min=1, max=longest)
    example = example_text(tokenizer, len(dims), padding=len(dims) > 1, max_length=longest)
    shapes = torch.export.ShapesCollection()
    for tensor in example.values():
        shapes[tensor] = dims
    entry = Entry(module, (), example, options.dynamic_shapes or shapes)
    return {"main": entry}, options


class _Embedder(nn.Module):
    def __init__(self, model: nn.Module, modes: list[str], head: nn.Module) -> None:
        super().__init__()
        self.model, self.modes, self.head = model, modes, head

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, **others: Tensor
    ) -> dict[str, Tensor]:
        states = self.model(input_ids=input_ids, attention_mask=attention_mask, **others)[0]
        mask = attention_mask[..., None]
        return {
            "embedding": self.head(
                torch.cat([_POOLINGS[mode](states, mask) for mode in self.modes], -1)
            )
        }


class _Normalize(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.normalize(x, dim=-1)


def _pick(states: Tensor, chosen: Tensor) -> Tensor:
    return (states * chosen).sum(1)


def _pooling_modes(checkpoint: Checkpoint, folder: str) -> list[str]:
    """In the order in which sentence-transformers joins them."""
    settings = _settings(checkpoint, f"{folder}/config.json")
    chosen = settings.get("pooling_mode") or [
        key.removeprefix("pooling_mode_")
        for key, is_on in settings.items()
        if key.startswith("pooling_mode_") and is_on
    ]
    modes = [
        mode.removesuffix("_tokens").removesuffix("_token")
        for mode in ([chosen] if isinstance(chosen, str) else chosen)
    ]
    if not modes or not set(modes) <= _POOLINGS.keys():
        raise _cannot_build(checkpoint, f"the pooling {modes}")
    return modes if settings.get("pooling_mode") else sorted(modes, key=list(_POOLINGS).index)


def _dense(checkpoint: Checkpoint, folder: str) -> nn.Module:
    settings = _settings(checkpoint, f"{folder}/config.json")
    weights = checkpoint.file(f"{folder}/model.safetensors")
    activation = _ACTIVATIONS.get(settings.get("activation_function", "").rpartition(".")[2])
    if weights is None or activation is None:
        raise _cannot_build(checkpoint, f"the layer in {folder}")
    linear = nn.Linear(settings["in_features"], settings["out_features"], settings["bias"])
    stored = safetensors.torch.load_file(weights)
    linear.load_state_dict({name.removeprefix("linear."): each for name, each in stored.items()})
    return nn.Sequential(linear, activation())


def _settings(checkpoint: Checkpoint, name: str) -> Any:
    file = checkpoint.file(name)
    try:
        return json.loads(file.read_bytes()) if file else {}
    except ValueError as error:
        raise PippinError(f"{name} of {checkpoint.source} is not JSON: {error}.") from None


def _cannot_build(checkpoint: Checkpoint, what: str) -> PippinError:
    return PippinError(
        f"{checkpoint.source} uses {what}, which Pippin cannot rebuild. Load it with"
        " sentence-transformers, and convert that module with an example call."
    )
