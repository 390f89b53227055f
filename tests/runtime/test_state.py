"""State, threads and functions that share them."""

from concurrent.futures import ThreadPoolExecutor
from random import Random

import numpy as np
import pytest

import pippin
from pippin import PippinError
from pippin.package.program import Model
from pippin.package.types import Target
from pippin.package.writer import write
from pippin.runtime import from_model
from pippin.runtime.lifetimes import plan_updates
from tests.support.sketch import Sketch


def accumulator(size):
    """Adds the sum of x to the state, and returns twice the total."""
    sketch = Sketch()
    state = sketch.state("fp16[1]")
    total = sketch.reduce_sum("fp16[1]", x=sketch.input(f"fp16[{size}]", "x"), keep_dims=True)
    sketch.write_state(
        input=state,
        data=sketch.add("fp16[1]", x=sketch.read_state("fp16[1]", input=state), y=total),
    )
    result = sketch.mul("fp16[1]", x=sketch.read_state("fp16[1]", input=state), y=2.0)
    result.name = "twice"
    return sketch.returning(result).functions["main"]


@pytest.fixture
def model(tmp_path):
    functions = {"add__1": accumulator(1), "add__2": accumulator(2), "bulk": accumulator(3)}
    write(Model(Target.IOS18, functions, "add__1"), tmp_path / "sum.mlpackage")
    return pippin.load(tmp_path / "sum.mlpackage")


def test_a_state_is_read_written_and_shared_between_functions(model):
    state = model.make_state()
    assert model.predict({"x": [1]}, state)["twice"] == 2
    assert model.entry("bulk").predict({"x": [1, 1, 1]}, state)["twice"] == 8
    state.read_state("state0")[:] = 0
    assert state.read_state("state0") == 4
    state.write_state("state0", np.array([10.0]))
    assert model.predict({"x": [1]}, state)["twice"] == 22
    assert model.predict({"x": [1]}, model.make_state())["twice"] == 2


def test_calls_pick_a_size_and_keep_their_state(model):
    assert [model([1]), model([1, 1]), model.entry("bulk")([1, 1, 1])] == [2, 6, 12]
    model.reset_state()
    assert model([1]) == 2


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda model: model([1, 1, 1]), r"\(3,\).* not listed.*\(1,\).*\(2,\)"),
        (
            lambda model: model.entry("add__2")([1]),
            r"has shape \(1,\), and the package takes \(2,\)",
        ),
        (lambda model: model.entry("bulc"), r"has \['add', 'bulk'\]. Did you mean 'bulk'"),
        (lambda model: model.predict({"x": [1]}), "'state0'.* given none.*make_state"),
        (lambda model: model.make_state().read_state("state"), "Did you mean 'state0'"),
        (lambda model: model.make_state().write_state("state0", [1, 2]), r"given \(2,\)"),
    ],
)
def test_mistakes_are_explained(model, action, message):
    with pytest.raises(PippinError, match=message):
        action(model)


def test_each_thread_has_its_own_state(model):
    def count(step):
        model.reset_state()
        return [model([step]).item() for _ in range(100)]

    with ThreadPoolExecutor(4) as pool:
        counts = list(pool.map(count, [1, 2, 3, 4]))
    assert counts == [[2 * step * n for n in range(1, 101)] for step in (1, 2, 3, 4)]


class Cache:
    """A program that reads a state of four values, and replaces the first two."""

    def __init__(self):
        self.sketch = Sketch()
        self.state = self.sketch.state("fp16[4]")
        self.x = self.sketch.input("fp16[2]")
        self.old = self.read()

    def read(self):
        return self.sketch.read_state("fp16[4]", input=self.state)

    def part(self, whole, begin=0):
        return self.sketch.slice_by_size("fp16[2]", x=whole, begin=[begin], size=[2])

    def update(self, values, write=True):
        new = self.sketch.slice_update("fp16[4]", x=self.old, update=values, begin=[0], end=[2])
        if write:
            self.sketch.write_state(input=self.state, data=new)
        return new

    def run(self, result):
        """Whether the update was in place, the result and the state, starting from 1, 2, 3, 4."""
        model = from_model(self.sketch.returning(result))
        model.state.write_state("state0", [1, 2, 3, 4])
        output = model([8, 9])
        left = model.state.read_state("state0").tolist()
        model([0, 0])  # An earlier result must not change with the state.
        return bool(plan_updates(self.sketch.function.block).in_place), output.tolist(), left


def test_a_cache_is_updated_in_place():
    cache = Cache()
    cache.update(cache.x)
    assert cache.run(cache.read()) == (True, [8, 9, 3, 4], [8, 9, 3, 4])


def test_a_view_of_the_old_state_keeps_its_values():
    cache = Cache()
    view = cache.part(cache.old)
    cache.update(cache.x)
    assert cache.run(view) == (True, [1, 2], [8, 9, 3, 4])


def test_the_old_state_itself_keeps_its_values():
    cache = Cache()
    cache.update(cache.x)
    assert cache.run(cache.old) == (False, [1, 2, 3, 4], [8, 9, 3, 4])


def test_random_programs_behave_as_if_every_value_were_a_copy():
    for seed in range(300):
        random, cache = Random(seed), Cache()
        state, wholes, parts = [1, 2, 3, 4], {cache.old: [1, 2, 3, 4]}, {cache.x: [8, 9]}
        for _ in range(12):
            cache.old = random.choice(list(wholes)[-2:])
            values, part = wholes[cache.old], random.choice(list(parts))
            match random.choice(["read", "view", "update", "update", "write"]):
                case "read":
                    wholes[cache.read()] = state
                case "view":
                    begin = random.randrange(3)
                    parts[cache.part(cache.old, begin)] = values[begin : begin + 2]
                case "update":
                    wholes[cache.update(part, write=False)] = parts[part] + values[2:]
                case "write":
                    cache.sketch.write_state(input=cache.state, data=cache.old)
                    state = values
        result, values = random.choice([*wholes.items(), *parts.items()])
        assert cache.run(result)[1:] == (values, state), seed


def test_an_update_that_is_not_written_leaves_the_state():
    cache = Cache()
    assert cache.run(cache.update(cache.x, write=False)) == (False, [8, 9, 3, 4], [1, 2, 3, 4])


def test_a_read_before_the_write_sees_the_old_state():
    cache = Cache()
    new = cache.update(cache.x, write=False)
    between = cache.sketch.add("fp16[4]", x=cache.read(), y=0.0)
    cache.sketch.write_state(input=cache.state, data=new)
    assert cache.run(between) == (False, [1, 2, 3, 4], [8, 9, 3, 4])


def test_an_update_from_the_state_itself_does_not_overlap():
    cache = Cache()
    cache.update(cache.part(cache.old, 1))
    assert cache.run(cache.read()) == (True, [2, 3, 3, 4], [2, 3, 3, 4])


def test_a_state_does_not_share_memory_with_an_input():
    sketch = Sketch()
    state, x = sketch.state("fp16[2]"), sketch.input("fp16[2]")
    sketch.write_state(input=state, data=x)
    model, given = from_model(sketch.returning(sketch.identity("fp16[2]", x=x))), np.ones(2, "f2")
    result = model(given)
    given[:] = 5
    assert result.tolist() == model.state.read_state("state0").tolist() == [1, 1]
