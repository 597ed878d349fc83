"""Finds a checkpoint's quantized matrices from its headers, and checks that each one's tensors add up."""

import functools
import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor

from hmc_hf._quantized.files import DTYPES, CheckpointError, Entry, Reader
from hmc_hf._quantized.layouts import E8M0, LAYOUTS, Layout, Scheme, key_of
from hmc_hf._quantized.lazy import Read, Stored
from hmc_hf._quantized.packing import held_bits
from hmc_kernels._core.quantized import (
    BLOCK,
    FORMATS,
    MXFP4,
    count_blocks,
    fp8_format,
    integer_format,
    scales_shape,
    zero_points_shape,
)
from hmc_patches.quantized.key_mappings import spread_rows

AGAIN = "download or export the checkpoint again"
_NARROW = ("F8_E4M3", "F8_E5M2", "U8", "I8")
_INTEGERS = ("I32", "I64")


class Matrix(NamedTuple):
    """Or a stack of them, as it will be in memory.

    Attributes:
        shape: Of its values.
        keys: The file's tensors that make it, or that it has been checked against.
        skipped: Those that are for quantizing its activations.
    """

    format: str
    block: tuple[int, int]
    shape: tuple[int, ...]
    parts: dict[str, Stored]
    keys: list[str]
    skipped: list[str]


def codes_of(key: str, entry: Entry) -> str | None:
    """The key of the weight whose codes these would be in some layout."""
    if entry.dtype == "I32" or entry.dtype in _NARROW:
        named = (layout.weight_key(key) for layout in LAYOUTS.values() if layout.codes != "{w}")
        return next(filter(None, named), key if entry.dtype in _NARROW else None)
    return None


