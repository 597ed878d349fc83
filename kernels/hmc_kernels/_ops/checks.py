"""Checks of operands. The kernels trust shapes, so nothing reaches them unchecked."""

import torch
from torch import Tensor

FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
INTEGERS = (torch.int64, torch.int32)


def check_rank(name: str, tensor: Tensor, layout: str, dtypes: tuple[torch.dtype, ...] = FLOATS) -> None:
    """`layout` names the axes, as in "T, H"."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if tensor.dtype not in dtypes:
        allowed = " or ".join(str(dtype) for dtype in dict.fromkeys(dtypes))
        raise TypeError(f"{name} has dtype {tensor.dtype}, but must be {allowed}")
    if tensor.ndim != layout.count(",") + 1:
        raise ValueError(f"{name} has shape {list(tensor.shape)}, but must be [{layout}]")


def check(
    name: str,
    tensor: Tensor,
    layout: str,
    shape: tuple[int, ...],
    like: Tensor,
    dtypes: tuple[torch.dtype, ...] = FLOATS,
) -> None:
    """`tensor` has this shape and one of these dtypes, and is on the device of `like`, the first operand."""
    if not isinstance(tensor, Tensor) or tensor.dtype not in dtypes or tensor.shape != shape:
        check_rank(name, tensor, layout, dtypes)
        raise ValueError(f"{name} has shape {list(tensor.shape)}, but must be [{layout}] = {list(shape)}")
    if not (tensor.is_cpu and like.is_cpu) and tensor.device != like.device:
        raise ValueError(f"{name} is on {tensor.device}, but the input is on {like.device}: move one of them")


def check_type(name: str, value: object, kind: type) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be a hmc_kernels.{kind.__name__}, not {type(value).__name__}")
