"""The structs of csrc/api.h, field by field, and how tensors go into them."""

from ctypes import Structure, c_double, c_int64, c_void_p
from typing import Any

import torch
from torch import Tensor

from hmc_kernels._packed import BLOCK, FP4, Packed

DTYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
CODINGS = {torch.float8_e4m3fn: 2, torch.float8_e5m2: 3, **dict.fromkeys(FP4, 4)}


def _struct(name: str, *groups: tuple[type, str]) -> Any:
    fields = [(field, kind) for kind, names in groups for field in names.split()]
    return type(name, (Structure,), {"_fields_": fields, "__slots__": ()})


View = _struct("View", (c_void_p, "data"), (c_int64, "dtype batch_stride row_stride column_stride"))
Packing = _struct(
    "Packing",
    (c_int64, "coding"),
    (c_void_p, "scales"),
    (c_int64, "float_scales batch_stride row_stride column_stride block_rows block_columns"),
)
Groups = _struct("Groups", (c_int64, "count"), (c_void_p, "ends"))
QuantizeArgs = _struct(
    "QuantizeArgs",
    (c_int64, "batch rows columns"),
    (View, "values"),
    (Groups, "groups"),
    (c_int64, "coding ceil_scales column_scale_rows"),
    (c_void_p, "row_codes row_scales column_codes column_scales"),
    (View, "codes"),
    (Packing, "packing"),
)
RouteArgs = _struct(
    "RouteArgs",
    (c_int64, "tokens experts top_k score normalize"),
    (c_double, "scale epsilon min_sum"),
    (View, "logits weights"),
    (c_void_p, "indices"),
    (c_int64, "groups top_groups group_top"),
    (c_double, "group_fill"),
    (c_int64, "select_on_logits score_precision choice_precision"),
    (View, "bias vision_bias"),
    (c_void_p, "vision_mask hash_table token_ids"),
    (c_int64, "vocabulary"),
    (View, "grad_logits"),
)
ActivationArgs = _struct(
    "ActivationArgs",
    (c_int64, "function interleaved"),
    (c_double, "alpha up_offset limit"),
    (c_int64, "limit_after"),
    (c_double, "gate_cap up_cap"),
)
LowRankArgs = _struct(
    "LowRankArgs",
    (c_int64, "rank"),
    (c_double, "scale"),
    (View, "inward outward narrow grad_inward grad_outward"),
)
MoeArgs = _struct(
    "MoeArgs",
    (c_int64, "tokens top_k experts hidden width"),
    (ActivationArgs, "activation"),
    (View, "x"),
    (c_void_p, "indices"),
    (View, "weights gate_up down gate_up_bias down_bias projected y"),
    (View, "grad_x grad_weights grad_gate_up grad_down grad_gate_up_bias grad_down_bias"),
    (Packing, "gate_up_packing down_packing"),
    (c_void_p, "projected_codes projected_scales"),
    (LowRankArgs, "gate_up_update down_update"),
)
CrossEntropyArgs = _struct(
    "CrossEntropyArgs",
    (c_int64, "rows columns vocabulary"),
    (c_double, "scale cap label_smoothing"),
    (View, "logits"),
    (c_void_p, "labels log_sums losses weights"),
)
LinearArgs = _struct(
    "LinearArgs",
    (c_int64, "rows outputs inputs"),
    (View, "x weight bias y grad_x grad_weight"),
    (Packing, "packing"),
    (Groups, "groups"),
)
RmsNormArgs = _struct(
    "RmsNormArgs",
    (c_int64, "rows width"),
    (c_double, "epsilon weight_offset"),
    (c_int64, "round_before_weight"),
    (View, "x weight y grad_x grad_weight"),
)
Heads = _struct("Heads", (View, "view"), (c_int64, "entry_stride"))
RotaryArgs = _struct(
    "RotaryArgs",
    (c_int64, "batch heads positions width key_heads rotated transposed"),
    (View, "cos sin"),
    (Heads, "q k q_out k_out"),
)
AttentionArgs = _struct(
    "AttentionArgs",
    (c_int64, "batch heads queries width key_heads keys value_width causal"),
    (c_double, "scale"),
    (c_void_p, "log_sums"),
    (Heads, "q k v out grad_out grad_q grad_k grad_v"),
    (c_void_p, "mask"),
    (c_int64, "mask_batch_stride mask_row_stride"),
)
PairRotaryArgs = _struct(
    "PairRotaryArgs",
    (c_int64, "batch positions heads width rotated inverse normalize"),
    (c_double, "epsilon"),
    (View, "cos sin x y grad_x"),
)
MhcArgs = _struct(
    "MhcArgs",
    (c_int64, "tokens streams hidden mixes iterations"),
    (c_double, "epsilon norm_epsilon clamp_min clamp_max post_scale post_epsilon"),
    (c_int64, "round_before_gain"),
    (View, "x y"),
    (c_void_p, "last_pre last_post last_comb phi alpha bias gain"),
    (View, "x_out"),
    (c_void_p, "cache"),
    (View, "out"),
    (c_void_p, "pre post comb"),
    (View, "grad_x_out grad_x grad_y"),
    (c_void_p, "grad_last_pre grad_last_post grad_last_comb grad_phi grad_alpha grad_bias grad_gain"),
)
KeysArgs = _struct(
    "KeysArgs",
    (View, "rows"),
    (c_int64, "count"),
    (c_void_p, "spans indices"),
    (c_int64, "slots"),
    (c_void_p, "shares"),
    (View, "grad"),
)
MlaArgs = _struct(
    "MlaArgs",
    (c_int64, "queries heads width"),
    (c_double, "scale"),
    (View, "q out"),
    (KeysArgs, "original compressed"),
    (c_void_p, "sinks log_sums"),
    (View, "grad_out grad_q"),
    (c_void_p, "grad_sinks"),
)
IndexerArgs = _struct(
    "IndexerArgs",
    (c_int64, "queries heads width"),
    (View, "q"),
    (c_void_p, "weights"),
    (KeysArgs, "keys"),
    (c_void_p, "largest mass"),
    (c_int64, "top_k"),
    (c_void_p, "picks scores target"),
    (c_int64, "main_heads main_width keys_per_entry"),
    (c_double, "scale"),
    (View, "main_q main_keys"),
    (c_void_p, "log_sums"),
    (View, "grad_q"),
    (c_void_p, "grad_weights loss"),
)

