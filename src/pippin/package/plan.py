"""The plan of a partitioned package: its Core ML segments, and the PyTorch calls between them."""

from collections.abc import Iterator
from typing import Annotated, Literal, Self

import pydantic
from typing_extensions import TypeAliasType

from pippin.package.interface import Interface
from pippin.package.metadata import Section


class Value(pydantic.BaseModel):
    """A tensor as PyTorch has it, or a number. It crosses a feature as a signature's leaf does."""

    dtype: str
    shape: list[pydantic.NonNegativeInt | None] | None
    """None for a number. A size that varies is None too."""

    def __str__(self) -> str:
        if self.shape is None:
            return f"{self.dtype} number"
        return f"{self.dtype} [{', '.join('?' if n is None else str(n) for n in self.shape)}]"


class Named(pydantic.BaseModel):
    """An argument that JSON has no form for: a value of the route, or a constant by its text."""

    kind: Literal["value", "torch", "device", "float", "complex"]
    """The kind "torch" is for a dtype, layout or memory format."""
    name: str


Argument = TypeAliasType("Argument", "bool | int | float | str | Named | list[Argument] | None")


class Call(pydantic.BaseModel):
    op: str
    """Such as "aten.linalg_svd.default", or "operator.add" for numbers."""
    args: list[Argument]
    kwargs: dict[str, Argument]
    results: list[str | None]
    """None for a result that nothing uses."""
    reason: str = ""
    """Why it is not in Core ML."""
    place: str = ""

    def __str__(self) -> str:
        named = (f"{key}={_text(item)}" for key, item in self.kwargs.items())
        arguments = ", ".join([*map(_text, self.args), *named])
        return f"{', '.join(name or '_' for name in self.results)} = {self.op}({arguments})"

    def reads(self) -> Iterator[str]:
        return _values_in([*self.args, *self.kwargs.values()])


class Gap(pydantic.BaseModel):
    """Calls that run on the CPU, in order."""

    kind: Literal["gap"] = "gap"
    inputs: list[str]
    outputs: list[str]
    calls: list[Call]


class Segment(pydantic.BaseModel):
    """A function of the package. Its features are named after the values that they carry."""

    kind: Literal["segment"] = "segment"
    function: str
    inputs: list[str]
    outputs: list[str]


class Route(pydantic.BaseModel):
    """How one entry point, at one choice of sizes, is computed."""

    interface: Interface
    """Of the whole. Its states are those that the caller keeps, since no one segment can."""
    values: dict[str, Value]
    constants: dict[str, str]
    """The attachment that holds each one's bytes. For a state, that is its first value."""
    steps: list[Annotated[Segment | Gap, pydantic.Field(discriminator="kind")]]
    results: dict[str, str]
    """The value that each output, and each state, then takes."""

    def calls(self) -> Iterator[Call]:
        return (call for step in self.steps if isinstance(step, Gap) for call in step.calls)

    @pydantic.model_validator(mode="after")
    def _makes_values_before_use(self) -> Self:
        interface = self.interface
        made: set[str] = set()

        def use(reads: Iterator[str] | list[str], makes: list[str]) -> None:
            if early := set(reads) - made:
                raise ValueError(f"{min(early)!r} is used before it is made")
            if untyped := set(makes) - self.values.keys():
                raise ValueError(f"{min(untyped)!r} has no type")
            made.update(makes)

        use([], [*self.constants, *(each.name for each in (*interface.inputs, *interface.states))])
        for step in self.steps:
            for call in step.calls if isinstance(step, Gap) else ():
                use(call.reads(), [name for name in call.results if name is not None])
            use([*step.inputs, *(step.outputs if isinstance(step, Gap) else ())], step.outputs)
        use(list(self.results.values()), [])
        if self.results.keys() != {each.name for each in (*interface.outputs, *interface.states)}:
            raise ValueError("the results are not the outputs and states")
        return self


class Plan(Section):
    key = "plan"
    routes: dict[str, Route] = pydantic.Field(min_length=1)
    """Named as functions are. The first is the default."""


def _text(argument: Argument) -> str:
    if isinstance(argument, list):
        return f"[{', '.join(map(_text, argument))}]"
    return argument.name if isinstance(argument, Named) else repr(argument)


def _values_in(arguments: list[Argument]) -> Iterator[str]:
    for argument in arguments:
        if isinstance(argument, list):
            yield from _values_in(argument)
        elif isinstance(argument, Named) and argument.kind == "value":
            yield argument.name
