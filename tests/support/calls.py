"""Tables of small calls, each a test of its own."""

import inspect

import pytest


def each(**calls):
    """Parametrizes `call` with these functions, by name."""
    return pytest.mark.parametrize("call", calls.values(), ids=calls)


def arguments(call, **tensors):
    """The tensors that the parameters of `call` name."""
    return [tensors[name].clone() for name in inspect.signature(call).parameters]
