"""Calls a package's parts as its contract says: how tokens at a position become logits."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from pippin.errors import PippinError
from pippin.package.interface import Feature
from pippin.package.language_model import (
    MASKED,
    PER_TOKEN,
    Contract,
    EncoderInfo,
    FunctionInfo,
    InputRole,
)
from pippin.runtime import LoadedModel, Observer, State, features

# Bounds the memory that a long prompt's logits and attention scores take.
_CHUNK = 512

Wanted = Literal["all", "last", "none"]
"""Which of a call's tokens need logits."""


class Encoded(NamedTuple):
    """What an encoder made of a source."""

    source: int | None = None
    """That encoder's size of source."""
    values: Mapping[str, Any] = {}


class Driver:
    def __init__(
        self, parts: Sequence[LoadedModel], contracts: Sequence[Contract], context: int
    ) -> None:
        self.parts, self.contracts = parts, contracts
        self._context = context
        self._contract = contracts[0]
        rungs = {each.positions for contract in contracts for each in contract.functions}
        self.ladder = [*sorted(filter(None, rungs)), context]
        """How many positions the functions attend to."""
        self._loaded: dict[tuple[int, str], LoadedModel] = {}

    def source_features(self) -> list[list[Feature]]:
        """The inputs of each encoder, from the smallest."""
        return [self._entry(0, each.name).interface.inputs for each in self._contract.encoders]

    def padded(self, given: Mapping[str, Any]) -> tuple[EncoderInfo, dict[str, torch.Tensor]]:
        """The smallest encoder that takes these inputs, and them as it takes them.

        Where it has a mask, a source is padded on axis 1, and the mask need not be given.
        """
        roles, all_features = self._contract.inputs, self.source_features()
        inputs = {name: features.numbers(value) for name, value in given.items()}
        masks = [each.name for each in all_features[0] if roles[each.name] == "source_mask"]
        first = inputs.get(all_features[0][0].name, torch.empty(0))
        length = first.shape[1] if first.ndim > 1 else 0
        fitting = zip(self._contract.encoders, all_features, strict=True)
        if not (able := [pair for pair in fitting if not masks or pair[0].source >= length]):
            raise PippinError(
                f"The source has a length of {length:,}, and the package takes at most"
                f" {self._contract.encoders[-1].source:,}. Cut it into pieces, or convert again"
                " with a longer one in sizes, as in source=128,2048."
            )
        encoder, _ = able[0]
        inputs = dict.fromkeys(masks, torch.ones(1, length, dtype=torch.long)) | inputs
        for name, x in inputs.items() if masks else ():
            if x.ndim > 1 and x.shape[1] == length:
                inputs[name] = F.pad(x, [0, 0] * (x.ndim - 2) + [0, encoder.source - length])
        return encoder, inputs

    def encode(self, given: Mapping[str, Any], observer: Observer | None) -> Encoded:
        encoder, inputs = self.padded(given)
        return Encoded(encoder.source, self.call(encoder.name, inputs, observer))

    def call(self, function: str, given: Mapping[str, Any], observer: Observer | None) -> Any:
        """The outputs of a function of the first part that has no state."""
        return self._entry(0, function).run(given, None, observer)

    @cached_property
    def per_token(self) -> dict[str, tuple[InputRole, int]]:
        """The role and the last size of each input that has an entry for each token."""
        return {
            feature.name: (role, feature.shape[-1])
            for part, contract in zip(self.parts, self.contracts, strict=True)
            for info in contract.functions
            for feature in part.package.functions[info.name].interface.inputs
            if (role := contract.inputs.get(feature.name)) and role in PER_TOKEN
        }

    def plan(self, ahead: Sequence[int], position: int) -> tuple[int, int]:
        """How many of the waiting tokens the next call takes, and its length with padding.

        `ahead` says for each how many later ones it sees, from which it cannot be parted.
        """
        count, length = self._plan(len(ahead), position)
        while count and ahead[count - 1]:
            count -= 1
        if count:
            return count, length
        count, longest = ahead[0] + 1, max(each.tokens for each in self._contract.functions)
        if count > len(ahead):
            raise PippinError("An image's tokens see each other, so they must be fed together.")
        if count > longest:
            raise PippinError(
                f"This model reads {count} tokens of the prompt at once, and the package takes"
                f" {longest}. Shorten the prompt, or give fewer images."
            )
        length = self._contract.block if count <= self._contract.block else longest
        if position + length > self._context:
            raise PippinError(
                f"The context is full: the package reads an image in a call of {length} tokens."
                " Shorten the text, or convert again with a larger context."
            )
        return count, length

    def _plan(self, waiting: int, position: int) -> tuple[int, int]:
        block = self._contract.block
        if not self._contract.padded:
            return (min(waiting, block, _CHUNK),) * 2
        if waiting == 1 or position + block > self._context:
            return 1, 1
        return min(waiting, block), block

    def run(
        self,
        tokens: Sequence[int],
        length: int,
        position: int,
        states: Sequence[State | None],
        carried: dict[str, Any],
        observer: Observer | None,
        wanted: Wanted,
        reach: int,
        encoded: Encoded,
    ) -> np.ndarray | None:
        """One planned call's logits. `carried` holds the state that is I/O, and is updated.

        Each function takes what it needs from the inputs and from the outputs of earlier ones.
        Attention covers at least `reach` positions.
        """
        values, count = {**encoded.values, **carried}, len(tokens)
        end = max(position + count, reach)
        for number, (contract, state) in enumerate(zip(self.contracts, states, strict=True)):
            for stage in contract.stages:
                if stage == "head" and wanted == "none":
                    break
                is_one_row = stage == "head" and wanted == "last"
                function = contract.cheapest(
                    stage, 1 if is_one_row else length, end, encoded.source
                )
                model = self._entry(number, function.name)
                names = [feature.name for feature in model.interface.inputs]
                for name in contract.inputs.keys() & names - values.keys():
                    role = contract.inputs[name]
                    values[name] = self._input(role, function, tokens, length, position, wanted)
                given = {name: values[name] for name in names if name in values}
                if is_one_row:
                    given = {name: x[:, count - 1 : count] for name, x in given.items()}
                values |= model.run(given, state if model.interface.states else None, observer)
        for contract in self.contracts:
            carried |= {name: values[s.output] for name, s in contract.states.items() if s.output}
        if wanted == "none":
            return None
        rows = slice(None if wanted == "all" else -1, None)
        pieces = [values[name][0, :count][rows] for name in self.contracts[-1].logits]
        return (torch.cat(pieces, dim=-1) if len(pieces) > 1 else pieces[0]).numpy(force=True)

    def _entry(self, part: int, name: str) -> LoadedModel:
        if (part, name) not in self._loaded:
            self._loaded[part, name] = self.parts[part].entry(name)
        return self._loaded[part, name]

    def _input(
        self,
        role: InputRole,
        function: FunctionInfo,
        tokens: Sequence[int],
        length: int,
        position: int,
        wanted: Wanted,
    ) -> Any:
        end = position + length
        match role:
            case "token_ids":
                return np.array([[*tokens, *[tokens[-1]] * (length - len(tokens))]], np.int32)
            case "position":
                return np.array([position], np.int32)
            case "token_count":
                return np.array([len(tokens)], np.int32)
            case "length_mask":
                return np.zeros((1, 1, 1, end + 1), np.float16)
            case "causal_mask" | "causal_rows":
                first = end - 1 if role == "causal_rows" and wanted != "all" else position
                width = (function.positions or self._context) if self._contract.padded else end
                hidden = np.arange(width) > np.arange(first, end)[:, None]
                return np.where(hidden, np.float16(MASKED), np.float16(0))[None, None]
