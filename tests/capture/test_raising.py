"""Code that raises for some data becomes a check, unless the model catches what it raises."""

import contextlib

import pytest
import torch

import pippin
from tests.support.compare import assert_converts

X = torch.tensor([1.0, 2.0])
# Made from text, because pytest rewrites the asserts of this file.
exec(compile("def asserts(x):\n    assert x.sum().item() > 0", "model.py", "exec"), _made := {})


def raises(x):
    if x.sum() < 0:
        raise ValueError(f"{x} is negative")


RAISERS = {
    "raise": raises,
    "assert": _made["asserts"],
    "check": lambda x: torch._check(x.sum().item() > 0),
    "assert on tensor": lambda x: torch._assert(x.sum() > 0, "negative"),
    "index": lambda x: torch.arange(4.0)[x.long()],
    "cholesky": lambda x: torch.linalg.cholesky(x.diag()),
    "empty": lambda x: x[x > 0][0],
}


def by_except(step, x):
    try:
        step(x)
    except Exception:
        return -x
    return x * 2


def by_suppress(step, x):
    with contextlib.suppress(Exception):
        step(x)
        return x * 2
    return -x


def by_finally(step, x):
    result = -x
    try:
        step(x)
        result = x * 2
    finally:
        return result  # noqa: B012


def by_decorator(step, x):
    @contextlib.contextmanager
    def ignoring():
        with contextlib.suppress(Exception):
            yield

    return x * 2 if ignoring()(lambda: [step(x)])() else -x


def only_when_long(step, x):
    try:
        step(x)
    except Exception:
        if x.shape[0] < 5:
            raise
        return -x
    return x * 2


@pytest.mark.parametrize("step", RAISERS.values(), ids=RAISERS)
@pytest.mark.parametrize("catches", [by_except, by_suppress, by_finally, by_decorator])
def test_what_the_model_catches_is_refused(catches, step):
    (refusal,) = pippin.explain(lambda x: catches(step, x), X)
    assert refusal.code == "data-dependent"


def test_a_handler_that_depends_on_a_size():
    flexible = ({0: torch.export.Dim("n", max=8)},)
    assert pippin.explain(lambda x: only_when_long(raises, x), X, dynamic_shapes=flexible)


def test_python_itself_catches_too():
    class Lazy:
        def __init__(self, x):
            self.x = x

        @property
        def positive(self):
            if self.x.sum() < 0:
                raise AttributeError
            return self.x

    (refusal,) = pippin.explain(lambda x: getattr(Lazy(x), "positive", -x) * 2, X)
    assert "catches" in refusal.reason


@pytest.mark.parametrize(
    "step", [lambda x: bool(x.sum().item() > 0), lambda x: range(x.argmax()), torch.Tensor.numpy]
)
def test_a_handler_does_not_hide_what_tracing_cannot_follow(step):
    assert pippin.explain(lambda x: by_except(step, x), X)


def lets_it_out(step, x):
    with torch.no_grad():
        try:
            step(x)
        except KeyError:
            return -x
        except Exception as error:
            raise OSError from error
        finally:
            x = x * 2
    return x


@pytest.mark.parametrize("name", ["raise", "assert", "check", "assert on tensor"])
def test_what_leaves_the_model_is_a_check(name, tmp_path):
    pippin.convert(lambda x: lets_it_out(RAISERS[name], x), X, path=tmp_path / "m", verify=False)
    model = pippin.load(tmp_path / "m.mlpackage")
    assert torch.equal(model(X), X * 2)
    assert model(-X).isnan().all()


def test_a_handler_around_what_cannot_raise():
    assert_converts(lambda x: by_except(lambda x: x[torch.tensor([1, 0])][x > 0], x), X)
