"""What a language model's package says of itself, and the names in its calling contracts."""

from typing import Literal, get_args

import pydantic

from pippin.options import Layout
from pippin.package.metadata import Section, damaged
from pippin.package.program import Model

InputRole = Literal[
    "token_ids", "position", "token_count", "causal_mask", "causal_rows", "length_mask",
    "source_ids", "source_mask", "features",
    "media_embeddings", "media_mask", "rotary_positions", "last_seen",
]  # fmt: skip
"""`causal_rows` are the last rows of the causal mask, and only their tokens get logits.
A `length_mask` has any values, and is one longer than the text. The second row is an encoder's:
a `source_mask` is 1 for the source and 0 for its padding, and `features` are the model's own.
The third row have an entry for each token: a tower's embedding or zeros, 1 where it has one, its
position on each rotary axis, and the position of the last token that it sees."""
PER_TOKEN: tuple[InputRole, ...] = (
    "media_embeddings",
    "media_mask",
    "rotary_positions",
    "last_seen",
)
Stage = Literal["embed", "layers", "head"]
"""Where the first or the last has no function of its own, `layers` does its work."""

INPUT_IDS = "inputIds"
CAUSAL_MASK = "causalMask"
POSITION = "position"
TOKEN_COUNT = "tokenCount"
EMBEDDINGS = "embeddings"
MEDIA_MASK = "mediaMask"
ROTARY_POSITIONS = "rotaryPositions"
LAST_SEEN = "lastSeen"
SOURCE_IDS = "input_ids"
"""An encoder's inputs have the names that transformers gives them."""
ENCODED = "encoded"
LOGITS = "logits"
"""Where the head is split, the outputs are `logits0`, `logits1` and so on."""
MAIN = "main"
ENCODE = "encode"
PREFILL = "prefill"
PREFILL_BLOCK = "prefill_block"
DECODE = "decode"

MASKED = -3e4
"""What a mask adds to a hidden score. Finite, as -inf gives wrong weights on the Neural Engine."""
LONGEST_CONTEXT = 1 << 20

TOKENIZER_FILE = "tokenizer/tokenizer.json"
CHAT_TEMPLATE_FILE = "tokenizer/chat_template.jinja"


def media_embeddings(number: int) -> str:
    """The name of those that stand for tokens, and then of each that a later layer adds."""
    return f"mediaEmbeddings{number or ''}"


class FunctionInfo(pydantic.BaseModel):
    name: str
    tokens: pydantic.PositiveInt
    """The most that it takes in a call."""
    stage: Stage = "layers"
    positions: pydantic.PositiveInt | None = None
    """Set if it attends only to the start of the context, to how many positions that has."""
    source: pydantic.PositiveInt | None = None
    """Set if it takes an encoder's outputs, to that encoder's `source`."""
    bidirectional: bool = False
    """Whether it is only for a run of tokens that see each other, too long for the others."""


class EncoderInfo(pydantic.BaseModel):
    name: str
    source: pydantic.PositiveInt
    """The longest source that it takes, in tokens, frames or samples."""


class StateInfo(pydantic.BaseModel):
    kind: Literal["positional", "recurrent"]
    """Padding and rewinding would corrupt a recurrent state."""
    window: pydantic.PositiveInt | None = None
    """Set if a positional state has ring buffers, to their shortest window."""
    slack: pydantic.NonNegativeInt | None = None
    """How many more positions a ring holds: once it is full, how far it can be rewound."""
    output: str | None = None
    """Set if it is no Core ML state but an input, to the output that gives its next value."""


