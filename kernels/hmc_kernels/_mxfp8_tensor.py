"""`MXFP8Tensor`, and the function that makes one."""

from dataclasses import dataclass

import torch
from torch import Tensor

from hmc_kernels._core.checks import FLOATS, QUANTIZABLE, check_dtype, check_tensor, group_ends
from hmc_kernels._core.quantized import COLUMNWISE, FP8, ROWWISE, QuantizedWeight, fp8_format
from hmc_kernels._ops.quantize import Quantize, dequantize
from hmc_kernels._options import require

_ROUNDINGS = ("ceil", "floor")


@dataclass(frozen=True, kw_only=True, eq=False)
class MXFP8Tensor:
    """A matrix [..., M, K] as 8-bit codes with an E8M0 scale for every 32, in one or two directions.

    It carries no gradient. A direction that it lacks has None for its data and its scale.

    Attributes:
        dtype: That of the original values.
        rowwise_data: Codes [..., M, K] whose blocks run along K, with `rowwise_scale` [..., M, ceil(K / 32)].
        columnwise_data: Codes [..., M, K] whose blocks run along M, with `columnwise_scale` [..., ceil(M /
            32), K].
        group_ends: Where column-wise blocks restart [G]. `columnwise_scale` is then [M // 32 + G, K], and
            group g's scales start at row start // 32 + g.
    """

    dtype: torch.dtype
    rowwise_data: Tensor | None = None
    rowwise_scale: Tensor | None = None
    columnwise_data: Tensor | None = None
    columnwise_scale: Tensor | None = None
    group_ends: Tensor | None = None

    def __post_init__(self) -> None:
        check_dtype("dtype", self.dtype, FLOATS)
        held = [name for name in ("rowwise", "columnwise") if getattr(self, f"{name}_data") is not None]
        require(held, "an MXFP8Tensor needs rowwise_data or columnwise_data")
        for name in ("rowwise", "columnwise"):
            data, scale = getattr(self, f"{name}_data"), getattr(self, f"{name}_scale")
            require((data is None) == (scale is None), f"give both {name}_data and {name}_scale, or neither")
            if data is not None:
                check_dtype(f"{name}_data", data.dtype, FP8)
                require(data.shape == self.shape, "the two directions must have the same shape")
                require(
                    min(data.ndim, scale.ndim) >= 2,
                    f"{name}_data and {name}_scale need at least two axes, not {data.ndim} and {scale.ndim}",
                )

    @property
    def shape(self) -> torch.Size:
        data = self.columnwise_data if self.rowwise_data is None else self.rowwise_data
        assert data is not None
        return data.shape

    @property
    def mT(self) -> "MXFP8Tensor":
        """The transpose, as views. Row-wise becomes column-wise, and the reverse."""
        require(self.group_ends is None, "a grouped MXFP8Tensor has no transpose: use the layout 'TN'")
        tensors = (self.columnwise_data, self.columnwise_scale, self.rowwise_data, self.rowwise_scale)
        a, b, c, d = (None if tensor is None else tensor.mT for tensor in tensors)
        return MXFP8Tensor(
            dtype=self.dtype, rowwise_data=a, rowwise_scale=b, columnwise_data=c, columnwise_scale=d
        )

    def dequantize(
        self, dtype: torch.dtype | None = None, *, direction: str | None = None, backend: str = "auto"
    ) -> Tensor:
        """The values of `direction`, "rowwise" or "columnwise": by default the first that it holds."""
        check_dtype("dtype", dtype or self.dtype, FLOATS)
        direction = direction or ("columnwise" if self.rowwise_data is None else "rowwise")
        ends = self.group_ends if direction == "columnwise" else None
        return dequantize(
            self._quantized("the tensor", direction), dtype or self.dtype, ends=ends, backend=backend
        )

    def _quantized(self, name: str, direction: str) -> QuantizedWeight:
        require(
            direction in ("rowwise", "columnwise"),
            f"direction must be 'rowwise' or 'columnwise', not {direction!r}",
        )
        data = getattr(self, f"{direction}_data")
        require(data is not None, f"{name} has no {direction} data: quantize it with {direction}=True")
        scale, block = getattr(self, f"{direction}_scale"), ROWWISE if direction == "rowwise" else COLUMNWISE
        return QuantizedWeight(data, scale, fp8_format(data.dtype, scale.dtype), block)


def mxfp8_quantize(
    x: Tensor,
    *,
    rowwise: bool = True,
    columnwise: bool = False,
    element_dtype: torch.dtype = torch.float8_e4m3fn,
    scale_rounding: str = "ceil",
    group_list: Tensor | None = None,
    group_list_type: int = 0,
    backend: str = "auto",
) -> MXFP8Tensor:
    """Quantize x [..., M, K] in either direction, or in both in one pass. Each is made from the original
    values.

    A ragged last block acts as if padded with zeros. A block that holds NaN or Inf is NaN throughout.

    Args:
        element_dtype: `torch.float8_e4m3fn` or `torch.float8_e5m2`.
        scale_rounding: "ceil" never saturates. "floor" is the OCP rule, which clips a block's largest values
            by up to an eighth.
        group_list: Column-wise blocks restart at each of these groups of a matrix's rows.
        group_list_type: 0 if `group_list` holds cumulative ends, 1 if it holds counts.
    """
    check_tensor("x", x, QUANTIZABLE)
    check_dtype("element_dtype", element_dtype, FP8)
    require(x.ndim >= 2, f"x has shape {list(x.shape)}, but must be [..., M, K]")
    require(rowwise or columnwise, "ask for rowwise=True, columnwise=True or both")
    require(
        scale_rounding in _ROUNDINGS, f"unknown scale_rounding {scale_rounding!r}: use one of {_ROUNDINGS}"
    )
    ends = None
    if group_list is not None:
        require(columnwise and x.ndim == 2, "group_list needs columnwise=True, and an x of two axes")
        ends = group_ends(group_list, group_list_type, x)
    out = Quantize(
        x=x,
        rowwise=bool(rowwise),
        columnwise=bool(columnwise),
        ends=ends,
        format=fp8_format(element_dtype),
        ceil=scale_rounding == "ceil",
    ).apply(backend)
    return MXFP8Tensor(
        dtype=x.dtype,
        rowwise_data=None if out.by_row is None else out.by_row.qdata,
        rowwise_scale=None if out.by_row is None else out.by_row.scale,
        columnwise_data=None if out.by_column is None else out.by_column.qdata,
        columnwise_scale=None if out.by_column is None else out.by_column.scale,
        group_ends=ends,
    )
