"""The table of weight formats, and the weight that is stored in one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hmc_kernels._core.records import NoGrad

#: The values that share an MXFP8 or MXFP4 scale.
BLOCK = 32
ROWWISE, COLUMNWISE = (1, BLOCK), (BLOCK, 1)
FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
PARTS = ("qdata", "scale", "zero_point", "global_scale")
_BYTES = (torch.uint8, torch.int8)
#: A byte b is worth 2^(b - 127), and 255 is NaN.
_E8M0 = (torch.uint8, torch.float8_e8m0fnu)


class Format(NamedTuple):
    """
    Attributes:
        element: What a code is, as `Coding` in csrc/api.h names it.
        per_byte: The codes in a byte. The first is in the low bits.
        scale: What a scale is, as `ScaleType` names it.
        qdata_dtypes: Those in which the codes may be held. New ones take the first, and so do new scales.
        unit: The width of a block is a multiple of this.
        global_scale: Whether a second scale, for a whole row, "multiplies" or "divides" the blocks' scales.
    """

    element: str
    per_byte: int
    scale: str
    qdata_dtypes: tuple[torch.dtype, ...]
    scale_dtypes: tuple[torch.dtype, ...]
    unit: int = BLOCK
    global_scale: str | None = None

    @property
    def is_integer(self) -> bool:
        return self.element.startswith("uint")

    @property
    def middle(self) -> int:
        """The zero point of an integer that has none stored."""
        return 1 << (8 // self.per_byte - 1)


def integer_format(bits: int, scale: torch.dtype) -> str:
    return f"uint{bits}_{str(scale).removeprefix('torch.')}"


NVFP4, MODELOPT_NVFP4 = "e2m1_e4m3_divided", "e2m1_e4m3_multiplied"
FORMATS = {
    "e4m3_e8m0": Format("e4m3", 1, "e8m0", (torch.float8_e4m3fn,), _E8M0),
    "e5m2_e8m0": Format("e5m2", 1, "e8m0", (torch.float8_e5m2,), _E8M0),
    "e2m1_e8m0": Format("e2m1", 2, "e8m0", _BYTES, _E8M0),
    "e4m3_float32": Format("e4m3", 1, "float32", (torch.float8_e4m3fn,), (torch.float32,)),
    "e5m2_float32": Format("e5m2", 1, "float32", (torch.float8_e5m2,), (torch.float32,)),
    "e2m1_float32": Format("e2m1", 2, "float32", _BYTES, (torch.float32,)),
    NVFP4: Format("e2m1", 2, "e4m3", _BYTES, (torch.float8_e4m3fn,), 16, "divides"),
    MODELOPT_NVFP4: Format("e2m1", 2, "e4m3", _BYTES, (torch.float8_e4m3fn,), 16, "multiplies"),
    **{
        f"uint{bits}_{scale}": Format(
            f"uint{bits}", 8 // bits, scale, (torch.uint8,), (getattr(torch, scale),), 16
        )
        for bits in (4, 8)
        for scale in ("float32", "bfloat16", "float16")
    },
}
MXFP8, MXFP4 = "e4m3_e8m0", "e2m1_e8m0"


def fp8_format(element: torch.dtype, scale: torch.dtype = torch.uint8) -> str:
    """The public interface names 8-bit floats and their scales by torch's dtypes."""
    name = "e5m2" if element == torch.float8_e5m2 else "e4m3"
    return f"{name}_{'float32' if scale == torch.float32 else 'e8m0'}"


def version_1_format(qdata: Tensor, scale: Tensor) -> str:
    """Dumps and pickles of version 1 name no format. Each of the six that they could hold has its dtypes."""
    name = fp8_format(qdata.dtype, scale.dtype)
    return name.replace("e4m3", "e2m1") if qdata.dtype in _BYTES else name


def count_blocks(size: int, block: int = BLOCK) -> int:
    return (size + block - 1) // block


def zero_points_shape(scales: Sequence[int], spec: Format) -> tuple[int, ...]:
    return (*scales[:-1], count_blocks(scales[-1], spec.per_byte))


