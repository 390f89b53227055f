"""`dynamic_shapes` in each of its forms, and what a trace assumes of sizes and data."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim, ShapesCollection

import pippin
from pippin.package.reader import read
from tests.support.compare import Fn, assert_converts, rand


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.mlpackage"


def centered(x):
    return (x - x.mean(0)).view(x.shape[0], 2, 2)[:2]


@pytest.mark.parametrize("dim", [Dim("batch", max=6), Dim.DYNAMIC(max=6), Dim.AUTO(max=6)], ids=str)
def test_a_batch_of_one_can_be_the_example(dim, path):
    pippin.convert(centered, rand(1, 4), path=path, dynamic_shapes=({0: dim},), precision="float32")

    (feature,) = read(path).functions["main"].interface.inputs
    assert (feature.shape, feature.ranges) == ((1, 4), ((1, 6), (4, 4)))
    for x in (rand(1, 4), rand(6, 4)):
        torch.testing.assert_close(pippin.load(path)(x), centered(x))


def test_derived_dims_in_a_shapes_collection():
    n, x, y = Dim("n", max=5), rand(6), rand(4)
    shapes = ShapesCollection()
    shapes[x], shapes[y] = {0: 2 * n}, [n + 1]
    others = [(rand(2), rand(2)), (rand(10), rand(6))]
    assert_converts(
        lambda x, y: x.view(-1, 2).sum(1) + y[1:],
        x,
        y,
        others=others,
        dynamic_shapes=shapes,
        verify=True,
    )


def test_automatic_dims_take_what_the_model_allows(path):
    table = rand(8)
    auto = ({0: Dim.AUTO, 1: Dim.AUTO},) * 2
    pippin.convert(
        lambda x, y: (x + y) @ torch.ones(3, 1) + table[: x.shape[0], None],
        (rand(4, 3), rand(4, 3)),
        path=path,
        dynamic_shapes=auto,
    )
    for feature in read(path).functions["main"].interface.inputs:
        assert feature.ranges == ((1, 8), (3, 3))


def test_take_along_dim_keeps_sizes_flexible():
    def function(x):
        return x.take_along_dim(x.argsort(-1)[:1], -1)

    assert_converts(
        function, rand(3, 4), others=[(rand(5, 4),)], dynamic_shapes=([Dim("n", max=8), None],)
    )


def in_pairs(x):
    return x.view(-1, 2).sum(1)


def special_at_three(x):
    return x * 2 if x.shape[0] != 3 else x


def by_length(x):
    return x * 2 if x.shape[0] < 6 else x


def fixed_by_int(x):
    return x / int(x.shape[0])


def pooled(x):
    return F.conv1d(x[None], torch.ones(1, 1, 4))


def squeezed(x):
    return x.squeeze()


@pytest.mark.parametrize(
    ("function", "told"),
    [
        (in_pairs, '2 * Dim("n", max=4)'),
        (special_at_three, "something else for n=3"),
        (by_length, "max=5"),
        (fixed_by_int, "only for n = 4"),
        (pooled, "min=4"),
        (squeezed, "only when that is 1"),
    ],
)
def test_a_trace_that_holds_for_part_of_the_range_is_refused(function, told):
    (refusal,) = pippin.explain(function, rand(4), dynamic_shapes=({0: Dim("n", max=8)},))
    assert told in str(refusal)
    assert refusal.source == f"test_flexible.py:{function.__code__.co_firstlineno + 1}"


def test_a_dynamic_size_is_not_narrowed_to_the_example_alone():
    def function(x):
        return x if 3 < x.shape[0] < 5 else -x

    assert pippin.explain(function, rand(4), dynamic_shapes=({0: Dim.DYNAMIC(max=8)},))
    assert not pippin.explain(function, rand(4), dynamic_shapes=({0: Dim.AUTO(max=8)},))


def test_listed_sizes_need_only_meet_the_guards_themselves():
    flexible = ({0: Dim("n", max=8)},)
    assert_converts(
        in_pairs, rand(4), others=[(rand(8),)], dynamic_shapes=flexible, sizes={"n": [4, 8]}
    )
    assert pippin.explain(in_pairs, rand(4), dynamic_shapes=flexible, sizes={"n": [4, 7]})


def test_a_test_of_a_size_that_changes_nothing_is_no_fault():
    def function(x):
        note = "long" if x.shape[0] > 5 else "short"
        return x + 1 if note else x

    assert_converts(function, rand(4), others=[(rand(8),)], dynamic_shapes=({0: Dim("n", max=8)},))


def test_a_shortcut_for_a_size_of_one_converts_and_is_always_verified(path):
    options = {"path": path, "dynamic_shapes": ({0: Dim("n", max=8)},), "verify": False}
    report = pippin.convert(lambda x: x if x.shape[0] == 1 else x.cumsum(0), rand(4), **options)
    assert report.verification


def test_a_branch_on_two_sizes_is_refused():
    flexible = ([Dim("a", max=8)], [Dim("b", max=8)])
    function = lambda x, y: x.sum() if x.shape[0] < y.shape[0] else y.sum()  # noqa: E731
    (refusal,) = pippin.explain(function, (rand(3), rand(5)), dynamic_shapes=flexible)
    assert "a < b" in refusal.reason


@pytest.mark.parametrize(
    ("flexible", "message"),
    [
        ({"y": None}, "does not match"),
        (({2: Dim("n")},), "by axis"),
        (({0: Dim("n", max=3)},), "outside its Dim"),
        (({0: 3 * Dim("n", max=3)},), "cannot be"),
        (({0: 8},), "Give a torch.export.Dim"),
        (({0: Dim("n")},), "no upper bound"),
    ],
)
def test_wrong_dynamic_shapes(flexible, message):
    with pytest.raises(pippin.PippinError, match=message):
        pippin.explain(lambda x: x + 1, rand(4), dynamic_shapes=flexible)


def test_an_exported_programs_sizes_can_be_named(tmp_path, path):
    program = torch.export.export(
        Fn(lambda x: x + 1), (rand(4, 2),), dynamic_shapes=([Dim("n", max=8), None],)
    )
    saved = tmp_path / "model.pt2"
    torch.export.save(program, saved)
    renamed = {"dynamic_shapes": ({0: Dim("rows")},)}

    for source, name, options in ((program, "n", {}), (saved, "x_0", {}), (saved, "rows", renamed)):
        pippin.convert(source, path=path, sizes={name: [4, 6]}, **options)
        assert read(path).functions["main"].interface.inputs[0].enumerated == ((4, 2), (6, 2))
    with pytest.raises(pippin.PippinError, match="outside its Dim"):
        pippin.convert(saved, path=path, sizes={"rows": [4, 9]}, **renamed)


def test_an_exported_programs_guards_still_count(tmp_path):
    program = torch.export.export(
        Fn(special_at_three), (rand(5),), dynamic_shapes=([Dim.DYNAMIC(max=8)],)
    )
    torch.export.save(program, saved := tmp_path / "model.pt2")
    for source in (program, saved):
        (refusal,) = pippin.explain(source)
        assert "x_0 != 3" in refusal.reason


def checks_a_count(x):
    count = (x > 0).sum().item()
    torch._check(count == 2)
    return x * count


def asserts_on_the_device(x):
    torch._assert_async((x > -2).all())
    return x * 2


# Made from text, because pytest rewrites the asserts of this file.
ASSERTS = "def asserts(x):\n    assert not (x < -2).any()\n    return x * 2"
exec(compile(ASSERTS, "model.py", "exec"), _namespace := {})


@pytest.mark.parametrize(
    ("function", "is_exported"),
    [
        *itertools.product([checks_a_count, asserts_on_the_device], [False, True]),
        (_namespace["asserts"], False),
    ],
)
def test_data_that_the_model_rejects_gives_nan(function, is_exported, path):
    good, bad = torch.tensor([1.0, 2, -1]), torch.tensor([1.0, -3, -1])
    source = torch.export.export(Fn(function), (good,)) if is_exported else function
    pippin.convert(source, good, path=path)

    model = pippin.load(path)
    assert torch.equal(model(good), good * 2)
    assert model(bad).isnan().all()
