"""Products with a weight."""

import torch
import torch.nn.functional as F
from torch import Tensor

from pippin.runtime.weights import Weight


def project(x: Tensor, weight: Tensor | Weight, bias: Tensor | None) -> Tensor:
    wide = weight.wide() if isinstance(weight, Weight) else weight
    dtype = torch.float32 if x.is_floating_point() else torch.float64
    return F.linear(x.to(dtype), wide.to(dtype), None if bias is None else bias.to(dtype))
