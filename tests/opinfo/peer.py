"""Which ops coremltools' own PyTorch frontend converts: `python -m tests.opinfo.peer FILE`.

It is given one sample of each op, and its results are not checked.
"""

import io
import json
import sys
from contextlib import redirect_stderr
from pathlib import Path

from pippin.apple import coremltools
from tests.opinfo.samples import OPS, export, plainest
from tests.opinfo.sweep import quieten


def converts(module):
    try:
        with redirect_stderr(io.StringIO()):
            coremltools.convert(
                export(module).run_decompositions({}),
                minimum_deployment_target=coremltools.target.iOS18,
                compute_precision=coremltools.precision.FLOAT32,
                skip_model_load=True,
            )
    except Exception:
        return False
    return True


if __name__ == "__main__":
    quieten()
    found = {name: converts(module) for name, op in OPS.items() if (module := plainest(op))}
    Path(sys.argv[1]).write_text(json.dumps({"version": coremltools.__version__, "ops": found}))
