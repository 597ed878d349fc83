"""How quantizers pack codes and zero points. Reading them only moves bits."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from hmc_kernels._core.decode import pack_nibbles, unpack_nibbles
from hmc_kernels._core.quantized import count_blocks


def held_bits(bits: int) -> int:
    """In memory, where narrower integers are widened around the same middle."""
    return 4 if bits <= 4 else 8


def _unpack(data: Tensor, bits: int, count: int) -> Tensor:
    """Each row of bytes is one stream of bits, lowest first."""
    if bits in (4, 8):
        return (unpack_nibbles(data) if bits == 4 else data)[..., :count]
    starts, data = torch.arange(count, device=data.device) * bits, functional.pad(data, (0, 1))
    pairs = data[..., starts // 8].int() | data[..., starts // 8 + 1].int() << 8
    return ((pairs >> (starts % 8).int()) & ((1 << bits) - 1)).byte()


def _transpose(data: Tensor, bits: int) -> Tensor:
    """Of a matrix of bytes or of nibbles."""
    if bits == 8:
        return data.T.contiguous()
    data = functional.pad(data, (0, 0, 0, len(data) % 2))
    even, odd = data[::2], data[1::2]
    return torch.stack(((even & 15) | odd << 4, even >> 4 | (odd & 240)), -1).flatten(1).T.contiguous()


class Packing(NamedTuple):
    """Of a matrix of [outputs, inputs], or of [outputs, groups]. In memory, bytes run along its rows.

    Attributes:
        word: The bits in an element of the tensor.
        transposed: The tensor's first axis is the inputs'.
        along_outputs: A word holds several outputs, not several inputs.
        signed: In two's complement. Otherwise the middle of the range is added.
        less_one: Each value is stored less one, and 0 as the largest.
        order: Where each of eight outputs lies in its word.
    """

    word: int = 8
    transposed: bool = False
    along_outputs: bool = False
    signed: bool = False
    less_one: bool = False
    order: tuple[int, ...] | None = None

    def shape(self, values: tuple[int, ...], bits: int) -> tuple[int, ...]:
        *batch, rows, columns = values
        sizes = [rows, columns]
        sizes[not self.along_outputs] = count_blocks(sizes[not self.along_outputs] * bits, self.word)
        return (*batch, *(sizes[::-1] if self.transposed else sizes))

    def values_shape(self, shape: tuple[int, ...], bits: int) -> tuple[int, ...]:
        """With any padding."""
        sizes = list(shape[:-3:-1] if self.transposed else shape[-2:])
        sizes[not self.along_outputs] = sizes[not self.along_outputs] * self.word // bits
        return (*shape[:-2], *sizes)

    def is_view(self, bits: int) -> bool:
        """Whether its bytes are those in memory."""
        return self == Packing(self.word) and bits in (4, 8)

    def read(self, tensor: Tensor, values: tuple[int, ...], bits: int) -> Tensor:
        (rows, columns), held = values[-2:], held_bits(bits)
        data = (tensor.mT if self.transposed != self.along_outputs else tensor).contiguous().view(torch.uint8)
        if bits != held or self.less_one:
            codes = _unpack(data, bits, rows if self.along_outputs else columns)
            codes = ((codes + self.less_one) & ((1 << bits) - 1)) + ((1 << held - 1) - (1 << bits - 1))
            data = pack_nibbles(codes) if held == 4 else codes
        if self.signed:
            data = data ^ (0x88 if held == 4 else 0x80)
        if self.along_outputs:
            data = _transpose(data, held)
        if self.order:
            data = data.unflatten(0, (-1, 8))[:, list(self.order)].flatten(0, 1)
        return data[..., :rows, : count_blocks(columns * held, 8)].contiguous()

    def write(self, data: Tensor, values: tuple[int, ...], bits: int) -> Tensor:
        """The reverse, for unsigned words of 32 bits that are in order."""
        data = _transpose(data, bits)[: values[-1]] if self.along_outputs else data
        padding = -data.shape[-1] % 4
        words = (functional.pad(data, (0, padding)) if padding else data).contiguous().view(torch.int32)
        return words.T.contiguous() if self.along_outputs else words


BYTES, WORDS = Packing(), Packing(32)
