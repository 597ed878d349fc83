"""The MXFP8 product, and the grouped product on floats, MXFP8 or integers."""

import torch

from .common import CHIPS, FLOATS, HALF, absent, check, on_chips, one_of, require, spans
from .dispatch import emulates
from .quantization import FP8, dequantize, scale_rows

_E8M0 = 293
_DTYPES = {5: torch.float16, 15: torch.bfloat16, 6: torch.float32}
_PLAIN, _TRANSPOSED = "contiguous", "a transposed view"


def _layouts(tensor, *axes):
    """How a tensor may be stored. With an axis of size 1 it is both."""
    views = {_PLAIN: tensor, _TRANSPOSED: tensor.transpose(*axes)}
    return {layout for layout, view in views.items() if view.is_contiguous()}


def _check_storage(name, data, scales=None, allowed=(_PLAIN, _TRANSPOSED)):
    """The device reads a transposition from the strides, and applies it to data and scales alike."""
    layouts = _layouts(data, -1, -2) & set(allowed)
    require(layouts, f"{name} must be {' or '.join(allowed)}")
    if scales is not None:
        layouts &= _layouts(scales, -2, -3)
        require(layouts, f"{name} and its scales must both be contiguous, or both be transposed views")
    inner = data.shape[-1 if _PLAIN in layouts else -2]
    require(inner <= 65535, f"the last stored dimension of {name} is {inner}, above 65535")


