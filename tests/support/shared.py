"""Other people's test data, which is kept in a folder beside the checkout."""

from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[3] / "shared"


def shared(*parts):
    """The path of some outside data. Skips the test, or the module, where it is absent."""
    path = ROOT.joinpath(*parts)
    if not path.exists():
        pytest.skip(f"outside test data is absent: {path}", allow_module_level=True)
    return path