def grouped_scale_rows(rows: int, groups: int) -> int:
    """Group g's scales start at row `start // 32 + g`, so the groups' sizes do not change their shape."""
    return rows // BLOCK + groups


def scales_shape(shape: Sequence[int], block: tuple[int, int], groups: int | None = None) -> tuple[int, ...]:
    *batch, rows, columns = shape
    height = count_blocks(rows, block[0]) if groups is None else grouped_scale_rows(rows, groups)
    return (*batch, height, count_blocks(columns, block[1]))


@dataclass(slots=True, eq=False)
class QuantizedWeight:
    """A matrix or a stack of them: value[r, c] = code[r, c] * scale[r // block[0], c // block[1]].

    `format` names a row of `FORMATS`. With `transposed` it stands for the transpose of that, which no view of
    4-bit codes could express.

    Attributes:
        zero_point: Of integers, subtracted from the codes. It has the shape of the scales, and is packed like
            the codes.
        global_scale: [..., rows, 1] in float32, if the format has one. So matrices join with theirs intact.
    """

    qdata: NoGrad[Tensor]
    scale: NoGrad[Tensor]
    format: str
    block: tuple[int, int]
    transposed: bool = False
    zero_point: NoGrad[Tensor | None] = None
    global_scale: NoGrad[Tensor | None] = None

    @property
    def spec(self) -> Format:
        return FORMATS[self.format]

    @property
    def stored_shape(self) -> tuple[int, ...]:
        """Of the values, before any transpose."""
        return (*self.qdata.shape[:-1], self.qdata.shape[-1] * self.spec.per_byte)

    @property
    def shape(self) -> tuple[int, ...]:
        *batch, rows, columns = self.stored_shape
        return (*batch, columns, rows) if self.transposed else (*batch, rows, columns)

    @property
    def mT(self) -> "QuantizedWeight":
        rest = not self.transposed, self.zero_point, self.global_scale
        return QuantizedWeight(self.qdata, self.scale, self.format, self.block, *rest)

    @property
    def takes_int8(self) -> bool:
        """Whether, as [outputs, inputs], it can multiply 8-bit activations in integers."""
        return self.qdata.dtype not in FP8 and self.block[0] == 1 and not self.transposed

    @property
    def parts(self) -> dict[str, Tensor]:
        """The tensors that it has."""
        return {name: tensor for name in PARTS if (tensor := getattr(self, name)) is not None}

    def with_parts(self, parts: Mapping[str, Any]) -> "QuantizedWeight":
        return replace(self, **parts)

    def split(self, sizes: int | list[int]) -> list["QuantizedWeight"]:
        """Along the first axis. Each part is cut into as many pieces as the codes, or into the same sizes."""
        parts, rows = self.parts, len(self.qdata)
        cut = (t.split(sizes * len(t) // rows if isinstance(sizes, int) else sizes) for t in parts.values())
        return [self.with_parts(dict(zip(parts, piece, strict=True))) for piece in zip(*cut, strict=True)]

    def by_head(self, heads: int, rows: slice) -> "QuantizedWeight | None":
        """These rows of each head's share of a matrix, as a stack. None if that would cut through a block."""
        height, each = self.block[0], len(self.qdata) // heads
        if self.transposed or any(edge % height for edge in (each, *rows.indices(each)[:2])):
            return None
        start, stop, _ = rows.indices(each)
        stacks = {name: t.unflatten(0, (heads, -1)) for name, t in self.parts.items()}
        return self.with_parts(
            {name: t[:, start * t.shape[1] // each : stop * t.shape[1] // each] for name, t in stacks.items()}
        )

    def flipped(self) -> "QuantizedWeight":
        """The same values, from the transposed views of its scales and of its codes, which must be FP8."""
        block, transposed = self.block[::-1], not self.transposed
        return QuantizedWeight(self.qdata.mT, self.scale.mT, self.format, block, transposed)

    def __getitem__(self, index: int | slice | Tensor) -> "QuantizedWeight":
        """Along the first axis, which the codes and the scales must share."""
        return self.with_parts({name: tensor[index] for name, tensor in self.parts.items()})


Weight = Tensor | QuantizedWeight
