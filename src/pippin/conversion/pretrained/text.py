"""Text encoders, classifiers and sentence embedders, at a flexible length."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import safetensors.torch
import torch
import transformers
from tokenizers import normalizers
from torch import Tensor, nn
from torch.export import Dim
from transformers.tokenization_utils_base import LARGE_INTEGER

from pippin.capture.entries import Entry
from pippin.conversion.classifier import class_names
from pippin.conversion.options import Options
from pippin.conversion.pretrained.defaults import as_classifier, with_defaults
from pippin.conversion.sizes import combinations
from pippin.errors import PippinError
from pippin.package.labels import TokenLabels
from pippin.sources import tokenizer as carrying
from pippin.sources.checkpoint import Checkpoint
from pippin.sources.notices import notify
from pippin.verification.prose import passage

_LONGEST = 512
_LARGEST_BATCH = 64
_SAMPLE_LENGTH = 128
_ODD_TEXT = "ERROR 404!!! x = [1, 2, 3]; $19.99 at 6:45... ¿Qué? 林檎"
_SHORTER_LENGTHS = (64, 128, 256)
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
# Settings of sentence-transformers that Pippin cannot follow, unless they have these values.
_TRANSFORMER_SETTINGS = {
    "transformer_task": "feature-extraction",
    "module_output_name": "token_embeddings",
    **dict.fromkeys(["processing_kwargs", "query_length", "document_length", "query_expansion"]),
    **dict.fromkeys(["model_args", "tokenizer_args", "config_args"]),
    **dict.fromkeys(["model_kwargs", "processor_kwargs", "config_kwargs"]),
}
_DENSE_SETTINGS = {
    "use_residual": False,
    **dict.fromkeys(["module_input_name", "module_output_name"], "sentence_embedding"),
}


def text_model(
    checkpoint: Checkpoint, model: Any, options: Options
) -> tuple[dict[str, Entry], Options]:
    module, options = as_classifier(model, _with_token_labels(model, options))
    return _flexible(model, module, open_tokenizer(checkpoint, model, options), options)


def _with_token_labels(model: Any, options: Options) -> Options:
    if "ForTokenClassification" not in type(model).__name__:
        return options
    given = model.config.id2label if options.labels is None else options.labels
    labels = list(map(str, class_names(given).array().tolist()))
    if len(labels) != model.config.num_labels:
        raise PippinError(f"There are {len(labels)} labels for {model.config.num_labels} classes.")
    return replace(options, labels=None, sections=[*options.sections, TokenLabels(labels=labels)])


def is_embedder(checkpoint: Checkpoint) -> bool:
    """Whether it is a sentence-transformers model, with steps after the transformer."""
    return len(checkpoint.settings("modules.json", list)) > 1


def embedder(checkpoint: Checkpoint, options: Options) -> tuple[dict[str, Entry], Options]:
    steps = checkpoint.settings("modules.json", list)
    kinds = [step["type"].rpartition(".")[2] for step in steps]
    if kinds[:2] != ["Transformer", "Pooling"] or not set(kinds[2:]) <= {"Dense", "Normalize"}:
        raise _cannot_build(checkpoint, f"the modules {kinds}")
    head = [
        _dense(checkpoint, step["path"]) if kind == "Dense" else _Normalize()
        for kind, step in zip(kinds[2:], steps[2:], strict=True)
    ]
    settings = checkpoint.settings("sentence_bert_config.json")
    whole = checkpoint.settings("config_sentence_transformers.json")
    _require_only(checkpoint, settings, _TRANSFORMER_SETTINGS)
    prompts = whole.get("prompts") or {}
    if prompt := prompts.get(whole.get("default_prompt_name")):
        raise PippinError(
            f"{checkpoint.source} puts the prompt {prompt!r} before each text, which a package's"
            " tokenizer cannot. In a copy, set default_prompt_name to null in"
            " config_sentence_transformers.json, and have the app add the prompt."
        )
    pooling = checkpoint.settings(f"{steps[1]['path']}/config.json")
    if any(prompts.values()) and not pooling.get("include_prompt", True):
        raise _cannot_build(checkpoint, "pooling that skips the prompt (include_prompt)")

    is_t5 = checkpoint.config.model_type in ("t5", "mt5", "umt5")
    model_class = transformers.AutoModelForTextEncoding if is_t5 else transformers.AutoModel
    model = checkpoint.load_model(model_class, may_lack_weights=True).float()
    modes = _pooling_modes(checkpoint, pooling)
    module = _Embedder(model, modes, nn.Sequential(*head), whole.get("truncate_dim")).eval()
    tokenizer = open_tokenizer(checkpoint, model, options)
    longest = settings.get("max_seq_length")
    if tokenizer is not None:
        tokenizer.model_max_length = longest or tokenizer.model_max_length
        if settings.get("do_lower_case"):
            backend = tokenizer.backend_tokenizer
            after = [] if backend.normalizer is None else [backend.normalizer]
            backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *after])
    return _flexible(model, module, tokenizer, options, longest or _LONGEST)


def open_tokenizer(checkpoint: Checkpoint, model: Any, options: Options) -> Any:
    """A copy of the one given, or else the checkpoint's, or None."""
    if options.tokenizer is None:
        return carrying.own_tokenizer(checkpoint, model)
    return copy.deepcopy(carrying.given_tokenizer(options.tokenizer))


def carry(tokenizer: Any, model: Any, options: Options, **call: Any) -> Options:
    """Has the package carry a tokenizer that acts as it does when called with `call`."""
    if tokenizer is None:
        notify("The package carries no tokenizer, so the app must make the token ids.")
        return replace(options, tokenizer=None)
    files = carrying.tokenizer_files(tokenizer, model, is_own=options.tokenizer is None, **call)
    return with_defaults(replace(options, tokenizer=None), attachments=files)


