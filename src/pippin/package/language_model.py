"""What a language model's package says of itself, and the names in its calling contracts."""

from typing import Literal

import pydantic

from pippin.package.metadata import Section

Layout = Literal["gpu", "swift", "ane"]

INPUT_IDS = "inputIds"
CAUSAL_MASK = "causalMask"
POSITION = "position"
LOGITS = "logits"
"""Where the head is split, the outputs are `logits0`, `logits1` and so on."""
PREFILL = "prefill"
DECODE = "decode"

MASKED = -3e4
"""What a mask adds to a hidden score. Finite, as -inf gives wrong weights on the Neural Engine."""
LONGEST_CONTEXT = 1 << 20

TOKENIZER_FILE = "tokenizer/tokenizer.json"
CHAT_TEMPLATE_FILE = "tokenizer/chat_template.jinja"


class LanguageModel(Section):
    key = "language_model"

    layout: Layout
    context: int = pydantic.Field(gt=0, le=LONGEST_CONTEXT)
    """The most tokens that the state holds."""
    vocabulary: pydantic.PositiveInt
    stop_tokens: list[int]
    special_tokens: dict[str, str]
    """What a chat template may refer to, such as `bos_token`."""
    part: pydantic.PositiveInt = 1
    parts: pydantic.PositiveInt = 1
