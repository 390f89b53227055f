import pytest
from torch._subclasses.fake_tensor import is_fake

import pippin
from tests.cases import as_written, attention, bool_min_max, index_put, reported  # noqa: F401
from tests.cases.registry import CASES
from tests.support.compare import assert_converts

KEEP_STATE = (
    "kv_cache_slice_update",
    "transformers_gpt2_with_state",
    "transformers_llama_with_state",
    "buffer_updated_after_use",
    "state_that_starts_as_none",
)
SIZED_BY_DATA = ("early_return_when_nothing_is_left", "len_of_a_selection")


@pytest.fixture(autouse=True)
def eager_caches_round_to_float16(precision, monkeypatch):
    """Core ML keeps a cache in float16 at any precision, which is coarser than float32's tolerance.

    So the reference rounds what it stores, and nothing else. The tracer sees the code as written.
    """
    write = attention.SliceCache.write

    def rounding(self, layer, k, v, end):
        if not is_fake(k):
            k, v = k.half().float(), v.half().float()
        return write(self, layer, k, v, end)

    if precision == "float32":
        monkeypatch.setattr(attention.SliceCache, "write", rounding)


def check(name, **options):
    built = CASES[name]()
    return assert_converts(
        built.module,
        *built.example_inputs,
        others=built.other_inputs,
        dynamic_shapes=built.dynamic_shapes,
        **options,
    )


@pytest.mark.parametrize("precision", ["float32", "auto"])
@pytest.mark.parametrize("name", CASES)
def test_matches_eager(name, precision):
    assert ("non_zero" in check(name, precision=precision)) == (name in SIZED_BY_DATA)


@pytest.mark.sweep
@pytest.mark.parametrize("target", ["ios17", "ios26"])
@pytest.mark.parametrize("precision", ["float32", "auto"])
@pytest.mark.parametrize("name", CASES)
def test_matches_eager_on_other_targets(name, precision, target):
    if target == "ios17" and name in KEEP_STATE:
        with pytest.raises(pippin.Refused, match="ios18"):
            check(name, precision=precision, target=target)
    else:
        check(name, precision=precision, target=target)
