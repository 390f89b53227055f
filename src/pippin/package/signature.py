"""How a PyTorch call maps onto a function's features, so that a package can be called alike."""

from collections.abc import Iterator
from typing import Annotated, Literal

import pydantic

from pippin.package.metadata import Section


class Pixels(pydantic.BaseModel):
    """How an image's pixels become the module's tensor: `pixel * scale + bias`, by channel."""

    scale: list[pydantic.FiniteFloat] = pydantic.Field(min_length=1, max_length=3)
    bias: list[pydantic.FiniteFloat] = pydantic.Field(min_length=1, max_length=3)
    is_clipped: bool = False
    """Whether this is an output that the package clips to 0..255."""


class Leaf(pydantic.BaseModel):
    """A tensor or a number, carried by one feature.

    A rank-0 tensor or a number travels with shape (1,), a bool as a float that is 0 or 1, and a
    complex tensor with a last axis of two: real, imaginary.
    """

    kind: Literal["tensor", "number"] = "tensor"
    feature: str
    dtype: str
    """PyTorch's name for it, such as "int64"."""
    rank: int
    pixels: Pixels | None = None


class Fixed(pydantic.BaseModel):
    """A plain value that was built into the program. An argument must have it, or be left out."""

    model_config = pydantic.ConfigDict(ser_json_inf_nan="constants")

    kind: Literal["fixed"] = "fixed"
    value: bool | int | float | str | None
    is_dropped: bool = False
    """Whether it stands for a result that the package does not give."""


class Branch(pydantic.BaseModel):
    """A container. A record stands for a dataclass, named tuple or model output."""

    kind: Literal["tuple", "list", "dict", "record"]
    keys: list[str | int]
    children: list["Tree"]
    named_tuple: bool = False
    """Whether a record also unpacks as a tuple."""


Tree = Annotated[Leaf | Fixed | Branch, pydantic.Field(discriminator="kind")]


class Signature(pydantic.BaseModel):
    parameters: list[str]
    """The names that positional arguments take, in order."""
    arguments: dict[str, Tree]
    result: Tree
    draws_noise: bool = False


class Signatures(Section):
    key = "signatures"
    functions: dict[str, Signature]


def ends(*trees: Tree) -> list[Tree]:
    """Leaves and fixed values alike, in the order of PyTorch's own flattening."""
    groups = (ends(*tree.children) if isinstance(tree, Branch) else [tree] for tree in trees)
    return [end for group in groups for end in group]


def leaves(tree: Tree) -> Iterator[Leaf]:
    if isinstance(tree, Leaf):
        yield tree
    elif isinstance(tree, Branch):
        for child in tree.children:
            yield from leaves(child)