def example_text(tokenizer: Any, config: Any, count: int, **call: Any) -> dict[str, Tensor]:
    if tokenizer is not None:
        return dict(tokenizer(_TEXTS[:count], return_tensors="pt", truncation=True, **call))
    length = call["max_length"] if call["padding"] == "max_length" else min(call["max_length"], 16)
    random = torch.Generator().manual_seed(0)
    ids = torch.randint(config.vocab_size, (count, length), generator=random)
    # Some models pool at this token.
    if isinstance(end := getattr(config, "eos_token_id", None), int) and end < config.vocab_size:
        ids[ids == end] = end - 1 if end else 1
        ids[:, -1] = end
    example = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    if getattr(config, "type_vocab_size", 0) > 1:
        example["token_type_ids"] = torch.zeros_like(ids)
    return example


def _with_real_texts(
    options: Options, tokenizer: Any, sizes: Mapping[str, int], longest: int
) -> Options:
    """Has it verified on prose and on odd text too, at the listed sizes if there are any."""
    length = sizes.get("length", min(longest, _SAMPLE_LENGTH))
    call = {"padding": "max_length" if sizes else False, "truncation": True, "max_length": length}
    texts = ([text] * sizes.get("batch", 1) for text in (passage(), _ODD_TEXT))
    samples = [dict(tokenizer(each, return_tensors="pt", **call)) for each in texts]
    return (
        replace(options, samples=samples) if options.verify and not options.compression else options
    )


def _flexible(
    model: Any, module: nn.Module, tokenizer: Any, options: Options, longest: int = _LONGEST
) -> tuple[dict[str, Entry], Options]:
    limits = (
        getattr(model.config, "max_position_embeddings", None),
        getattr(tokenizer, "model_max_length", None),
    )
    # The tokenizer cuts a text where the model must. A package that takes less says so.
    limit = min((n for n in limits if n and 0 < n < LARGE_INTEGER), default=None)
    can_pad = tokenizer is None or tokenizer.pad_token is not None
    options = carry(
        tokenizer, model, options, truncation=bool(limit), max_length=limit, padding=can_pad
    )
    longest = min(longest, limit or longest)
    if options.layout == "ane" and not options.dynamic_shapes:
        lengths = [length for length in _SHORTER_LENGTHS if length < longest]
        options = with_defaults(options, sizes={"length": [*lengths, longest]})
    listed = combinations(options.sizes)[0] if options.sizes else None
    dims = {}
    # A Core ML classifier takes one text at a time.
    if (listed is None or "batch" in listed) and options.labels is None and can_pad:
        dims[0] = Dim("batch", min=1, max=_LARGEST_BATCH)
    dims[1] = Dim("length", min=1, max=longest)
    example = example_text(
        tokenizer, model.config, len(dims), padding=len(dims) > 1, max_length=longest
    )
    if tokenizer is not None and can_pad and not options.given("samples", "dynamic_shapes"):
        options = _with_real_texts(options, tokenizer, listed or {}, longest)
    shapes = torch.export.ShapesCollection()
    for tensor in example.values():
        shapes[tensor] = dims
    entry = Entry(module, (), example, options.dynamic_shapes or shapes)
    return {"main": entry}, options


class _Embedder(nn.Module):
    def __init__(
        self, model: nn.Module, modes: list[str], head: nn.Module, width: int | None
    ) -> None:
        super().__init__()
        self.model, self.modes, self.head, self.width = model, modes, head, width

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, **others: Tensor
    ) -> dict[str, Tensor]:
        states = self.model(input_ids=input_ids, attention_mask=attention_mask, **others)[0]
        mask = attention_mask[..., None]
        pooled = torch.cat([_POOLINGS[mode](states, mask) for mode in self.modes], -1)
        return {"embedding": self.head(pooled)[:, : self.width]}


class _Normalize(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.normalize(x, dim=-1)


def _pick(states: Tensor, chosen: Tensor) -> Tensor:
    """As a product, since a masked sum would hold a flexible package to the CPU."""
    return (chosen.to(states.dtype).mT @ states)[:, 0]


def _pooling_modes(checkpoint: Checkpoint, settings: dict[str, Any]) -> list[str]:
    """In the order in which sentence-transformers joins them."""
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
    settings = checkpoint.settings(f"{folder}/config.json")
    _require_only(checkpoint, settings, _DENSE_SETTINGS)
    weights = checkpoint.file(f"{folder}/model.safetensors")
    activation = _ACTIVATIONS.get(settings.get("activation_function", "").rpartition(".")[2])
    if weights is None or activation is None:
        raise _cannot_build(checkpoint, f"the layer in {folder}")
    linear = nn.Linear(settings["in_features"], settings["out_features"], settings["bias"])
    stored = safetensors.torch.load_file(weights)
    linear.load_state_dict({name.removeprefix("linear."): each for name, each in stored.items()})
    return nn.Sequential(linear, activation())


def _require_only(checkpoint: Checkpoint, settings: dict[str, Any], usual: dict[str, Any]) -> None:
    for name, value in usual.items():
        if (settings.get(name) or value) != value:
            raise _cannot_build(checkpoint, f"{name}={settings[name]!r}")


def _cannot_build(checkpoint: Checkpoint, what: str) -> PippinError:
    return PippinError(
        f"{checkpoint.source} uses {what}, which Pippin cannot rebuild. Load it with"
        " sentence-transformers, and convert that module with an example call."
    )
