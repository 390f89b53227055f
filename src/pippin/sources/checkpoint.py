"""A transformers checkpoint, on the Hub or in a folder, loaded without reading its weights."""

import json
import os
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property
from http import HTTPStatus
from itertools import compress
from pathlib import Path
from typing import Any

import safetensors
import torch
import transformers
from huggingface_hub import (
    _CACHED_NO_EXIST,
    hf_hub_download,
    is_offline_mode,
    try_to_load_from_cache,
)
from huggingface_hub import errors as hub_errors
from transformers.modeling_utils import str_to_torch_dtype

from pippin.errors import PippinError
from pippin.package import hub
from pippin.package.layout import PathLike, expand
from pippin.quiet import quietly
from pippin.sources.adapters import with_adapters_merged
from pippin.sources.encodings import copy_without_marks, has_marks
from pippin.sources.mapping import JoinOnDisk, copies_on_disk, map_file
from pippin.sources.missing import mark_missing
from pippin.sources.notices import notify

_SAFE_WEIGHTS = "model.safetensors"
_PICKLED_WEIGHTS = "pytorch_model.bin"
_WEIGHT_FILES = [
    name + end for name in (_SAFE_WEIGHTS, _PICKLED_WEIGHTS) for end in ("", ".index.json")
]
_FROM_MODEL = {"_from_model_config": True}
_ADAPTER = "adapter_config.json"
# What a source with no config.json is, by a file that it has instead, and the cure.
_OTHER_KINDS = {
    _ADAPTER: (
        "a peft adapter, without the model that it adapts. In Python, load both with"
        " peft.PeftModel.from_pretrained(base, adapter), and pass that to pippin.convert"
    ),
    "model_index.json": (
        "a diffusers pipeline, which is several models. In Python, load it with diffusers, and"
        " pass each part, such as its unet, to pippin.convert with an example call"
    ),
    "Manifest.json": "a Core ML package already. Give the model that it was made from",
}
# Buffers that older releases of transformers stored, and newer ones compute.
_NOT_WEIGHTS = ("masked_bias", "attn.bias", "attention.bias", "inv_freq", "_ids", "_index", "mask")


