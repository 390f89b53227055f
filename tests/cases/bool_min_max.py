"""Minima and maxima of bool tensors."""

import torch
from torch import tensor

from tests.cases.registry import Case, case, dynamic_batch
from tests.support.compare import Fn, rand

BOOL_MIN_MAX = "ExecuTorch's Core ML partitioner: min and max of bool tensors"


def _flags():
    """Rows that are all true, all false and mixed."""
    return tensor([[1.0, 2.0, 0.5, 3.0], [-1.0, -2.0, 0.0, -0.5], [1.0, -1.0, 2.0, -3.0]])


@case(BOOL_MIN_MAX)
def bool_min_max_along_dim():
    """min and max along a dim of a bool tensor raised a ValueError."""
    return Case(Fn(lambda x: (*(x > 0).min(-1), *(x > 0).max(-1))), (_flags(),))


@case(BOOL_MIN_MAX)
def bool_min_max_of_all():
    """min and max over a whole bool tensor raised a ValueError."""
    return Case(
        Fn(lambda x: ((x > 0).min(), (x > 0).max())),
        (_flags(),),
        other_inputs=[(torch.ones(3, 4),), (-torch.ones(3, 4),)],
    )


@case(BOOL_MIN_MAX)
def bool_amin_amax():
    """amin and amax of a bool tensor raised a ValueError."""
    return Case(Fn(lambda x: ((x > 0).amin(-1), (x > 0).amax(-1, keepdim=True))), (_flags(),))


@case(BOOL_MIN_MAX)
def bool_minimum_maximum():
    """minimum and maximum of two bool tensors raised a ValueError."""
    return Case(
        Fn(lambda x, y: (torch.minimum(x > 0, y > 0), torch.maximum(x > 0, y > 0))),
        (_flags(), rand(3, 4)),
    )


@case(BOOL_MIN_MAX)
def bool_beside_float_and_int():
    """maximum and minimum of a bool and a float or int tensor convert and have to stay right."""
    return Case(
        Fn(lambda x, n: (torch.maximum(x > 0.5, x), torch.minimum(x > 0.5, n))),
        (_flags(), torch.randint(-2, 3, (3, 4))),
    )


@case(BOOL_MIN_MAX)
def bool_min_max_dynamic():
    """The bool reductions and their elementwise forms with a batch size known only at run time."""

    def reduce(x):
        on = x > 0
        across = on.min(0).values, on.max(0).values, on.amin(0), on.amax(0), on.min(), on.max()
        return *across, torch.minimum(on, on.flip(1)), torch.maximum(on, on.flip(1))

    return dynamic_batch(Case(Fn(reduce), (_flags(),)), 0)


def _lower_triangles(count):
    return (rand(count, 3, 3).tril(-1) + 2 * torch.eye(3)).half().float()


@case(BOOL_MIN_MAX)
def lower_cholesky_check():
    """The test MultivariateNormal makes of its scale matrix takes the min of a bool tensor, which
    failed.
    """
    mixed = torch.stack([_lower_triangles(1)[0], rand(3, 3), -torch.eye(3)])
    return Case(
        Fn(lambda scale: torch.distributions.constraints.lower_cholesky.check(scale)), (mixed,)
    )


@case(BOOL_MIN_MAX)
def multivariate_normal():
    """A model that builds a MultivariateNormal failed on the all-true check of its arguments."""

    def moments(mean, scale):
        # validate_args=True branches on a tensor, which torch 2.13 cannot export; this asserts the
        # same test.
        torch._check(
            torch._is_all_true(torch.distributions.constraints.lower_cholesky.check(scale)).item()
        )
        normal = torch.distributions.MultivariateNormal(mean, scale_tril=scale, validate_args=False)
        return normal.mean, normal.variance

    return Case(Fn(moments), (rand(2, 3), _lower_triangles(2)))