class _Description:
    """One matrix under one scheme. `flips` says that its inputs run down its columns."""

    def __init__(self, reader: Reader, weight: str, scheme: Scheme, flips: bool) -> None:
        self.reader, self.entries, self.weight, self.scheme = reader, reader.entries, weight, scheme
        self.layout, self.flips, self.keys = LAYOUTS[scheme.layout], flips, list[str]()
        self.codes = key_of(self.layout.codes, weight)

    def refuse(self, key: str, fault: str, way_out: str = AGAIN) -> NoReturn:
        raise CheckpointError(f"{key} in {self.entries[key].file} {fault}: {way_out}")

    def take(self, what: str, names: Sequence[str], dtypes: Sequence[str]) -> str:
        keys = [key_of(name, self.weight) for name in names]
        if (key := next((key for key in keys if key in self.entries), None)) is None:
            fault = f"no shard holds its {what}, {' or '.join(keys)}. The weight is meaningless without it"
            self.refuse(self.codes, f"is packed ({self.entries[self.codes].dtype}), but {fault}")
        if self.entries[key].dtype not in dtypes:
            self.refuse(key, f"is {self.entries[key].dtype}, but must be {' or '.join(dtypes)}")
        self.keys.append(key)
        return key

    def expect(self, key: str, wanted: Sequence[int], why: str, loosely: bool = False) -> None:
        got, wanted = list(self.entries[key].shape), list(wanted)
        if got != wanted and not (loosely and [n for n in got if n != 1] == [n for n in wanted if n != 1]):
            self.refuse(key, f"has shape {got}, but {why} need {wanted}")

    def values_shape(self) -> tuple[int, ...]:
        layout, entry, bits = self.layout, self.entries[self.codes], self.scheme.bits
        if layout.codes.endswith("_blocks") and len(entry.shape) == 4 and entry.shape[3] == BLOCK // 2:
            return (*entry.shape[:2], entry.shape[2] * BLOCK)
        if len(entry.shape) < 2 or 0 in entry.shape or (layout.element == "integer" and len(entry.shape) > 2):
            self.refuse(self.codes, f"has shape {list(entry.shape)}, which is no matrix's")
        if layout.shape is None:
            return layout.packing.values_shape(entry.shape, bits)
        self.expect(key := self.take("shape", [layout.shape], _INTEGERS), [2], "its two axes")
        shape = tuple(self.reader.read(key).tolist())
        self.expect(
            self.codes, layout.packing.shape(shape, bits), f"the {list(shape)} in {key}, at {bits} bits,"
        )
        return shape

    def scales(self, shape: tuple[int, ...], block: tuple[int, int], height: int) -> Stored:
        """Each of a block's rows gets its own copy, if the `height` in memory is 1."""
        layout, key = self.layout, self.take("scale", self.layout.scales, self.layout.scale_dtypes)
        entry, blocks = self.entries[key], scales_shape(shape, block)
        on_disk = blocks[::-1] if layout.packing.transposed else blocks
        if math.prod(entry.shape) == 1 and not any(self.scheme.block):  # one for a whole stack
            blocks = on_disk = (1,) * len(blocks)
        why = f"blocks of {block[0]} by {block[1]} over a weight of {list(shape)}"
        if (
            len(entry.shape) == 2
            and entry.shape[0] > on_disk[0] > 1 < block[0]
            and entry.shape[1:] == on_disk[1:]
        ):
            fault = f"has shape {list(entry.shape)}, but {why} need {list(on_disk)}"
            self.refuse(key, fault, f"if they restart at each head, {UNSETTLED}. Otherwise {AGAIN}")
        self.expect(key, on_disk, why, layout.loose_scales)
        divisor = layout.divisor and self.take("input scale", [layout.divisor], ("F32", "BF16", "F16"))
        if divisor:
            self.expect(divisor, [1], "all its outputs", loosely=True)
        dtype = DTYPES[entry.dtype]
        if divisor or (layout.element == "fp8" and entry.dtype not in E8M0):
            dtype = torch.float32
        wanted = scales_shape(shape, (height, block[1]))
        if entry.shape == wanted and not (divisor or layout.packing.transposed):
            return Stored.as_it_is(key, dtype, wanted)

        def convert(read: Read) -> Tensor:
            scales = read(key)
            scales = scales.int().view(torch.float32) if scales.dtype == torch.int64 else scales.to(dtype)
            scales = scales.T if layout.packing.transposed else scales.reshape(blocks)
            scales = scales / read(divisor).float().reshape(()) if divisor else scales
            return (spread_rows(scales, block[0], shape[-2]) if height < block[0] else scales).expand(wanted)

        return Stored(dtype, wanted, convert)

    def zero_points(self, shape: tuple[int, ...], block: tuple[int, int], format: str) -> Stored:
        layout, bits, blocks = self.layout, self.scheme.bits, scales_shape(shape, block)
        key = self.take("zero point", [str(layout.zero_point)], layout.dtypes)
        on_disk = layout.zero_packing.shape(blocks, bits)
        self.expect(key, on_disk, f"{list(blocks)} zero points of {bits} bits", layout.loose_scales)

        def convert(read: Read) -> Tensor:
            return spread_rows(
                layout.zero_packing.read(read(key).reshape(on_disk), blocks, bits), block[0], shape[0]
            )

        return Stored(torch.uint8, zero_points_shape((shape[0], blocks[1]), FORMATS[format]), convert)

    def global_scales(self, shape: tuple[int, ...]) -> Stored:
        key = self.take("scale for the tensor", [str(self.layout.global_scale)], ("F32",))
        self.expect(key, [1], "all its blocks", loosely=True)
        rows = (*shape[:-1], 1)
        return Stored(torch.float32, rows, lambda read: read(key).reshape(()).expand(rows))

    def check_what_is_implied(self, columns: int, width: int) -> None:
        layout = self.layout
        if layout.group_index and key_of(layout.group_index, self.weight) in self.entries:
            self.expect(
                key := self.take("group index", [layout.group_index], _INTEGERS), [columns], "its inputs"
            )
            if not torch.equal(self.reader.read(key).long(), torch.arange(columns, device="cpu") // width):
                self.refuse(key, f"does not put each run of {width} inputs in one group", IN_ORDER)
        if layout.offset:
            key = self.take("offset", [layout.offset], ("F32", "BF16", "F16"))
            self.expect(
                key, self.entries[self.keys[1 + bool(layout.shape)]].shape, "its scales", loosely=True
            )
            if self.reader.read(key).any():
                self.refuse(
                    key, "is not zero, and no reader agrees on what it means", "quantize it symmetrically"
                )

    def matrix(self) -> Matrix:
        layout, bits = self.layout, self.scheme.bits
        entry = self.entries[self.take("codes", [layout.codes], layout.dtypes)]
        shape, is_fp8 = self.values_shape(), layout.element == "fp8"
        sizes = zip(self.scheme.block[:: -1 if self.flips else 1], shape[-2:], strict=True)
        height, width = (size or count_blocks(whole) * BLOCK for size, whole in sizes)
        # Only FP8 has blocks of several rows in memory, and only those that its scheme spells out.
        kept = height if is_fp8 and (all(self.scheme.block) or width == 1) else 1
        parts = {"scale": self.scales(shape, (height, width), kept)}
        if is_fp8:
            format = fp8_format(DTYPES[entry.dtype], parts["scale"].dtype)
        elif layout.element == "e2m1":
            format = layout.format or MXFP4
        else:
            format = integer_format(held_bits(bits), parts["scale"].dtype)
        if not is_fp8 and shape[-1] % (BLOCK if format == MXFP4 else 2):
            way_out = "leave that layer unquantized"
            self.refuse(
                self.codes, f"has {shape[-1]} inputs, which do not fill whole blocks or bytes", way_out
            )
        if layout.element == "integer":
            held = (shape[0], shape[1] // FORMATS[format].per_byte)
            convert = lambda read: layout.packing.read(read(self.codes), shape, bits)  # noqa: E731
            is_view = layout.packing.is_view(bits)
            same = self.codes if is_view and entry.nbytes == math.prod(held) else None
            parts["qdata"] = Stored(torch.uint8, held, convert, is_view=is_view, bytes_of=same)
        else:
            parts["qdata"] = Stored.as_it_is(self.codes, DTYPES[entry.dtype], entry.shape)
        if self.scheme.zero_point:
            parts["zero_point"] = self.zero_points(shape, (height, width), format)
        if layout.global_scale:
            parts["global_scale"] = self.global_scales(shape)
        self.check_what_is_implied(shape[-1], width)
        others = (key_of(name, self.weight) for name in layout.for_activations)
        skipped = [key for key in others if key in self.entries and key not in self.keys]
        return Matrix(format, (kept, width), shape, parts, self.keys, skipped)


IN_ORDER = (
    "hmc_hf runs no weights that are grouped in the order of their activations, so use a copy without that"
)
UNSETTLED = "as MiMo-V2-Flash's may, readers disagree on their meaning, so use a copy in another format"


class Matrices:
    """
    Attributes:
        codes: For each quantized weight's key, that of its codes.
    """

    def __init__(self, reader: Reader, schemes: Sequence[Scheme]) -> None:
        self.reader, entries = reader, reader.entries
        self.codes = {weight: key for key, entry in entries.items() if (weight := codes_of(key, entry))}
        # Narrow scales and zero points look like codes.
        names = {name for layout in LAYOUTS.values() for name in (*layout.scales, layout.zero_point) if name}
        for key in {key_of(name, weight) for weight in self.codes for name in names} & self.codes.keys():
            del self.codes[key]
        self._by_name: dict[str, list[Scheme]] = defaultdict(list)
        self._by_pattern: list[tuple[re.Pattern[str], Scheme]] = []
        distinct: dict[Scheme, None] = {}
        for named in sorted(schemes, key=lambda scheme: bool(scheme.targets)):
            scheme = named._replace(block=tuple(named.block), targets=())
            distinct[scheme] = None
            for target in named.targets:
                if target.startswith("re:"):
                    self._by_pattern.append((re.compile(target[3:]), scheme))
                else:
                    self._by_name[target].append(scheme)
        self.schemes = list(distinct)  # those that name no module come first

    def _fits(self, weight: str, layout: Layout) -> bool:
        key = self.codes[weight]
        return key == key_of(layout.codes, weight) and self.reader.entries[key].dtype in layout.dtypes

    def _schemes_for(self, weight: str) -> list[Scheme]:
        """A writer may have known the module by another name, so where none names it, shapes decide."""
        module = weight.removesuffix(".weight")
        for schemes in (
            self._by_name.get(module, ()),
            [scheme for pattern, scheme in self._by_pattern if pattern.match(module)],
            self.schemes,
        ):
            if fitting := [scheme for scheme in schemes if self._fits(weight, LAYOUTS[scheme.layout])]:
                return fitting
        entry, layouts = self.reader.entries[self.codes[weight]], sorted({one.layout for one in self.schemes})
        raise CheckpointError(
            f"{self.codes[weight]} in {entry.file} is {entry.dtype}, but the config names only "
            f"{' and '.join(layouts)}, whose codes are stored otherwise: {AGAIN}"
        )

    def describe(self, weight: str, flips: bool = False) -> Matrix:
        errors = []
        for scheme in self._schemes_for(weight):
            try:
                return _Description(self.reader, weight, scheme, flips).matrix()
            except CheckpointError as error:
                errors.append(error)
        raise errors[0]

    @functools.cached_property
    def plain(self) -> Mapping[str, Entry]:
        """The other tensors, among which are the scales."""
        codes = set(self.codes.values())
        return {key: entry for key, entry in self.reader.entries.items() if key not in codes}
