"""A causal language model to convert, and what its package must carry besides the program."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pydantic_core
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from pippin.errors import PippinError
from pippin.package.language_model import CHAT_TEMPLATE_FILE, LONGEST_CONTEXT, TOKENIZER_FILE
from pippin.sources.checkpoint import Checkpoint

_USUAL_CONTEXT = 2048
_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "tokenizer.model", "vocab.json")


def is_language_model(source: object) -> bool:
    """Whether a checkpoint or a loaded model is a causal language model."""
    if isinstance(source, Checkpoint):
        config = source.config
        # Vision-language checkpoints such as Gemma 3's have a causal model for their text.
        wraps_one = config.get_text_config() is not config and not config.is_encoder_decoder
        if wraps_one or not config.architectures:
            return config.model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        names = config.architectures
    elif isinstance(source, transformers.PreTrainedModel):
        names = [kind.__name__ for kind in type(source).__mro__]
    else:
        return False
    known = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()
    return any(name in known or name.endswith("ForCausalLM") for name in names)


@dataclass
class Source:
    model: Any
    tokenizer: Any = None
    hub_id: str | None = None

    @classmethod
    def open(
        cls, source: Checkpoint | transformers.PreTrainedModel, tokenizer: Any = None
    ) -> "Source":
        """A loaded model gets the tokenizer of the checkpoint that it came from, if it has one."""
        if isinstance(source, Checkpoint):
            model = source.load_model(transformers.AutoModelForCausalLM)
            checkpoint: Checkpoint | None = source
        else:
            model, checkpoint = source, _origin(source)
        if any(weight.is_meta for weight in model.parameters()):
            raise PippinError(
                "This model's weights are on the meta device, so it has no values for them. Give"
                " its Hub id or folder, which Pippin reads without loading it whole."
            )
        if tokenizer is None and checkpoint and any(map(checkpoint.file, _TOKENIZER_FILES)):
            tokenizer = checkpoint.load(transformers.AutoTokenizer)
        elif isinstance(tokenizer, str | Path):
            tokenizer = Checkpoint(tokenizer, holding=_TOKENIZER_FILES[0]).load(
                transformers.AutoTokenizer
            )
        if tokenizer is not None and not hasattr(tokenizer, "backend_tokenizer"):
            raise PippinError(
                f"{type(tokenizer).__name__} exists only as Python code, which a package cannot"
                " carry. Pass tokenizer= with one that has a tokenizer.json."
            )
        return cls(model, tokenizer, checkpoint.hub_id if checkpoint else None)

    def context(self, wanted: int | None) -> int:
        """The user's choice, or else the usual length, as far as the model was trained for it."""
        if wanted is None:
            trained = getattr(self.model.config.get_text_config(), "max_position_embeddings", None)
            return min(_USUAL_CONTEXT, trained or _USUAL_CONTEXT)
        if not 4 <= wanted <= LONGEST_CONTEXT:
            raise PippinError(f"context must be from 4 to {LONGEST_CONTEXT} tokens, not {wanted}.")
        return wanted

    @property
    def stop_tokens(self) -> list[int]:
        settings = getattr(self.model, "generation_config", None) or self.model.config
        found: set[int | None] = set()
        for holder in (settings, self.tokenizer):
            ids = getattr(holder, "eos_token_id", None)
            found.update(ids if isinstance(ids, list | tuple) else [ids])
        return sorted(token for token in found if token is not None)

    @property
    def special_tokens(self) -> dict[str, str]:
        named = self.tokenizer.special_tokens_map if self.tokenizer is not None else {}
        return {name: token for name, token in named.items() if isinstance(token, str)}

    def attachments(self) -> dict[str, bytes]:
        return {} if self.tokenizer is None else tokenizer_files(self.tokenizer)


def tokenizer_files(tokenizer: Any) -> dict[str, bytes]:
    """Empty for a tokenizer that exists only as Python code."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        return {}
    files = {TOKENIZER_FILE: _compact(tokenizer.backend_tokenizer.to_str())}
    if tokenizer.chat_template:
        files[CHAT_TEMPLATE_FILE] = tokenizer.get_chat_template()
    return {name: text.encode() for name, text in files.items()}


def _compact(tokenizer_json: str) -> str:
    """Writes each merge as "a b" where that is unambiguous, which saves an eighth of the file."""
    content = pydantic_core.from_json(tokenizer_json)
    merges = [" ".join(pair) for pair in content["model"].get("merges", ())]
    # Readers of this form skip what looks like the header of a merges file.
    if not merges or any(each.count(" ") != 1 or each.startswith("#version") for each in merges):
        return tokenizer_json
    content["model"]["merges"] = merges
    return pydantic_core.to_json(content).decode()


def _origin(model: transformers.PreTrainedModel) -> Checkpoint | None:
    try:
        return Checkpoint(model.name_or_path) if model.name_or_path else None
    except PippinError:
        return None  # Moved or deleted since. The package then takes token ids.