class Contract(pydantic.BaseModel):
    """How one part is called."""

    functions: list[FunctionInfo] = pydantic.Field(min_length=1)
    padded: bool
    """Whether each function takes exactly its `tokens`, and a mask over all of its `positions`."""
    inputs: dict[str, InputRole]
    """Other inputs are states, or the outputs of an encoder or of earlier parts."""
    logits: list[str]
    """The outputs to join, in order. Only the last part has any."""
    states: dict[str, StateInfo]
    encoders: list[EncoderInfo] = []
    """From the smallest source to the largest. Only the first part has any."""

    @property
    def block(self) -> int:
        """The most tokens in an ordinary call."""
        return max((each.tokens for each in self.functions if not each.bidirectional), default=1)

    @property
    def stages(self) -> list[Stage]:
        """Those that have functions, in the order that they run."""
        return [x for x in get_args(Stage) if any(each.stage == x for each in self.functions)]

    def cheapest(self, stage: Stage, tokens: int, end: int, source: int | None) -> FunctionInfo:
        """The function for this many tokens, of a text that then has `end`."""
        able = [
            each
            for each in self.functions
            if each.stage == stage and each.tokens >= tokens and (each.positions or end) >= end
            if each.source in (None, source)
        ]
        if not able:
            raise damaged(f"no {stage} function takes {tokens} tokens of a text of {end}")
        return min(able, key=lambda each: (each.tokens, each.positions or LONGEST_CONTEXT))


class Vocabulary(pydantic.BaseModel):
    vocabulary: pydantic.PositiveInt
    stop_tokens: list[int]
    special_tokens: dict[str, str]
    """What a chat template may refer to, such as `bos_token`."""
    start_tokens: list[int] = []
    """What an encoder-decoder's text begins with."""
    source_vocabulary: pydantic.PositiveInt | None = None
    """Set if its encoder reads tokens, to how many it knows."""


class LanguageModel(Section, Vocabulary):
    key = "language_model"

    layout: Layout
    context: int = pydantic.Field(gt=0, le=LONGEST_CONTEXT)
    """The most tokens in a text."""
    part: pydantic.PositiveInt = 1
    parts: pydantic.PositiveInt = 1
    contract: Contract | None = None
    """Metadata format 1 has none."""

    def contract_of(self, model: Model) -> Contract:
        """The contract, checked against the model that it describes."""
        contract = self.contract or self._contract_of_format_1(model)
        for info in contract.functions:
            if info.name not in model.functions:
                raise damaged(f"there is no function {info.name}")
            interface = model.functions[info.name].interface
            named: set[str | None] = set()
            if info.stage == contract.stages[-1]:
                named.update(contract.logits)
            if info.stage == "layers":
                named.update(contract.states, (s.output for s in contract.states.values()))
            features = (*interface.inputs, *interface.outputs, *interface.states)
            if missing := named - {None, *(feature.name for feature in features)}:
                raise damaged(f"{info.name} has no {min(map(str, missing))}")
            if undescribed := [s.name for s in interface.states if s.name not in contract.states]:
                raise damaged(f"the state {undescribed[0]} has no kind")
        for encoder in contract.encoders:
            if encoder.name not in model.functions:
                raise damaged(f"there is no function {encoder.name}")
            if any(x.name not in contract.inputs for x in model.functions[encoder.name].inputs):
                raise damaged(f"an input of {encoder.name} has no role")
        if self.part == self.parts and not contract.logits:
            raise damaged("it names no logits")
        return contract

    def _contract_of_format_1(self, model: Model) -> Contract:
        """There the layout implies it, and all state is positional."""
        padded = self.layout == "ane"
        interface = model.functions[model.default_function].interface
        inputs: dict[str, InputRole] = {INPUT_IDS: "token_ids", POSITION: "position"}
        inputs[CAUSAL_MASK] = "length_mask" if self.layout == "swift" else "causal_mask"
        tokens = {PREFILL: min(64, self.context), DECODE: 1} if padded else {MAIN: self.context}
        return Contract(
            functions=[FunctionInfo(name=name, tokens=most) for name, most in tokens.items()],
            padded=padded,
            inputs=inputs,
            logits=[output.name for output in interface.outputs if self.part == self.parts],
            states={state.name: StateInfo(kind="positional") for state in interface.states},
        )
