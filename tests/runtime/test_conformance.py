"""The runtime against the expected values of Apple's own op tests."""

from collections import defaultdict

import numpy as np
import pytest
import torch

import pippin
from tests.support.conformance import conformance_cases

_TYPO = "the test expects the literal 7.899, where the box gives 7.9"
_NO_CHANNELS = (
    "the test's literals take rank 3 as one channel; the op's definition, and Apple's other test of"
    " rank 3, take it as (n, C, D)"
)
# All are in fp32, which Apple's suite does not run by default. They pass at its fp16 tolerance.
KNOWN_DIFFERENCES = {
    "crop_resize-iOS16-fp32-c1ab1895": _TYPO,
    "crop_resize-iOS16-fp32-ff652cb1": _TYPO,
    "crop_resize-iOS18-fp32-d5ee086d": _TYPO,
    "local_response_norm-iOS16-fp32-23cda66d": _NO_CHANNELS,
    "local_response_norm-iOS17-fp32-8ac889bd": _NO_CHANNELS,
    "local_response_norm-iOS18-fp32-04299ea1": _NO_CHANNELS,
}
# Apple allows fp16 an absolute error of 0.5 or more, which a result of all zeros can pass.
FP16_TOLERANCE = {"atol": 1e-2, "rtol": 1e-2}


def groups():
    by_op = defaultdict(list)
    for case in conformance_cases():
        if reason := KNOWN_DIFFERENCES.get(case.id):
            mark = pytest.mark.xfail(reason=reason, raises=AssertionError)
            yield pytest.param([case], id=case.id, marks=mark)
        else:
            by_op[case.op].append(case)
    yield from (pytest.param(cases, id=op) for op, cases in by_op.items())


@pytest.mark.parametrize("cases", list(groups()))
def test_apples_expected_values(cases, tmp_path):
    for case in cases:
        half = case.has_fp16 or case.precision == "fp16"
        tolerance = FP16_TOLERANCE if half else {"atol": case.atol, "rtol": case.rtol}
        # A kernel that made a tensor without naming its device would get one that holds no data.
        with torch.device("meta"):
            model = pippin.load(case.materialise(tmp_path))
            state = model.make_state() if case.stateful else None
            results = [(model.predict(given, state), want) for given, want in case.predictions()]
        for outputs, expected in results:
            for name, want in expected.items():
                if case.compare_shapes:
                    assert outputs[name].shape == (want.shape or (1,)), case.id
                got, want = outputs[name].astype(np.float64), want.astype(np.float64)
                np.testing.assert_allclose(got, want, err_msg=case.id, **tolerance)
