"""Random ops of random graphs are left to ExecuTorch, and the whole still matches eager PyTorch."""

import copy
import random

import pytest
import torch
from torch.export import Dim

from tests.support.compare import assert_same, rand
from tests.support.refusing import random_model

pytest.importorskip("executorch")

from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower

from pippin.executorch import Partitioner, Program, compile_specs, localize_sizes

OPS = ["add.Tensor", "mul.Tensor", "tanh", "sigmoid", "cat", "flip", "sin", "amax", "linear", "cos"]


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:Mutation on a buffer")
@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=[pytest.mark.sweep] * (seed > 3)) for seed in range(60)]
)
def test_matches_eager(seed, tmp_path):
    chance = random.Random(seed)
    torch.manual_seed(seed)
    model, is_flexible = random_model(chance), seed % 3 == 0
    reference = copy.deepcopy(model)
    calls = [rand(batch if is_flexible else 3, 4) for batch in (3, 1, 5)]
    shapes = {"x": {0: Dim("batch", min=1, max=5)}} if is_flexible else None
    partitioner = Partitioner(
        compile_specs=compile_specs(precision="float32", target=chance.choice(["ios17", "ios18"])),
        skip_ops_for_coreml_delegation=[f"aten.{op}" for op in chance.sample(OPS, 3)],
        take_over_constant_data=chance.random() < 0.8,
    )
    exported = torch.export.export(model, (calls[0],), dynamic_shapes=shapes)
    # ExecuTorch's verifier fixes a flexible size that meets `chunk`.
    config = EdgeCompileConfig(_check_ir_validity=not is_flexible)
    edge = to_edge_transform_and_lower(
        exported, [localize_sizes], [partitioner], compile_config=config
    )
    (tmp_path / "model.pte").write_bytes(edge.to_executorch().buffer)
    program = Program(tmp_path / "model.pte")
    for x in calls:
        assert_same(program(x), reference(x), 5e-3)
