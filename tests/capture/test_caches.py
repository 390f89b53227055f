"""Caches keyed on shape, state that the first call makes, and transformers' caches."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.export import Dim
from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache, StaticCache

import pippin
from tests.capture.test_python import assert_streams, keeps
from tests.support.calls import each
from tests.support.compare import assert_converts, assert_same, rand

FLEXIBLE = ({0: Dim("rows", max=9), 1: Dim("columns", max=9)},)


def by_shape(self, x):
    if self.key != x.shape:
        self.key = x.shape
        self.grid = (torch.arange(x.numel()) % x.shape[1]).type_as(x)
    return x.flatten() + self.grid


def by_dict(self, x):
    if (key := (x.shape, x.dtype)) not in self.table:
        self.table[key] = x.new_ones(x.shape[1]).cumsum(0)
    return x * self.table[key]


def by_longest(self, x):
    if x.shape[1] > self.longest:
        self.longest = x.shape[1]
        self.grid = torch.arange(self.longest).to(x).cos()
    return x * self.grid[: x.shape[1]]


@functools.cache
def ramp(length, dtype):
    return torch.arange(length, dtype=dtype)


def by_its_own_shape(self, x):
    if self.grid.shape != x.shape:
        self.grid = torch.arange(x.numel()).view(x.shape).to(x)
    return x + self.grid


@each(
    by_its_own_shape=by_its_own_shape,
    memoized=lambda self, x: x + ramp(x.shape[1], x.dtype),
    by_shape=by_shape,
    by_dict=by_dict,
    by_longest=by_longest,
)
@pytest.mark.parametrize("used_at", [None, (3, 4), (4, 3)])
@pytest.mark.parametrize("sizes", ["fixed", "listed", "flexible"])
def test_a_cache_is_not_state(call, used_at, sizes):
    model = keeps(call, key=None, grid=torch.empty(0), table={}, longest=0)
    if used_at:
        model(rand(*used_at))
    options = {} if sizes == "fixed" else {"dynamic_shapes": FLEXIBLE}
    shapes = [(3, 4)] if sizes == "fixed" else [(4, 3), (3, 4), (2, 9)]
    if sizes == "listed":
        options["sizes"] = [{"rows": rows, "columns": columns} for rows, columns in shapes]
    others = [(rand(*shape),) for shape in shapes]
    assert "read_state" not in assert_converts(model, rand(3, 4), others=others, **options)


def test_a_cache_whose_history_matters_is_refused():
    def step(self, x):
        if x.shape[1] > self.longest:
            self.longest = x.shape[1]
            self.grid = torch.arange(self.longest) / self.longest
        return x * self.grid[: x.shape[1]]

    model = keeps(step, longest=0)
    model(rand(3, 6))
    (refusal,) = pippin.explain(model, rand(3, 4), dynamic_shapes=FLEXIBLE)
    assert refusal.code == "flexible-size"


def test_a_cache_that_ignores_a_flexible_size_is_refused():
    def step(self, x):
        self.scale = self.scale or 1 / x.shape[1]
        return x * self.scale

    (refusal,) = pippin.explain(keeps(step, scale=None), rand(3, 4), dynamic_shapes=FLEXIBLE)
    assert refusal.code == "python-state"


def test_a_tensor_from_the_first_calls_size_is_state():
    def step(self, x):
        self.scale = torch.ones(()) / x.shape[1] if self.scale is None else self.scale
        return x * self.scale

    model, others = keeps(step, scale=None), [(rand(3, 8),)]
    assert_converts(model, rand(3, 4), others=others, dynamic_shapes=FLEXIBLE)


def with_an_odd_entry(self, x):
    if x.shape[1] not in self.table:
        self.table[x.shape[1]] = 2
    return x * self.table[x.shape[1]]


@each(
    table=lambda self, x: x * self.table.get(x.shape[1], 2),
    members=lambda self, x: -x if x.shape[1] in {7, 8} else x,
    odd_entry=with_an_odd_entry,
)
def test_a_table_is_not_a_cache(call):
    model, options = keeps(call, table={7: 3}), {"dynamic_shapes": ({1: Dim("n", max=9)},)}
    assert {each.code for each in pippin.explain(model, rand(3, 4), **options)} == {"flexible-size"}
    assert_converts(model, rand(3, 4), others=[(rand(3, 7),)], sizes={"n": [4, 7]}, **options)


def carries_a_pair(self, x):
    y, self.kept = self.lstm(x, self.kept)
    return y


def pads_at_first(self, x):
    joined = torch.cat([x.new_zeros(2, 4) if self.kept is None else self.kept, x])
    self.kept = joined[-2:]
    return joined.unfold(0, 3, 1).sum(-1)


def averages(self, x):
    self.kept = x if self.kept is None else 0.75 * self.kept + 0.25 * x
    self.count += 1
    return self.lstm(self.kept)[0] * self.count


def keeps_the_first_frame(self, x):
    if not hasattr(self, "first"):
        self.first = x.clone()
    return x - self.first


def starts_empty(self, x):
    if not self.empty.numel():
        self.empty = torch.ones_like(x)
    self.empty = self.empty * 0.5 + x
    return self.empty


def has_a_flag(self, x):
    self.count += 1 if self.kept else 5
    self.kept = True
    return x * self.count


def streaming(step):
    buffers = {"count": torch.zeros(()), "empty": torch.zeros(0)}
    return keeps(step, buffers, kept=None, lstm=nn.LSTM(4, 4))


@each(pair=carries_a_pair, padding=pads_at_first)
def test_state_for_which_none_means_zeros(call):
    assert "select" not in assert_streams(model := streaming(call), precision="auto")
    assert model.kept is None


@each(average=averages, first_frame=keeps_the_first_frame, empty=starts_empty, flag=has_a_flag)
def test_a_first_call_that_is_unlike_the_rest(call):
    assert assert_streams(model := streaming(call)).count("lstm") <= 1
    assert model.kept is None and not model.count and not model.empty.numel()


@each(zeros=pads_at_first, average=averages)
def test_an_entry_point_puts_none_back(call, tmp_path):
    model, path = streaming(call), tmp_path / "m.mlpackage"

    def reset():
        model.kept = None

    entries = {"step": pippin.Entry(model, (rand(3, 4),)), "reset": pippin.Entry(reset)}
    pippin.convert(entries, path=path, precision="float32")
    package = pippin.load(path, function="step")
    for turn in range(6):
        if turn in (0, 3):
            reset(), package.entry("reset")()
        assert_same(package(x := rand(3, 4)), model(x).detach(), 1e-4)


def test_state_that_starts_as_none_and_grows_is_refused():
    def step(self, x):
        self.kept = x if self.kept is None else torch.cat([self.kept, x])
        return self.kept.sum(0)

    (refusal,) = pippin.explain(streaming(step), rand(3, 4))
    assert (refusal.op, refusal.code) == ("kept", "state")


def language_model(kind):
    sizes = {"vocab_size": 20, "hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1} if kind == "llama" else {}
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **sizes, **heads, initializer_range=0.3)
    return AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)


def tokens(count):
    return torch.randint(20, (1, count))


@pytest.mark.parametrize(
    ("kind", "cache"),
    [
        ("llama", lambda config: StaticCache(config, 16)),
        pytest.param("mamba", lambda config: DynamicCache(config=config), marks=pytest.mark.sweep),
    ],
)
def test_a_transformers_cache_as_an_attribute(kind, cache):
    def step(self, ids):
        name = "past_key_values" if kind == "llama" else "cache_params"
        return self.model(ids, use_cache=True, **{name: self.cache}).logits

    inner = language_model(kind)
    model = keeps(step, model=inner, cache=cache(inner.config))
    others = [(tokens(1),) for _ in range(4)]
    assert "write_state" in assert_converts(model, tokens(1), others=others, precision="auto")


def test_a_transformers_cache_as_an_argument(tmp_path):
    model, path = language_model("llama"), tmp_path / "m.mlpackage"
    cache, shapes = model(tokens(3)).past_key_values, torch.export.ShapesCollection()
    past = Dim("past", max=16)
    for layer in cache.layers:
        shapes[layer.keys] = shapes[layer.values] = {2: past}
    kwargs = {"input_ids": tokens(1), "past_key_values": cache}
    pippin.convert(model, (), kwargs, path=path, dynamic_shapes=shapes, precision="float32")
    assert cache.get_seq_length() == 3

    package, ours = pippin.load(path), copy.deepcopy(cache)
    for ids in tokens(4).split(1, 1):
        result = package(ids, past_key_values=ours)
        ours = result[1]
        assert_same(result.logits, model(ids, past_key_values=cache).logits, 1e-4)
