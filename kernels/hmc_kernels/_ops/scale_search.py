"""Weights to integers or FP4, with no calibration data: each group takes the scale with the least error."""

import math
from typing import Annotated

import torch
from torch import Tensor

from hmc_kernels._core.checks import QUANTIZABLE, check, check_rank
from hmc_kernels._core.compare import Error, measure
from hmc_kernels._core.decode import E2M1, PIECE, decode, encode, pack_nibbles
from hmc_kernels._core.operator import KernelOperator, Needs
from hmc_kernels._core.quantized import BLOCK, FORMATS, FP8, Format, QuantizedWeight
from hmc_kernels._core.records import NoGrad, Record, Stored
from hmc_kernels._core.strides import Allocator
from hmc_kernels._options import require

#: The candidates, as the first, the last and the count of factors for the scale that just spans a group. A
#: smaller one clips the extremes, and a larger one may fall better on the values.
_FACTORS = {
    ("uint4", "float"): (0.8, 1.1, 32),
    ("uint8", "float"): (0.99, 1.05, 16),
    ("e2m1", "e4m3"): (0.8, 1.6, 14),
    ("e2m1", "e8m0"): (1, 2, 2),
}
_RANGES = {"e4m3": (2**-9, 448), "float16": (2**-24, 65504)}


def global_scale_for(amax: float) -> float:
    """NVFP4's divisor for values up to `amax`. As a power of two, it does not change how scales round."""
    return 2.0 ** min(math.floor(math.log2(448 * 4 / amax)), 100) if amax else 1.0


def quantize_with_search(
    x: Tensor,
    format: str,
    zero_points: bool = False,
    global_scale: float | None = None,
    backend: str = "auto",
) -> QuantizedWeight:
    """x [..., rows, columns], finite, in groups of 32 columns, or of 16 for NVFP4."""
    spec, rows = FORMATS[format], x.shape[:-1]
    size = 16 if spec.global_scale else BLOCK
    require(x.shape[-1] % size == 0, f"{x.shape[-1]} columns are no multiple of {size}")
    groups = x.detach().reshape(-1, size)
    factors = torch.linspace(
        *_FACTORS[spec.element, "float" if spec.is_integer else spec.scale], device=x.device
    )
    call = ScaleSearch(
        x=groups if global_scale is None else groups.float() * global_scale,
        factors=factors.float(),
        format=format,
        asymmetric=zero_points,
    )
    out = call.apply(backend)
    scale, zero_point = out.scales.view(*rows, -1), out.zero_points
    if zero_point is not None:
        zero_point = (
            zero_point.view_as(scale) if spec.per_byte == 1 else pack_nibbles(zero_point.view_as(scale))
        )
    if spec.scale == "e8m0":
        scale = (scale.view(torch.int32) >> 23).to(torch.uint8)
    elif (dtype := spec.scale_dtypes[0]) in FP8:
        scale = encode(scale, dtype).view(dtype)
    else:
        scale = scale.to(dtype)
    divisor = None if global_scale is None else out.scales.new_full((*rows, 1), global_scale)
    return QuantizedWeight(out.codes.view(*rows, -1), scale, format, (1, size), False, zero_point, divisor)


def _round_fraction(x: Tensor, fraction_bits: int, least_normal: float) -> Tensor:
    power = (x.abs().clamp(min=least_normal).view(torch.int32) & 0x7F800000).view(torch.float32)
    step = power * 2.0**-fraction_bits
    return (x / step).round_().mul_(step)


def _nearest_scale(x: Tensor, spec: Format) -> Tensor:
    x = x.clamp(*_RANGES.get(spec.scale, (2**-126, None)))
    if spec.scale == "e8m0":  # rounded down
        return (x.view(torch.int32) & 0x7F800000).view(torch.float32)
    return _round_fraction(x, 3, 2**-6) if spec.scale == "e4m3" else x.to(spec.scale_dtypes[0]).float()


def _nearest(x: Tensor, zero: Tensor, spec: Format) -> Tensor:
    """x and the result are in units of the scale."""
    if spec.is_integer:
        return x.clamp(-zero, 2 * spec.middle - 1 - zero).round_()
    return _round_fraction(x.clamp(-6, 6), 1, 1)