def _pairs(size):
    return -(-size // 64)


@emulates("A5")
def npu_quant_matmul(
    x1, x2, scale, pertoken_scale, bias, output_dtype, pertoken_scale_dtype, scale_dtype, group_sizes, **rest
):
    absent(**rest)
    check("x1", x1, FP8, (None, None))
    rows, inner = x1.shape
    check("x2", x2, FP8, (inner, None))
    check("pertoken_scale", pertoken_scale, torch.uint8, (rows, _pairs(inner), 2))
    check("scale", scale, torch.uint8, (_pairs(inner), x2.shape[1], 2))
    _check_storage("x1", x1, pertoken_scale)
    _check_storage("x2", x2, scale)
    one_of("scale_dtype", scale_dtype, _E8M0)
    one_of("pertoken_scale_dtype", pertoken_scale_dtype, _E8M0)
    one_of("group_sizes", group_sizes, [1, 1, 32])
    require(output_dtype in (5, 15), f"output_dtype must be float16 or bfloat16, not code {output_dtype}")
    product = dequantize(x1, pertoken_scale, 1) @ dequantize(x2, scale, 0)
    if bias is not None:
        check("bias", bias, torch.float32, x2.shape[1:])
        product += bias
    return product.to(_DTYPES[output_dtype])


def _only(name, tensors):
    require(tensors is not None and len(tensors) == 1, f"{name} must be a list of one tensor")
    return tensors[0]


def _groups(group_list, group_list_type, rows):
    check("group_list", group_list, torch.int64, (None,))
    one_of("group_list_type", group_list_type, 0, 1)
    require(len(group_list) <= 1024, "at most 1024 groups")
    require(group_list_type == 0 or len(group_list) > 1, "a list of counts cannot have length 1")
    return spans("group_list", (group_list.cumsum(0) if group_list_type else group_list).tolist(), rows)


def _split_rows(x, weight, x_scale, weight_scale, groups):
    """[T, K] by [G, K, N]."""
    rows, inner = x.shape
    check("weight", weight, weight.dtype, (len(groups), inner, None))
    if x_scale is not None:
        check("per_token_scale", x_scale, torch.uint8, (rows, _pairs(inner), 2))
        check("scale", weight_scale, torch.uint8, (len(groups), _pairs(inner), weight.shape[2], 2))
    _check_storage("x", x, x_scale, [_PLAIN])
    _check_storage("weight", weight, weight_scale)
    if x_scale is not None:
        x, weight = dequantize(x, x_scale, 1), dequantize(weight, weight_scale, 1)
    return torch.cat([x[slice(*span)].double() @ weight[group].double() for group, span in enumerate(groups)])


def _split_contraction(x, weight, x_scale, weight_scale, groups):
    """[M, T] by [T, N]. Nothing says that an empty group's result is written."""
    check("weight", weight, weight.dtype, (x.shape[1], None))
    if x_scale is not None:
        pairs = len(weight) // 64 + len(groups)
        check("per_token_scale", x_scale, torch.uint8, (len(x), pairs, 2))
        check("scale", weight_scale, torch.uint8, (pairs, weight.shape[1], 2))
    _check_storage("x", x, x_scale, [_TRANSPOSED])
    _check_storage("weight", weight, weight_scale, [_PLAIN])
    products = torch.full((len(groups), len(x), weight.shape[1]), torch.nan, dtype=torch.float64)
    for group, (start, end) in enumerate(groups):
        if end > start:
            left, right = x[:, start:end], weight[start:end]
            if x_scale is not None:
                rows = scale_rows(group, start, end)
                left, right = dequantize(left, x_scale[:, rows], 1), dequantize(right, weight_scale[rows], 0)
            products[group] = left.double() @ right.double()
    return products


@emulates(*CHIPS)
def npu_dynamic_quant(input, dst_type, quant_mode, dst_type_max, **rest):
    absent(**rest)
    check("input", input, HALF, (None, None))
    require((dst_type, quant_mode, dst_type_max) == (None, "pertoken", 0), "an option is not emulated")
    scale = input.float().abs().amax(1) / 127
    return (input / scale[:, None]).nan_to_num().round().to(torch.int8), scale


def _on_integers(x, weight, groups, dtype, scale, per_token_scale, antiquant_scale, antiquant_offset):
    """Only scales by channel, which are all that a weight of int8 may have."""
    check("weight", weight, torch.int8, (len(groups), x.shape[1], None))
    _check_storage("weight", weight)
    by_channel = len(groups), weight.shape[2]
    if x.dtype == torch.int8:
        absent(antiquant_scale=antiquant_scale, antiquant_offset=antiquant_offset)
        one_of("output_dtype", dtype, *HALF)
        scale, offset, by_token = _only("scale", scale), 0, _only("per_token_scale", per_token_scale)[:, None]
        check(
            "scale", scale, dtype if dtype == torch.bfloat16 else torch.float32, by_channel, contiguous=True
        )
        check("per_token_scale", by_token, torch.float32, (len(x), 1))
    else:
        absent(scale=scale, per_token_scale=per_token_scale)
        check("x", x, HALF)
        scale, offset = _only("antiquant_scale", antiquant_scale), _only("antiquant_offset", antiquant_offset)
        for name, tensor in (("antiquant_scale", scale), ("antiquant_offset", offset)):
            check(name, tensor, x.dtype, by_channel, contiguous=True)
        offset, by_token = offset[:, None], 1
    return (_split_rows(x, (weight.double() + offset) * scale[:, None], None, None, groups) * by_token).to(
        dtype
    )


@emulates(*CHIPS)
def npu_grouped_matmul(
    x,
    weight,
    scale,
    per_token_scale,
    group_list,
    split_item,
    group_type,
    group_list_type,
    act_type,
    output_dtype,
    scale_dtype,
    per_token_scale_dtype,
    antiquant_scale,
    antiquant_offset,
    **rest,
):
    absent(**rest)
    one_of("split_item", split_item, 2, 3)
    one_of("group_type", group_type, 0, 2)
    one_of("act_type", act_type, 0)
    x, weight = _only("x", x), _only("weight", weight)
    if weight.dtype == torch.int8:
        one_of("group_type", group_type, 0)
        absent(scale_dtype=scale_dtype, per_token_scale_dtype=per_token_scale_dtype)
        groups, dtype = _groups(group_list, group_list_type, len(x)), _DTYPES.get(output_dtype, x.dtype)
        return [
            _on_integers(x, weight, groups, dtype, scale, per_token_scale, antiquant_scale, antiquant_offset)
        ]
    absent(antiquant_scale=antiquant_scale, antiquant_offset=antiquant_offset)
    check("x", x, (*FLOATS, *FP8), (None, None))
    if x.dtype in FP8:
        on_chips("A5")
        check("weight", weight, FP8)
        one_of("scale_dtype", scale_dtype, _E8M0)
        one_of("per_token_scale_dtype", per_token_scale_dtype, _E8M0)
        one_of("output_dtype", output_dtype, *_DTYPES)
        scales = _only("per_token_scale", per_token_scale), _only("scale", scale)
    else:
        check("weight", weight, x.dtype)
        absent(scale=scale, scale_dtype=scale_dtype)
        absent(per_token_scale=per_token_scale, per_token_scale_dtype=per_token_scale_dtype)
        require(output_dtype is None or _DTYPES.get(output_dtype) == x.dtype, "output_dtype must be x's")
        scales = None, None
    groups = _groups(group_list, group_list_type, x.shape[1 if group_type else 0])
    product = (_split_contraction if group_type else _split_rows)(x, weight, *scales, groups)
    return [product.to(_DTYPES.get(output_dtype, x.dtype))]
