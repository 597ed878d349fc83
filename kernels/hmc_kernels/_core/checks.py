"""Checks of operands. The kernels trust shapes, so nothing reaches them unchecked."""

import torch
from torch import Tensor

from hmc_kernels._core.deferred import refuse_later
from hmc_kernels._core.quantized import (
    BLOCK,
    FORMATS,
    FP8,
    MXFP8,
    QuantizedWeight,
    Weight,
    scales_shape,
    zero_points_shape,
)
from hmc_kernels._options import require

FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
QUANTIZABLE = FLOATS[:3]
INTEGERS = (torch.int64, torch.int32)


def check_dtype(name: str, dtype: torch.dtype, dtypes: tuple[torch.dtype, ...]) -> None:
    if dtype not in dtypes:
        allowed = " or ".join(str(dtype) for dtype in dict.fromkeys(dtypes))
        raise TypeError(f"{name} has dtype {dtype}, but must be {allowed}")


def check_tensor(name: str, tensor: object, dtypes: tuple[torch.dtype, ...]) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    check_dtype(name, tensor.dtype, dtypes)
    return tensor


def check_rank(name: str, tensor: object, layout: str, dtypes: tuple[torch.dtype, ...] = FLOATS) -> Tensor:
    """`layout` names the axes, as in "T, H"."""
    tensor = check_tensor(name, tensor, dtypes)
    if tensor.ndim != layout.count(",") + 1:
        raise ValueError(f"{name} has shape {list(tensor.shape)}, but must be [{layout}]")
    return tensor


def check(
    name: str,
    tensor: Tensor | None,
    layout: str,
    shape: tuple[int, ...],
    like: Tensor,
    dtypes: tuple[torch.dtype, ...] = FLOATS,
) -> None:
    """`tensor` has this shape and one of these dtypes, and is on the device of `like`, the first operand."""
    if not isinstance(tensor, Tensor) or tensor.dtype not in dtypes or tensor.shape != shape:
        tensor = check_rank(name, tensor, layout, dtypes)
        raise ValueError(f"{name} has shape {list(tensor.shape)}, but must be [{layout}] = {list(shape)}")
    _check_device(name, tensor, like)


def _check_device(name: str, tensor: Tensor, like: Tensor) -> None:
    if not (tensor.is_cpu and like.is_cpu) and tensor.device != like.device:
        raise ValueError(f"{name} is on {tensor.device}, but the input is on {like.device}: move one of them")


def check_type(name: str, value: object, kind: type) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be a hmc_kernels.{kind.__name__}, not {type(value).__name__}")


def check_quantized(name: str, weight: QuantizedWeight, like: Tensor, ends: Tensor | None = None) -> None:
    """It is what its format says, and its scales fit. Column-wise blocks restart at `ends`."""
    if weight.format not in FORMATS:
        raise ValueError(f"{name} has the unknown format {weight.format!r}: use one of {list(FORMATS)}")
    spec, (height, width), columns = weight.spec, weight.block, weight.stored_shape[-1]
    check_dtype(name, weight.qdata.dtype, spec.qdata_dtypes)
    scale_dtypes = spec.scale_dtypes if ends is None else FORMATS[MXFP8].scale_dtypes
    check_dtype(f"the scale of {name}", weight.scale.dtype, scale_dtypes)
    if weight.qdata.dtype in FP8:
        fits = width == 1 or width % spec.unit == 0
    elif spec.unit == BLOCK:
        fits = width % BLOCK == columns % BLOCK == 0
    else:
        fits = height == 1 and width % spec.unit == columns % 2 == 0
    if min(height, width) < 1 or not fits:
        raise ValueError(f"{name} cannot have blocks of {height} by {width} in rows of {columns} values")
    shape = scales_shape(weight.stored_shape, weight.block, None if ends is None else ends.shape[0])
    if weight.scale.shape != shape:
        raise ValueError(
            f"the scale of {name} has shape {list(weight.scale.shape)}, but must be {list(shape)}"
        )
    _check_device(name, weight.qdata, like)
    _check_device(f"the scale of {name}", weight.scale, like)
    if (weight.global_scale is None) != (spec.global_scale is None):
        raise ValueError(
            f"{name} is {weight.format}, so it {'needs a' if spec.global_scale else 'takes no'} global scale"
        )
    if weight.zero_point is not None and not spec.is_integer:
        raise ValueError(f"{name} is {weight.format}, which has no zero points")
    for part, tensor, wanted, dtype in (
        ("zero point", weight.zero_point, zero_points_shape(shape, spec), torch.uint8),
        ("global scale", weight.global_scale, (*shape[:-1], 1), torch.float32),
    ):
        if tensor is not None:
            check(f"the {part} of {name}", tensor, ", ".join("." * len(shape)), wanted, like, (dtype,))


def check_weight(
    name: str,
    weight: Weight | None,
    layout: str,
    shape: tuple[int, ...],
    like: Tensor,
    dtypes: tuple[torch.dtype, ...],
) -> None:
    """`check` for a plain weight, which has one of `dtypes`, or a quantized one."""
    if not isinstance(weight, QuantizedWeight):
        return check(name, weight, layout, shape, like, dtypes)
    check_quantized(name, weight, like)
    if weight.shape != shape:
        raise ValueError(f"{name} has shape {list(weight.shape)}, but must be [{layout}] = {list(shape)}")


def group_ends(group_list: object, group_list_type: int, like: Tensor) -> Tensor:
    """A user's list as a new tensor of cumulative ends. Only an operator may look at its values."""
    if not isinstance(group_list, Tensor) or group_list.ndim != 1 or group_list.dtype not in INTEGERS:
        raise ValueError("group_list must be a 1-D tensor of int32 or int64, with one entry for each group")
    if group_list_type not in (0, 1):
        raise ValueError(
            f"group_list_type must be 0 (cumulative ends) or 1 (counts), not {group_list_type!r}"
        )
    if group_list.shape[0] == 0:
        raise ValueError("group_list is empty, but must have at least one group")
    ends = group_list.to(like.device, torch.int64, copy=True)
    return ends.cumsum(0) if group_list_type else ends


def checked_ends(ends: Tensor | None, rows: int) -> Tensor | None:
    """On an accelerator the refusal comes later, so the ends that it returns are safe whatever they were."""
    if ends is None:
        return None
    if not ends.is_cpu:
        safe = ends.clamp(0, rows).cummax(0).values
        safe[-1:].fill_(rows)
        refuse_later(safe != ends, f"group_list must cover the {rows} rows, with no negative count")
        return safe
    start = 0
    for group, end in enumerate(ends.tolist()):
        if end < start:
            raise ValueError(
                f"group {group} of group_list has {end - start} rows: counts must not be negative, nor ends "
                "decrease"
            )
        start = end
    if start != rows:
        raise ValueError(f"group_list covers {start} rows, but there are {rows}: is group_list_type right?")
    return ends


def check_same(one: Tensor, other: Tensor, message: str) -> None:
    require(one.shape == other.shape, message)
    if other.is_cpu:
        require(torch.equal(one.to(other), other), message)
    else:
        refuse_later(one.to(other) != other, message)