class Searched(Record):
    codes: Tensor  # packed
    scales: Tensor  # in float32
    zero_points: Tensor | None = None  # one to a byte


class ScaleSearch(KernelOperator[Searched]):
    """x is [groups, 16 or 32]. Of candidates with equal errors, backends may take different ones."""

    name = "scale_search"

    x: NoGrad[Tensor]
    factors: NoGrad[Tensor]
    format: Annotated[str, Stored("weight_format")]
    asymmetric: bool = False

    def check(self) -> None:
        spec = FORMATS.get(self.format)
        if spec is None or spec.qdata_dtypes[0] in FP8 or (self.asymmetric and not spec.is_integer):
            raise ValueError(f"{self.format!r} is no format of integers, nor one of FP4 without zero points")
        x = check_rank("x", self.x, "groups, size", QUANTIZABLE)
        require(x.shape[1] in (16, BLOCK), f"a group has 16 or {BLOCK} values, not {x.shape[1]}")
        check("factors", self.factors, "candidates", (self.factors.numel(),), x, (torch.float32,))

    def outputs(self, empty: Allocator, needs: Needs) -> Searched:
        x, (groups, size) = self.x, self.x.shape
        return Searched(
            codes=empty(x, (groups, size // FORMATS[self.format].per_byte), torch.uint8),
            scales=empty(x, (groups,), torch.float32),
            zero_points=empty(x, (groups,), torch.uint8) if self.asymmetric else None,
        )

    def choice_errors(self, got: Searched, want: Searched, allowed: float) -> dict[str, Error]:
        """By how far each group is left from its values."""
        spec = FORMATS[self.format]

        def distances(out: Searched) -> list[Tensor]:
            zero = spec.middle * spec.is_integer if out.zero_points is None else out.zero_points[:, None]
            return [((decode(out.codes, spec) - zero) * out.scales[:, None] - self.x).norm(dim=1)]

        return dict.fromkeys(vars(want), measure(distances(got), distances(want), allowed))

    def _best(self, x: Tensor, spec: Format) -> tuple[Tensor, Tensor]:
        """Each group's scale and zero point."""
        top = 2 * spec.middle - 1
        least, most = x.amin(1, keepdim=True).clamp_(max=0), x.amax(1, keepdim=True).clamp_(min=0)
        spanning = torch.maximum(-least, most) / (spec.middle - 1 if spec.is_integer else 6)
        spanning = most / top - least / top if self.asymmetric else spanning
        first = _nearest_scale(spanning, spec)
        best = torch.full_like(first, math.inf), first, torch.full_like(first, spec.middle)
        for factor in self.factors:
            scale = _nearest_scale(spanning * factor, spec)
            scaled, below = x * (1 / scale), (spec.middle - 1 - (least / scale + most / scale) / 2).round_()
            for zero in (below.clamp(0, top), (below + 1).clamp(0, top)) if self.asymmetric else (best[2],):
                error = (scaled - _nearest(scaled, zero, spec)).square_().sum(1, keepdim=True)
                error *= (scale / first).square()
                better = error < best[0]
                best = error.where(better, best[0]), scale.where(better, best[1]), zero.where(better, best[2])
        return best[1:]

    def reference(self, out: Searched) -> None:
        spec, step = FORMATS[self.format], PIECE // BLOCK
        for start in range(0, len(self.x), step):
            x = self.x[piece := slice(start, start + step)].float()
            scale, zero = self._best(x, spec)
            values = _nearest(x * (1 / scale), zero, spec)
            if spec.is_integer:
                codes = (values + zero).byte()
            else:
                codes = (torch.bucketize(values.abs(), values.new_tensor(E2M1)) + 8 * (values < 0)).byte()
            out.codes[piece], out.scales[piece] = (
                codes if spec.per_byte == 1 else pack_nibbles(codes),
                scale[:, 0],
            )
            if out.zero_points is not None:
                out.zero_points[piece] = zero[:, 0]
