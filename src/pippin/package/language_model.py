"""What a language model's package says of itself, and the names in its calling contracts."""

from typing import Literal

import pydantic

from pippin.options import Layout
from pippin.package.metadata import Section, damaged
from pippin.package.program import Model

InputRole = Literal["token_ids", "position", "token_count", "causal_mask", "length_mask"]
"""A `length_mask` has any values, and is one longer than the text."""

INPUT_IDS = "inputIds"
CAUSAL_MASK = "causalMask"
POSITION = "position"
TOKEN_COUNT = "tokenCount"
LOGITS = "logits"
"""Where the head is split, the outputs are `logits0`, `logits1` and so on."""
MAIN = "main"
PREFILL = "prefill"
DECODE = "decode"

MASKED = -3e4
"""What a mask adds to a hidden score. Finite, as -inf gives wrong weights on the Neural Engine."""
LONGEST_CONTEXT = 1 << 20

TOKENIZER_FILE = "tokenizer/tokenizer.json"
CHAT_TEMPLATE_FILE = "tokenizer/chat_template.jinja"


class FunctionInfo(pydantic.BaseModel):
    name: str
    tokens: pydantic.PositiveInt
    """The most that it takes in a call."""


class StateInfo(pydantic.BaseModel):
    kind: Literal["positional", "recurrent", "written_once"]
    """Padding and rewinding would corrupt a recurrent state, and do not touch one written once."""
    window: pydantic.PositiveInt | None = None
    """Set if a positional state has ring buffers, to their shortest window."""
    slack: pydantic.NonNegativeInt | None = None
    """How many more positions a ring holds: once it is full, how far it can be rewound."""
    output: str | None = None
    """Set if it is no Core ML state but an input, to the output that gives its next value."""


class Contract(pydantic.BaseModel):
    """How one part is called."""

    prefill: FunctionInfo
    decode: FunctionInfo
    padded: bool
    """Whether each function takes exactly its `tokens`, and a mask over the whole context."""
    inputs: dict[str, InputRole]
    """Other inputs are states, or the outputs of earlier parts."""
    logits: list[str]
    """The outputs to join, in order. Only the last part has any."""
    states: dict[str, StateInfo]


class Vocabulary(pydantic.BaseModel):
    vocabulary: pydantic.PositiveInt
    stop_tokens: list[int]
    special_tokens: dict[str, str]
    """What a chat template may refer to, such as `bos_token`."""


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
        for info in (contract.prefill, contract.decode):
            if info.name not in model.functions:
                raise damaged(f"there is no function {info.name}")
            interface = model.functions[info.name].interface
            named = {
                *contract.logits,
                *contract.states,
                *(s.output for s in contract.states.values()),
            }
            features = (*interface.inputs, *interface.outputs, *interface.states)
            if missing := named - {None, *(feature.name for feature in features)}:
                raise damaged(f"{info.name} has no {min(map(str, missing))}")
            if undescribed := [s.name for s in interface.states if s.name not in contract.states]:
                raise damaged(f"the state {undescribed[0]} has no kind")
        if self.part == self.parts and not contract.logits:
            raise damaged("it names no logits")
        return contract

    def _contract_of_format_1(self, model: Model) -> Contract:
        """There the layout implies it, and all state is positional."""
        padded = self.layout == "ane"
        interface = model.functions[model.default_function].interface
        inputs: dict[str, InputRole] = {INPUT_IDS: "token_ids", POSITION: "position"}
        inputs[CAUSAL_MASK] = "length_mask" if self.layout == "swift" else "causal_mask"
        block = min(64, self.context) if padded else self.context
        return Contract(
            prefill=FunctionInfo(name=PREFILL if padded else MAIN, tokens=block),
            decode=FunctionInfo(name=DECODE if padded else MAIN, tokens=1),
            padded=padded,
            inputs=inputs,
            logits=[output.name for output in interface.outputs if self.part == self.parts],
            states={state.name: StateInfo(kind="positional") for state in interface.states},
        )
