import pytest

pytest.importorskip("executorch")

from benchmarks.partitioners import ALL_IN_CORE_ML, NAMES, outcome
from pippin.executorch import Partitioner

QUICK = ("index_put_mask_beside_slice_dynamic", "multivariate_normal", "bool_min_max_along_dim")


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in QUICK else pytest.mark.sweep) for name in NAMES]
)
def test_nothing_is_left_on_the_cpu(name):
    assert outcome(name, Partitioner) == ALL_IN_CORE_ML
