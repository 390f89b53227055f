"""The recipe for a CTC model, such as wav2vec2: from samples to the logits of each frame."""

from typing import Any

import torch
from torch import Tensor, nn

from pippin.errors import PippinError
from pippin.package.speech import Ctc
from pippin.recipes.front_ends import FrontEnd

# Samples. A multiple of every usual frame, from 10 to 160 ms.
_STEP = 7680


class SamplesToLogits(nn.Module):
    def __init__(self, front_end: FrontEnd, model: nn.Module) -> None:
        super().__init__()
        self.front_end, self.model = front_end, model
        self.eval()

    def forward(self, audio: Tensor) -> dict[str, Tensor]:
        return {"logits": self.model(**self.front_end(audio)).logits}


def ctc_section(module: SamplesToLogits, tokenizer: Any) -> Ctc:
    # Two lengths, since convolutions lose some frames at the ends.
    rate = module.front_end.rate
    with torch.no_grad():
        short, long = (module(torch.zeros(1, n))["logits"] for n in (rate // 4, rate // 4 + _STEP))
    frame = _STEP // (long.shape[1] - short.shape[1])
    return Ctc(pieces=_pieces(tokenizer, long.shape[-1]), frame=frame)


def _pieces(tokenizer: Any, count: int) -> list[str]:
    """What each class adds to a text, by the tokenizer's own decoding."""
    blank = tokenizer.pad_token_id

    def decoded(*ids: int) -> str:
        apart = [each for number in ids for each in (number, blank)]
        return tokenizer.decode(apart, clean_up_tokenization_spaces=False)

    letters = (number for number in range(count) if decoded(number).isalpha())
    if blank is None or (letter := next(letters, None)) is None:
        raise PippinError(
            f"{type(tokenizer).__name__} is no tokenizer for CTC, which has letters and a padding"
            " token for the blank. Pass the model's own as tokenizer=."
        )
    # Between letters, as spaces at the ends are dropped.
    head = decoded(letter)
    tail = decoded(letter, letter).removeprefix(head)
    return [decoded(letter, n, letter).removeprefix(head).removesuffix(tail) for n in range(count)]
