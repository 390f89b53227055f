"""A transformers checkpoint, on the Hub or in a folder, loaded without reading its weights."""

import json
import os
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from copy import copy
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
from pippin.sources.adapters import CONFIG_FILE as _ADAPTER
from pippin.sources.adapters import Adapter, with_adapters_merged
from pippin.sources.encodings import copy_without_marks, has_marks
from pippin.sources.mapping import JoinOnDisk, map_file
from pippin.sources.missing import mark_missing
from pippin.sources.notices import notify

_SAFE_WEIGHTS = "model.safetensors"
_PICKLED_WEIGHTS = "pytorch_model.bin"
_WEIGHT_FILES = [
    name + end for name in (_SAFE_WEIGHTS, _PICKLED_WEIGHTS) for end in ("", ".index.json")
]
_FROM_MODEL = {"_from_model_config": True}
# The files by which an adapter brings a tokenizer or processor of its own.
_TOKENIZER_FILES = ("tokenizer_config.json",)
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
# Most conversions ask for these, and asking for all at once takes one round trip.
_SIGNS_OF_KIND = (_ADAPTER, "modules.json", "generation_config.json", *_PROCESSOR_FILES)
# What a source with no config.json is, by a file that it has instead, and the cure.
_OTHER_KINDS = {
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
        self._allow_pickle, self._trusts = allow_pickle, trust_remote_code
        self.adapter_files: Checkpoint | None = None
        """Set if the source is an adapter alone. This is then the checkpoint that it adapts."""
        is_model = "config.json" in holding
        self._open(source, [*holding, _ADAPTER] if is_model else holding)
        if is_model and self._is_adapter_alone():
            self._become_base()

    def _open(self, source: PathLike, holding: Sequence[str], revision: str | None = None) -> None:
        folder = expand(source)
        self.hub_id = None if folder.exists() else os.fspath(source)
        self.source = self.hub_id or str(folder)
        self._options: dict[str, Any] = {"trust_remote_code": self._trusts}
        self._absent: set[str] = set()
        if self.hub_id and revision:
            self._options["revision"] = revision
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
            with suppress(hub.Unreachable):  # A file that is needed is asked for again.
                self.fetch(_SIGNS_OF_KIND if "config.json" in holding else ())

    @cached_property
    def config(self) -> Any:
        if "_diffusers_version" in self.settings("config.json"):
            raise PippinError(
                f"{self.source} is a model of diffusers. In Python, load it with that, and pass it"
                " to pippin.convert with an example call."
            )
        config = self.load(transformers.AutoConfig)
        if self.adapter_files and self._adapter:
            self._adapter.give_head(config, self.adapter_files.settings("config.json"))
        return config

    def file(self, name: str) -> Path | None:
        """The local path of one of the checkpoint's files, if it has that file."""
        is_of_base = name.startswith(("config.json", "model.", "model-", "pytorch_model"))
        if self.adapter_files and not is_of_base and (own := self.adapter_files.file(name)):
            return own
        if not self.hub_id:
            path = Path(self.source, name)
            if path.is_symlink() and not path.exists():
                raise PippinError(f"{path} links to a file that is gone. Download it again.")
            return path if path.is_file() else None
        revision = self._options.get("revision")
        known = revision and try_to_load_from_cache(self.hub_id, name, revision=revision)
        try:
            if known is not _CACHED_NO_EXIST and name not in self._absent:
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
        self._absent.add(name)
        return None

    def fetch(self, names: Sequence[str]) -> set[str]:
        """Those of these files that it has. transformers takes a failed download for no file."""
        with ThreadPoolExecutor(16) as pool:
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
        if self.adapter_files and loader is not transformers.AutoConfig:
            signs = _TOKENIZER_FILES if "Tokenizer" in loader.__name__ else _PROCESSOR_FILES
            if self.adapter_files.fetch(signs):
                return self.adapter_files.load(loader)
        with self._loading(f"the {loader.__name__.removeprefix('Auto').lower()}"):
            if self.hub_id or not has_marks(Path(self.source)):
                return loader.from_pretrained(self.source, **self._options)
            with tempfile.TemporaryDirectory(prefix="pippin-") as plain:
                copy_without_marks(Path(self.source), Path(plain))
                loaded = loader.from_pretrained(plain, **self._options)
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
        adapter = self._adapter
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
        supplied = adapter.replaced.keys() if adapter else set()
        missing = set(report["missing_keys"]) - supplied
        for name, weight in model.named_parameters():
            if may_lack_weights and name in missing:
                missing.remove(name)
                mark_missing(weight, f"{self.source} lacks the weight {name}")
        unfit = {*missing, *(key for key, *_ in report["mismatched_keys"])} - supplied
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
            with self._loading("the adapter"):
                model = with_adapters_merged(adapter.applied_to(model))
        model.name_or_path = model.config.name_or_path = self.source
        if model.can_generate():
            # Older checkpoints keep these settings in config.json.
            name = "generation_config.json"
            settings = self.settings(name) or self.settings("config.json") | _FROM_MODEL
            with self._loading("the generation config"):
                model.generation_config = transformers.GenerationConfig.from_dict(settings)
        return model.requires_grad_(False)

    def read_adapter(self) -> Adapter:
        """The peft adapter among its own files."""
        if not transformers.utils.is_peft_available():
            raise PippinError(
                f"{self.source} has an adapter ({_ADAPTER}), and applying it needs peft. Run"
                " `pip install 'pippin[adapters]'`."
            )
        from peft import PeftConfig

        settings = self.settings(_ADAPTER)
        with self._loading("the adapter"):
            weights = dict(self._weights("adapter_model.safetensors", "adapter_model.bin"))
            config = PeftConfig.from_peft_type(**settings)
        return Adapter(f"The adapter in {self.source}", config, weights)

    @cached_property
    def _adapter(self) -> Adapter | None:
        """The one that `from_pretrained` would apply."""
        holder = self.adapter_files or self
        return holder.read_adapter() if holder.file(_ADAPTER) else None

    def _is_adapter_alone(self) -> bool:
        if not self.file(_ADAPTER):
            return False
        # transformers applies a Hub repository's adapter to the base that it names.
        base = self.settings(_ADAPTER).get("base_model_name_or_path")
        return self.hub_id not in (None, base) or not any(map(self.file, _WEIGHT_FILES))

    def _become_base(self) -> None:
        """Opens the model that this adapter names, and keeps the adapter's own files in front."""
        own, settings = copy(self), self.settings(_ADAPTER)
        cure = (
            "Correct base_model_name_or_path in its adapter_config.json, or load both with"
            " peft.PeftModel.from_pretrained(base, adapter) and convert that."
        )
        if not (base := settings.get("base_model_name_or_path")) or not isinstance(base, str):
            raise PippinError(f"{own.source} is a peft adapter that names no model. {cure}")
        try:
            self._open(base, ["config.json"], settings.get("revision"))
        except PippinError as error:
            raise type(error)(f"{own.source} is an adapter for {base}. {error} {cure}") from None
        self.adapter_files = own

    def _weights(
        self, safe: str = _SAFE_WEIGHTS, pickled: str = _PICKLED_WEIGHTS
    ) -> Iterator[tuple[str, torch.Tensor]]:
        if shards := self._shards(safe):
            for shard in shards:
                yield from _map_safetensors(shard)
        elif self._allow_pickle and (shards := self._shards(pickled)):
            for shard in shards:
                yield from torch.load(shard, map_location="cpu", weights_only=True).items()
        else:
            raise _needs_pickle(self.source, safe, pickled)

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
