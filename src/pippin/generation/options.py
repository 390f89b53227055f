"""The options of one reply: the package's own settings, and over them the caller's."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

import pydantic
from pydantic import BeforeValidator, NonNegativeInt

from pippin.errors import PippinError, explain_invalid
from pippin.package.generation import GenerationSettings

Length = int | Literal["auto"] | None
"""The most new tokens. "auto" is the checkpoint's limit, and None is no limit."""
USUAL_LENGTH = 64

_as_list = BeforeValidator(lambda given: given if isinstance(given, list | tuple) else [given])
_Callables = Annotated[list[Callable[..., Any]], _as_list]


class Options(GenerationSettings):
    seed: NonNegativeInt | None = None
    stop: str | list[str] = []
    skip_special_tokens: bool = True
    logits_processor: _Callables = []
    prefix_allowed_tokens_fn: Callable[..., Any] | None = None
    stopping_criteria: _Callables = []

    _usual: int | None = None
    _given: frozenset[str] = frozenset()

    @classmethod
    def of(
        cls, settings: GenerationSettings, usual: int | None = USUAL_LENGTH, /, **given: Any
    ) -> "Options":
        """`usual` is the most new tokens where neither the caller nor the checkpoint says.

        An option that is None is not given, but for `max_new_tokens`, which is a `Length`.
        """
        if unknown := sorted(given.keys() - cls.model_fields.keys()):
            raise unknown_option(unknown[0])
        length = given.pop("max_new_tokens", "auto")
        given = {name: value for name, value in given.items() if value is not None}
        implied: dict[str, Any] = {}
        if length != "auto" or "max_length" in given:
            implied = {"max_new_tokens": None if length == "auto" else length, "max_length": None}
            usual = None
        if "temperature" in given and "do_sample" not in given and not settings.do_sample:
            implied |= {"do_sample": True, "top_k": 0, "top_p": 1}
        try:
            options = cls(**dict(settings) | implied | given)
        except pydantic.ValidationError as error:
            raise PippinError(explain_invalid(error)) from None
        options._usual, options._given = usual, frozenset(given)
        return options

    def limit(self, prompt_tokens: int) -> int | None:
        """The most new tokens after a prompt of this length."""
        if self.max_new_tokens is not None:
            return self.max_new_tokens
        if self.max_length and self.max_length > prompt_tokens:
            return self.max_length - prompt_tokens
        if "max_length" in self._given:
            raise PippinError(
                f"max_length is {self.max_length}, and counts the prompt's {prompt_tokens} tokens."
                " Raise it, or give max_new_tokens instead."
            )
        return self._usual


def split_options(given: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The options for choosing tokens, and the rest, which are the chat template's variables."""
    variables = {name: v for name, v in given.items() if name not in Options.model_fields}
    options = {name: v for name, v in given.items() if name not in variables}
    return options, {name: value for name, value in variables.items() if value is not None}


def unknown_option(name: str) -> PippinError:
    return PippinError(
        f"There is no generation option {name}. The options are"
        f" {', '.join(sorted(Options.model_fields))}, and with chat, the template's variables."
    )