class Checkpoint:
    """Files are downloaded when they are first needed, all from one revision."""

    def __init__(
        self,
        source: PathLike,
        *,
        holding: Sequence[str] = ("config.json",),
        trust_remote_code: bool = False,
        allow_pickle: bool = False,
    ) -> None:
        """The source must have one of the files in `holding`."""
        folder = expand(source)
        self.hub_id = None if folder.exists() else os.fspath(source)
        self.source = self.hub_id or str(folder)
        self._allow_pickle = allow_pickle
        self._options: dict[str, Any] = {"trust_remote_code": trust_remote_code}
        found = next(filter(None, map(self.file, holding)), None)
        if found is None:
            for name, kind in _OTHER_KINDS.items():
                if "config.json" in holding and self.file(name):
                    raise PippinError(f"{source} is {kind}.")
            raise PippinError(
                f"{source} has no {holding[0]}. Check the spelling, and give a Hub id or a folder"
                " written by save_pretrained()."
            )
        if self.hub_id:
            self._options["revision"] = found.parent.name

    @cached_property
    def config(self) -> Any:
        if "_diffusers_version" in self.settings("config.json"):
            raise PippinError(
                f"{self.source} is a model of diffusers. In Python, load it with that, and pass it"
                " to pippin.convert with an example call."
            )
        return self.load(transformers.AutoConfig)

    def file(self, name: str) -> Path | None:
        """The local path of one of the checkpoint's files, if it has that file."""
        if not self.hub_id:
            path = Path(self.source, name)
            if path.is_symlink() and not path.exists():
                raise PippinError(f"{path} links to a file that is gone. Download it again.")
            return path if path.is_file() else None
        revision = self._options.get("revision")
        known = revision and try_to_load_from_cache(self.hub_id, name, revision=revision)
        try:
            if known is not _CACHED_NO_EXIST:
                return Path(hf_hub_download(self.hub_id, name, revision=revision))
        except hub_errors.RemoteEntryNotFoundError:
            pass
        except (OSError, hub_errors.HFValidationError) as error:
            # A mirror's 404 lacks the header by which huggingface_hub knows an absent file.
            answer = getattr(error.__cause__, "response", None)
            is_absent = getattr(answer, "status_code", None) == HTTPStatus.NOT_FOUND
            # Only in offline mode does the cache stand for the whole checkpoint.
            if not is_absent and not (revision and is_offline_mode()):
                raise hub.explain_error(self.hub_id, name, error) from None
        return None

    def fetch(self, names: Sequence[str]) -> set[str]:
        """Those of these files that it has. transformers takes a failed download for no file."""
        with ThreadPoolExecutor(8) as pool:
            return set(compress(names, pool.map(self.file, names)))

    def settings(self, name: str, kind: type = dict) -> Any:
        """What a JSON file holds, which is empty if there is no such file."""
        file = self.file(name)
        try:
            content = json.loads(file.read_bytes()) if file else kind()
            if not isinstance(content, kind):
                raise ValueError(f"it holds a {type(content).__name__}")
        except ValueError as error:
            raise PippinError(
                f"Cannot load {name} of {self.source}, as it is not the JSON expected: {error}."
            ) from None
        return content

    def load(self, loader: Any) -> Any:
        """A configuration, tokenizer or processor, through its class's `from_pretrained`."""
        with self._loading(f"the {loader.__name__.removeprefix('Auto').lower()}"):
            if self.hub_id or not has_marks(Path(self.source)):
                return loader.from_pretrained(self.source, **self._options)
            with tempfile.TemporaryDirectory(prefix="pippin-") as copy:
                copy_without_marks(Path(self.source), Path(copy))
                loaded = loader.from_pretrained(copy, **self._options)
            if hasattr(loaded, "name_or_path"):
                loaded.name_or_path = self.source
            return loaded

    def load_model(
        self, model_class: Any, may_lack_weights: bool = False
    ) -> transformers.PreTrainedModel:
        """The model, built for float32, whose weights are mapped in the type they are stored in.

        `model_class` is a model class or an `AutoModel...` class. With `may_lack_weights`, a
        missing one is an error only once capture finds that a result depends on it.
        """
        if getattr(self.config, "quantization_config", None):
            raise PippinError(
                f"{self.source} holds weights that are already quantized. Convert the model"
                " that it was made from, and let Pippin compress that."
            )
        adapter = self._adapter()
        with self._loading():
            config = self.config
            if hasattr(model_class, "from_config"):
                with torch.device("meta"):
                    trust = self._options["trust_remote_code"]
                    outline = model_class.from_config(config, trust_remote_code=trust)
                model_class, config = type(outline), outline.config
            weights = {name: weight.as_subclass(_Uncast) for name, weight in self._weights()}
            with JoinOnDisk():
                model, report = model_class.from_pretrained(
                    None,
                    config=config,
                    state_dict=weights,
                    dtype=torch.float32,
                    ignore_mismatched_sizes=True,
                    output_loading_info=True,
                )
        missing = set(report["missing_keys"])
        for name, weight in model.named_parameters():
            if may_lack_weights and name in missing:
                missing.remove(name)
                mark_missing(weight, f"{self.source} lacks the weight {name}")
        unfit = {*missing, *(key for key, *_ in report["mismatched_keys"])}
        if absent := sorted(unfit):
            raise PippinError(
                f"{self.source} does not fit {model_class.__name__}: {len(absent)} weights, such"
                f" as {absent[0]}, are missing or have the wrong shape, and would be random."
            )
        if ignored := sorted(key for key in report["unexpected_keys"] if _is_left_out(key, model)):
            notify(
                f"{self.source} stores {len(ignored)} weights that its config.json leaves out, such"
                f" as {ignored[0]}. Like transformers, the package does without them."
            )
        if adapter:
            model = self._adapted(model, adapter)
        model.name_or_path = model.config.name_or_path = self.source
        if model.can_generate():
            # Older checkpoints keep these settings in config.json.
            name = "generation_config.json"
            settings = self.settings(name) or self.settings("config.json") | _FROM_MODEL
            with self._loading("the generation config"):
                model.generation_config = transformers.GenerationConfig.from_dict(settings)
        return model.requires_grad_(False)

    def _adapter(self) -> Path | None:
        """The folder of the adapter that `from_pretrained` would apply, if there is one."""
        if not (config := self.file(_ADAPTER)):
            return None
        if not transformers.utils.is_peft_available():
            raise PippinError(
                f"{self.source} has an adapter ({_ADAPTER}), and applying it needs peft. Run"
                " `pip install 'pippin[adapters]'`."
            )
        base = self.settings(_ADAPTER).get("base_model_name_or_path")
        # transformers applies a Hub repository's adapter to the base that it names.
        if self.hub_id not in (None, base) or not any(map(self.file, _WEIGHT_FILES)):
            raise PippinError(f"{self.source} is {_OTHER_KINDS[_ADAPTER]}.")
        if not self.file("adapter_model.safetensors") and not (
            self._allow_pickle and self.file("adapter_model.bin")
        ):
            raise _needs_pickle(self.source, "adapter_model.safetensors", "adapter_model.bin")
        return config.parent

    def _adapted(self, model: Any, folder: Path) -> Any:
        # An adapter is rounded to the type of the weights that it joins.
        weights = [weight for weight in model.parameters() if weight.is_floating_point()]
        for weight, wide in zip(weights, copies_on_disk(weights), strict=True):
            weight.data = wide
        with self._loading("the adapter"):
            report = model.load_adapter(str(folder))
            if unfit := sorted({*report.missing_keys, *report.unexpected_keys}):
                raise PippinError(
                    f"The adapter in {self.source} does not fit the model: {unfit[0]} is in only"
                    " one of them. Put it with the model that it was trained on."
                )
            return with_adapters_merged(model)

    def _weights(self) -> Iterator[tuple[str, torch.Tensor]]:
        if shards := self._shards(_SAFE_WEIGHTS):
            for shard in shards:
                yield from _map_safetensors(shard)
        elif self._allow_pickle and (shards := self._shards(_PICKLED_WEIGHTS)):
            for shard in shards:
                yield from torch.load(shard, map_location="cpu", weights_only=True).items()
        else:
            raise _needs_pickle(self.source, _SAFE_WEIGHTS, _PICKLED_WEIGHTS)

    def _shards(self, name: str) -> list[Path]:
        if whole := self.file(name):
            return [whole]
        shards = []
        for shard in sorted(
            set(self.settings(f"{name}.index.json").get("weight_map", {}).values())
        ):
            if (path := self.file(shard)) is None:
                raise PippinError(f"{self.source} lacks {shard}, which its index lists.")
            shards.append(path)
        return shards

    @contextmanager
    def _loading(self, part: str = "the model") -> Iterator[None]:
        try:
            with quietly(), _without_progress_bars():
                yield
        except PippinError:
            raise
        except Exception as error:  # transformers raises many types over a bad file.
            if "trust_remote_code" in str(error):
                raise PippinError(
                    f"{self.source} needs Python code from its own repository. If you trust it,"
                    " pass trust_remote_code=True (--trust-remote-code)."
                ) from None
            raise PippinError(f"Cannot load {part} of {self.source}: {_reason(error)}") from error


