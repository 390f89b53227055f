import pytest

import pippin
from tests.support.compare import assert_converts
from tests.support.random_programs import random_program


def converts(seed):
    """A program must match eager PyTorch, unless Pippin says why it cannot."""
    program = random_program(seed)
    try:
        assert_converts(
            program.function(),
            *program.calls[0],
            others=program.calls[1:],
            dynamic_shapes=program.dynamic_shapes,
            target="ios17" if seed % 4 > 1 else "ios18",
            precision="auto" if seed % 3 == 0 else "float32",
        )
    except pippin.Refused:
        return False
    except Exception as error:
        error.add_note(f"seed {seed}:\n{program.source}")
        raise
    return True


@pytest.mark.parametrize(
    "seeds",
    [
        range(40),
        (684, 1541, 1775, 2557, 4155),  # Writes to copies, and sizes that clamp to 0 or 1.
        *(pytest.param(range(n, n + 100), marks=pytest.mark.sweep) for n in range(100, 1100, 100)),
    ],
    ids=str,
)
def test_random_programs_match_eager(seeds):
    assert sum(map(converts, seeds)) >= 0.85 * len(seeds)