ROUNDED = Packing(coding=1)
_ABSENT, _ONE_GROUP = View(), Groups()
LOW_ADDRESS = 1 << 42  # without storage a tensor's address is just its offset, which stays below this


def has_storage(tensor: Tensor) -> bool:
    return tensor.data_ptr() > tensor.storage_offset() * tensor.element_size()


class Operands:
    """Describes tensors to a kernel, and keeps alive the copies made of those that it could not read."""

    __slots__ = ("_held",)

    def __init__(self) -> None:
        self._held: list[Tensor] = []

    def address(self, tensor: Tensor) -> int:
        address = tensor.data_ptr()
        if address < LOW_ADDRESS and tensor.numel() and not has_storage(tensor):
            raise ValueError(
                f"a tensor of shape {list(tensor.shape)} has no storage: was it freed or sharded?"
            )
        self._held.append(tensor)
        return address

    def view(self, tensor: Tensor | None, either_axis: bool = False) -> Any:
        """Up to three axes. The last is made contiguous, unless `either_axis` and the middle one is."""
        if tensor is None:
            return _ABSENT
        if tensor.dtype == torch.float64:  # a bias or gain beside narrower activations
            tensor = tensor.float()
        strides = tensor.stride()
        if strides[-1] != 1 and not (either_axis and strides[-2] == 1):
            tensor = tensor.contiguous()
            strides = (*tensor.stride()[:-1], 1)
        return View(self.address(tensor), DTYPES[tensor.dtype], *(0, 0, *strides)[-3:])

    def packed(self, packed: Packed, either_axis: bool = True) -> tuple[Any, Any]:
        """The view of the codes, and their packing."""
        codes, scales, (height, width) = packed.codes, packed.scales, packed.block
        halves, strides = codes.dtype in FP4, codes.stride()
        by_column = either_axis and strides[-2] == 1 and not halves and (height == 1 or height % BLOCK == 0)
        if strides[-1] != 1 and not by_column:
            codes = codes.contiguous()
            strides = (*codes.stride()[:-1], 1)
        batch, row, column = (0, *strides)[-3:]
        if halves:
            batch, row = 2 * batch, 2 * row
        scale_batch, scale_row, scale_column = (0, *scales.stride())[-3:]
        if packed.transposed:
            row, column, scale_row, scale_column, height, width = (
                column,
                row,
                scale_column,
                scale_row,
                width,
                height,
            )
        floats = scales.dtype == torch.float32
        return View(self.address(codes), 0, batch, row, column), Packing(
            CODINGS[codes.dtype],
            self.address(scales),
            floats,
            scale_batch,
            scale_row,
            scale_column,
            height,
            width,
        )

    def groups(self, ends: Tensor | None) -> Any:
        return _ONE_GROUP if ends is None else Groups(len(ends), self.array(ends))

    def rows(self, tensor: Tensor) -> Any:
        """[..., N] as a matrix."""
        if not tensor.is_contiguous():
            return self.view(tensor.reshape(-1, tensor.shape[-1]))
        return View(self.address(tensor), DTYPES[tensor.dtype], 0, tensor.shape[-1], 1)

    def heads(self, tensor: Tensor) -> Any:
        """[batch, head, position, width]"""
        if tensor.stride(3) != 1:
            tensor = tensor.contiguous()
        entry, head, position, _ = tensor.stride()
        return Heads(View(self.address(tensor), DTYPES[tensor.dtype], head, position, 1), entry)

    def array(self, tensor: Tensor | None, dtype: torch.dtype = torch.int64) -> int | None:
        if tensor is None:
            return None
        return self.address((tensor if tensor.dtype == dtype else tensor.to(dtype)).contiguous())

    def floats(self, tensor: Tensor | None) -> int | None:
        return self.array(tensor, torch.float32)
