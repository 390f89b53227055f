"""Our table of ops against coremltools' registry."""

import pytest

from pippin.apple import mil
from pippin.package.types import Target
from pippin.runtime.ops import KERNELS
from pippin.runtime.ops.registry import Form

APPLES = mil.ops.registry.SSAOpRegistry.core_ops

ONLY_APPLES = {
    "const": "the reader binds a constant to the ops that use it",
    "_const_symbolic": "it exists only while coremltools converts",
}
ONLY_OURS = {"write_state": "coremltools makes it from `coreml_update_state` as it saves"}


def test_every_op_has_a_kernel():
    assert APPLES.keys() - KERNELS.keys() == ONLY_APPLES.keys()
    assert KERNELS.keys() - APPLES.keys() == ONLY_OURS.keys()


@pytest.mark.parametrize("target", Target)
def test_each_opset_has_its_ops_and_parameters(target):
    for name in APPLES.keys() - ONLY_APPLES.keys():
        known = [since for since in APPLES[name] if since <= target]
        definition = APPLES[name][max(known)] if known else None
        versions = [since for since in KERNELS[name] if since <= target]
        assert bool(versions) == bool(definition), name
        if definition:
            kernel = KERNELS[name][max(versions)]
            ours = {each.name for each in kernel.parameters if each.form is not Form.CONTEXT}
            theirs = {each for each in definition.input_spec.input_types if each[0] != "_"}
            assert theirs <= ours, name
            assert {each.name for each in kernel.parameters if each.required} <= theirs, name
