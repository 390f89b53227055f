"""A transformers checkpoint, on the Hub or in a folder, loaded without reading its weights."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import safetensors
import torch
import transformers
from huggingface_hub import errors as hub_errors
from huggingface_hub import hf_hub_download
from transformers.modeling_utils import str_to_torch_dtype

from pippin.errors import PippinError
from pippin.quiet import quietly
from pippin.sources.mapping import JoinOnDisk, map_file
from pippin.sources.missing import mark_missing

_SAFE_WEIGHTS = "model.safetensors"
_PICKLED_WEIGHTS = "pytorch_model.bin"


class Checkpoint:
    """Files are downloaded when they are first needed, all from one revision."""

    def __init__(
        self,
        source: str | Path,
        *,
        holding: str = "config.json",
        trust_remote_code: bool = False,
        allow_pickle: bool = False,
    ) -> None:
        """`holding` is a file that the source must have."""
        self.source = str(source)
        self.hub_id = None if Path(source).exists() else self.source
        self._allow_pickle = allow_pickle
        self._options: dict[str, Any] = {"trust_remote_code": trust_remote_code}
        found = self.file(holding)
        if found is None:
            raise PippinError(
                f"{source} has no {holding}, so transformers did not write it."
                " Give a Hub id, or a folder written by save_pretrained()."
            )
        if self.hub_id:
            self._options["revision"] = found.parent.name

    @cached_property
    def config(self) -> Any:
        return self.load(transformers.AutoConfig)

    def file(self, name: str) -> Path | None:
        """The local path of one of the checkpoint's files, if it has that file."""
        if not self.hub_id:
            path = Path(self.source, name)
            return path if path.is_file() else None
        try:
            return Path(hf_hub_download(self.hub_id, name, revision=self._options.get("revision")))
        except hub_errors.RemoteEntryNotFoundError:
            return None
        except (OSError, hub_errors.HFValidationError) as error:
            if (
                isinstance(error, hub_errors.LocalEntryNotFoundError)
                and "revision" in self._options
            ):
                return None  # Offline, with only the cache to go by.
            raise PippinError(_explain_hub_error(self.hub_id, error)) from None

    def load(self, loader: Any) -> Any:
        """A configuration, tokenizer or processor, through its class's `from_pretrained`."""
        with self._loading():
            return loader.from_pretrained(self.source, **self._options)

    def load_model(
        self, model_class: Any, unused: tuple[str, ...] = (), may_lack_weights: bool = False
    ) -> transformers.PreTrainedModel:
        """The model, built for float32, whose weights are mapped in the type they are stored in.

        `model_class` is a model class or an `AutoModel...` class. The checkpoint need not have
        the weights whose names begin as in `unused`. With `may_lack_weights`, a missing one is an
        error only once capture finds that a result depends on it.
        """
        if getattr(self.config, "quantization_config", None):
            raise PippinError(
                f"{self.source} holds weights that are already quantized. Convert the model"
                " that it was made from, and let Pippin compress that."
            )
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
        if absent := sorted(key for key in unfit if not key.startswith(unused)):
            raise PippinError(
                f"{self.source} does not fit {model_class.__name__}: {len(absent)} weights, such"
                f" as {absent[0]}, are missing or have the wrong shape, and would be random."
            )
        model.name_or_path = model.config.name_or_path = self.source
        if model.can_generate() and self.file("generation_config.json"):
            model.generation_config = self.load(transformers.GenerationConfig)
        return model.requires_grad_(False)

    def _weights(self) -> Iterator[tuple[str, torch.Tensor]]:
        if shards := self._shards(_SAFE_WEIGHTS):
            for shard in shards:
                yield from _map_safetensors(shard)
        elif self._allow_pickle and (shards := self._shards(_PICKLED_WEIGHTS)):
            for shard in shards:
                yield from torch.load(shard, map_location="cpu", weights_only=True).items()
        else:
            raise PippinError(
                f"{self.source} has no {_SAFE_WEIGHTS}. If it has a {_PICKLED_WEIGHTS} and you"
                " trust it, pass allow_pickle=True (--allow-pickle): pickles can run code."
            )

    def _shards(self, name: str) -> list[Path]:
        if whole := self.file(name):
            return [whole]
        index = self.file(f"{name}.index.json")
        shards = []
        for shard in (
            sorted(set(json.loads(index.read_bytes())["weight_map"].values())) if index else []
        ):
            if (path := self.file(shard)) is None:
                raise PippinError(f"{self.source} lacks {shard}, which its index lists.")
            shards.append(path)
        return shards

    @contextmanager
    def _loading(self) -> Iterator[None]:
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
            # A missing library's message goes on to say how to install it.
            lines = str(error).strip().splitlines()
            reason = " ".join(lines if isinstance(error, ImportError) else lines[:1])
            raise PippinError(f"Cannot load {self.source}: {reason}") from error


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


def _explain_hub_error(hub_id: str, error: Exception) -> str:
    if isinstance(error, hub_errors.GatedRepoError):
        return (
            f"{hub_id} is a gated model. Accept its terms on its Hugging Face page, then log in"
            " with `hf auth login` or set HF_TOKEN."
        )
    if isinstance(error, hub_errors.RepositoryNotFoundError | hub_errors.HFValidationError):
        return (
            f"{hub_id} is neither a folder nor a model on the Hugging Face Hub. Check the"
            " spelling; for a private model, log in with `hf auth login`."
        )
    return (
        f"Cannot get {hub_id} from the Hugging Face Hub. Check the name, your access to it and"
        f" the connection, or give a folder. ({error.__cause__ or error})"
    )
