"""The kinds of damage that several faults share."""

import math
from typing import NoReturn

from reference import Result
from torch import Tensor


def fail_launch(reason: str) -> NoReturn:
    """Raises the error that PyTorch raises after a CUDA kernel has failed."""
    raise RuntimeError(f"CUDA error: {reason}")


def nan_output(result: Result) -> Result:
    """Replaces the output with NaN, and keeps the log-sum-exp."""
    return result[0].fill_(math.nan), result[1]


def rows_at(tensor: Tensor, offsets: Tensor) -> Tensor:
    """Reads a row at each offset from the tensor's start, and fails if one lies outside the tensor."""
    last = sum((n - 1) * stride for n, stride in zip(tensor.shape[:-1], tensor.stride(), strict=False))
    if offsets.min() < 0 or offsets.max() > last:
        fail_launch("an illegal memory access was encountered")
    return tensor.as_strided((last + 1, tensor.shape[-1]), (1, tensor.stride(-1)))[offsets]