def _reason(error: Exception) -> str:
    first, *others = map(str.strip, str(error).strip().splitlines() or [type(error).__name__])
    if isinstance(error, KeyError):
        return f"it lacks, or transformers does not know, {first}."
    if any(isinstance(e, json.JSONDecodeError | UnicodeError) for e in (error, error.__context__)):
        return f"{first.rstrip('.')}. transformers needs strict JSON, in UTF-8."
    # A missing library's message goes on to say how to install it.
    goes_on = isinstance(error, ImportError) or first.endswith(":")
    return " ".join([first, *others]) if goes_on else first


def _needs_pickle(source: str, safe: str, pickled: str) -> PippinError:
    return PippinError(
        f"{source} has no {safe}. If it has a {pickled} and you trust it, pass allow_pickle=True"
        " (--allow-pickle): pickles can run code."
    )


def _is_left_out(key: str, model: transformers.PreTrainedModel) -> bool:
    """Whether a stored weight belongs to the model's own layers, unlike another task's head."""
    if key.endswith(_NOT_WEIGHTS):
        return False
    path = key.removeprefix(f"{model.base_model_prefix}.").split(".")
    for module in (model, model.base_model):
        for name in path:
            if isinstance(module, torch.nn.ModuleList) or name in module._parameters:
                return True
            if (child := module._modules.get(name)) is None:
                break
            module = child
    return False


@contextmanager
def _without_progress_bars() -> Iterator[None]:
    """transformers' own, for loading. The Hub still shows its downloads."""
    set_hook = transformers.utils.logging.set_tqdm_hook
    before = set_hook(lambda bar, args, kwargs: bar(*args, **kwargs | {"disable": True}))
    try:
        yield
    finally:
        set_hook(before)


class _Uncast(torch.Tensor):
    """Declines the cast that `from_pretrained` makes, which would copy each weight into memory."""

    def to(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        return self.as_subclass(torch.Tensor)


def _map_safetensors(path: Path) -> Iterator[tuple[str, torch.Tensor]]:
    # safetensors checks the file, but its own mapping cannot be released piece by piece.
    try:
        with safetensors.safe_open(path, framework="numpy") as checked:
            names = checked.keys()
    except safetensors.SafetensorError as error:
        raise PippinError(
            f"Cannot load {path} ({error}). It is cut short, damaged or still a Git LFS pointer:"
            " download it again."
        ) from None
    data = map_file(path)
    body = 8 + int(data[:8].view(torch.int64))
    header = json.loads(data[8:body].numpy().tobytes())
    for name in names:
        begin, end = header[name]["data_offsets"]
        dtype = str_to_torch_dtype[header[name]["dtype"]]
        # Through a buffer, as `view` would insist on an alignment that older files lack.
        stored = data[body + begin : body + end].numpy()
        flat = torch.frombuffer(stored, dtype=dtype) if end > begin else torch.empty(0, dtype=dtype)
        yield name, flat.view(header[name]["shape"])
