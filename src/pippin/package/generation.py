"""How a checkpoint wants its tokens chosen, under the names of transformers' `GenerationConfig`."""

from typing import Annotated, Literal

import pydantic
from pydantic import Field, FiniteFloat, NonNegativeInt, PositiveInt

from pippin.package.metadata import Section

Factor = Annotated[float, Field(gt=0, allow_inf_nan=False)]
_Share = Annotated[float, Field(gt=0, le=1)]
_Cutoff = Annotated[float, Field(ge=0, le=1)]
_Phrase = Annotated[list[NonNegativeInt], Field(min_length=1)]
# Each beam has a cache of its own.
_MOST_BEAMS = 64


class GenerationSettings(Section):
    key = "generation"
    model_config = pydantic.ConfigDict(ser_json_inf_nan="constants")

    max_new_tokens: NonNegativeInt | None = None
    max_length: PositiveInt | None = None
    """Like `min_length`, it counts the prompt."""
    min_new_tokens: NonNegativeInt | None = None
    min_length: NonNegativeInt = 0
    stop_strings: str | list[str] = []
    """Unlike the option `stop`, these stay in the text."""

    num_beams: int = Field(default=1, ge=1, le=_MOST_BEAMS)
    length_penalty: FiniteFloat = 1
    early_stopping: bool | Literal["never"] = False

    do_sample: bool = False
    temperature: float = Field(default=1, ge=0, allow_inf_nan=False)
    top_k: NonNegativeInt = 50
    top_p: _Share = 1
    top_h: _Share | None = None
    min_p: _Cutoff | None = None
    typical_p: _Share = 1
    epsilon_cutoff: _Cutoff = 0
    eta_cutoff: _Cutoff = 0

    sequence_bias: list[tuple[_Phrase, float]] = []
    encoder_repetition_penalty: Factor = 1
    repetition_penalty: Factor = 1
    no_repeat_ngram_size: NonNegativeInt = 0
    encoder_no_repeat_ngram_size: NonNegativeInt = 0
    bad_words_ids: list[_Phrase] = []
    forced_bos_token_id: NonNegativeInt | None = None
    forced_eos_token_id: NonNegativeInt | list[NonNegativeInt] = []
    exponential_decay_length_penalty: tuple[int, Factor] | None = None
    suppress_tokens: list[int] = []
    begin_suppress_tokens: list[int] = []
    renormalize_logits: bool = False

    @property
    def samples(self) -> bool:
        return self.do_sample and self.temperature > 0
