"""Calls a package's parts as its contract says: how tokens at a position become logits."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from pippin.package.language_model import MASKED, Contract, InputRole
from pippin.runtime import LoadedModel, Observer, State

# Bounds the memory that a long prompt's logits and attention scores take.
_CHUNK = 512


class Driver:
    def __init__(
        self, parts: Sequence[LoadedModel], contracts: Sequence[Contract], context: int
    ) -> None:
        self.parts, self.contracts = parts, contracts
        self._context = context
        self._contract = contracts[0]
        self._roles = {name: role for each in contracts for name, role in each.inputs.items()}
        self._loaded: dict[str, list[LoadedModel]] = {}

    def plan(self, waiting: int, position: int) -> tuple[int, int]:
        """How many of the waiting tokens the next call takes, and its length with padding."""
        block = self._contract.prefill.tokens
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
    ) -> np.ndarray:
        """One planned call's logits. `carried` holds the state that is I/O, and is updated.

        Each part takes what it needs from the inputs and from the outputs of earlier parts.
        """
        values = carried | {
            name: self._input(role, tokens, length, position) for name, role in self._roles.items()
        }
        function = self._contract.decode if length == 1 else self._contract.prefill
        for part, state in zip(self._entries(function.name), states, strict=True):
            wanted = {feature.name for feature in part.interface.inputs}
            values |= part.run({k: v for k, v in values.items() if k in wanted}, state, observer)
        for contract in self.contracts:
            carried |= {name: values[s.output] for name, s in contract.states.items() if s.output}
        pieces = [values[name][0, : len(tokens)] for name in self.contracts[-1].logits]
        return (torch.cat(pieces, dim=-1) if len(pieces) > 1 else pieces[0]).numpy(force=True)

    def _entries(self, name: str) -> Sequence[LoadedModel]:
        if len(self.parts[0].package.functions) == 1:
            return self.parts
        if name not in self._loaded:
            self._loaded[name] = [part.entry(name) for part in self.parts]
        return self._loaded[name]

    def _input(self, role: InputRole, tokens: Sequence[int], length: int, position: int) -> Any:
        match role:
            case "token_ids":
                return np.array([[*tokens, *[tokens[-1]] * (length - len(tokens))]], np.int32)
            case "position":
                return np.array([position], np.int32)
            case "token_count":
                return np.array([len(tokens)], np.int32)
            case "length_mask":
                return np.zeros((1, 1, 1, position + length + 1), np.float16)
            case "causal_mask":
                width = self._context if self._contract.padded else position + length
                hidden = np.arange(width) > np.arange(position, position + length)[:, None]
                return np.where(hidden, np.float16(MASKED), np.float16(0))[None, None]
