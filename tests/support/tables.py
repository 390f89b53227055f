"""Many small expressions of the same inputs, checked through one export."""

import inspect

import pytest

from tests.support.compare import assert_converts


def joined(expressions):
    """One function with every expression's result. They all name their parameters alike."""

    def function(*args):
        return {name: expression(*args) for name, expression in expressions.items()}

    function.__signature__ = inspect.signature(next(iter(expressions.values())))
    return function


def assert_all_convert(expressions, *args, **options):
    """`assert_converts` for a dict of named functions. A failure names the ones at fault."""
    try:
        return assert_converts(joined(expressions), *args, **options)
    except Exception:
        faults = []
        for name, expression in expressions.items():
            try:
                assert_converts(expression, *args, **options)
            except Exception as error:
                faults.append(f"{name}: {type(error).__name__}: {str(error)[:400]}")
        if faults:
            pytest.fail("\n".join(faults), pytrace=False)
        raise
