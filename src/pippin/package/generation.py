"""How a checkpoint wants its tokens chosen, under the names of transformers' `GenerationConfig`."""

from typing import Annotated

import pydantic
from pydantic import NonNegativeInt

from pippin.package.metadata import Section
from pippin.package.program import Model

Factor = Annotated[float, pydantic.Field(gt=0, allow_inf_nan=False)]
_Phrase = Annotated[list[NonNegativeInt], pydantic.Field(min_length=1)]


class GenerationSettings(Section):
    key = "generation"
    model_config = pydantic.ConfigDict(ser_json_inf_nan="constants")

    sequence_bias: list[tuple[_Phrase, float]] = []
    encoder_repetition_penalty: Factor = 1
    repetition_penalty: Factor = 1
    no_repeat_ngram_size: NonNegativeInt = 0
    encoder_no_repeat_ngram_size: NonNegativeInt = 0
    bad_words_ids: list[_Phrase] = []
    min_length: NonNegativeInt = 0
    min_new_tokens: NonNegativeInt | None = None
    forced_bos_token_id: NonNegativeInt | None = None
    forced_eos_token_id: NonNegativeInt | list[NonNegativeInt] = []
    exponential_decay_length_penalty: tuple[int, Factor] | None = None
    suppress_tokens: list[int] = []
    begin_suppress_tokens: list[int] = []
    stop_strings: str | list[str] = []
    """Unlike the option `stop`, these stay in the text."""

    def store(self, model: Model) -> None:
        if self != GenerationSettings():
            super().store(model)
