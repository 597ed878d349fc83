"""The layouts in which quantizers save a matrix: its tensors' names, dtypes and packing."""

from collections.abc import Sequence
from typing import NamedTuple

from hmc_hf._quantized.packing import BYTES, WORDS, Packing
from hmc_kernels._core.quantized import MODELOPT_NVFP4, NVFP4

E8M0, FLOAT = ("U8", "F8_E8M0"), ("F32", "BF16", "F16")
_FP8, _FP4 = ("F8_E4M3", "F8_E5M2"), ("U8", "I8")


class Layout(NamedTuple):
    """In a name, {w} is the key that the weight would have unquantized, and {m} is that without "weight".

    Attributes:
        element: "fp8", "e2m1" or "integer".
        scales: The names that they may have.
        format: In memory, where the dtypes do not tell.
        loose_scales: Their axes of size 1 may be absent, or more.
        divisor: One number that divides the scales, which are float32 or its bits in 64.
        shape: The sizes of the weight.
        group_index: Each input's group. It may be absent.
        offset: Zeros.
        for_activations: What only a quantizer of activations would need.
    """

    element: str
    codes: str
    dtypes: tuple[str, ...]
    scales: tuple[str, ...] = ("{w}_scale",)
    scale_dtypes: tuple[str, ...] = FLOAT
    packing: Packing = BYTES
    zero_point: str | None = None
    zero_packing: Packing = BYTES
    global_scale: str | None = None
    format: str | None = None
    loose_scales: bool = False
    divisor: str | None = None
    shape: str | None = None
    group_index: str | None = None
    offset: str | None = None
    for_activations: tuple[str, ...] = ()

    def weight_key(self, key: str) -> str | None:
        """{w}, if this is the name of its codes."""
        ending = self.codes[3:]
        if not key.endswith(ending):
            return None
        return key.removesuffix(ending) + "weight" * self.codes.startswith("{m}")


def key_of(name: str, weight: str) -> str:
    return name.format(w=weight, m=weight.removesuffix("weight"))


class Scheme(NamedTuple):
    """What a config says of some of its matrices.

    Attributes:
        block: The outputs and inputs that share a scale. 0 is all of them.
        targets: The modules that it names, in full or by "re:" and a pattern. With none, it is for the rest.
    """

    layout: str
    bits: int
    block: Sequence[int]
    zero_point: bool = False
    targets: Sequence[str] = ()


# Other families have ordinary parameters called `scale`, so only one beside codes counts.
_ANY_SCALE = ("{w}_scale_inv", "{w}_scale", "{m}scale")
_STATIC = ("{m}input_scale", "{m}input_zero_point", "{m}input_global_scale", "{m}output_scale")
_ASCEND = ("{m}input_scale", "{m}input_offset", "{m}quant_bias", "{m}deq_scale", "{m}scale_bias")
_SIGNED, _GPTQ_ZEROS = Packing(signed=True), Packing(32, transposed=True, along_outputs=True)
_AWQ = _GPTQ_ZEROS._replace(order=(0, 4, 1, 5, 2, 6, 3, 7))

_NVFP4 = Layout("e2m1", "{w}", _FP4, scale_dtypes=("F8_E4M3",), for_activations=_STATIC)
_PACKED = Layout("integer", "{w}_packed", ("I32",), packing=WORDS, for_activations=_STATIC)
_GPTQ = Layout(
    "integer",
    "{m}qweight",
    ("I32",),
    ("{m}scales",),
    packing=Packing(32, transposed=True),
    zero_point="{m}qzeros",
    zero_packing=_GPTQ_ZEROS,
    group_index="{m}g_idx",
)
_INT8 = Layout("integer", "{w}", ("I8",), packing=_SIGNED, loose_scales=True)
_MODELSLIM = _INT8._replace(offset="{w}_offset", for_activations=_ASCEND)

LAYOUTS = {
    "mxfp8": Layout("fp8", "{w}", _FP8, _ANY_SCALE, E8M0),
    "block fp8": Layout("fp8", "{w}", _FP8, _ANY_SCALE, E8M0 + FLOAT),
    "fp8": Layout("fp8", "{w}", _FP8, _ANY_SCALE[1::-1], loose_scales=True, for_activations=_STATIC),
    "mxfp4": Layout("e2m1", "{w}", _FP4, _ANY_SCALE, E8M0),
    "gpt-oss": Layout("e2m1", "{w}_blocks", _FP4, ("{w}_scales",), E8M0),
    "modelopt nvfp4": _NVFP4._replace(global_scale="{w}_scale_2", format=MODELOPT_NVFP4),
    "nvfp4-pack-quantized": _NVFP4._replace(
        codes="{w}_packed", global_scale="{w}_global_scale", format=NVFP4
    ),
    "mxfp4-pack-quantized": Layout("e2m1", "{w}_packed", _FP4, scale_dtypes=E8M0),
    "pack-quantized": _PACKED._replace(
        zero_point="{w}_zero_point",
        zero_packing=Packing(32, along_outputs=True),
        loose_scales=True,
        shape="{w}_shape",
        group_index="{w}_g_idx",
    ),
    "int-quantized": _INT8._replace(
        zero_point="{w}_zero_point", zero_packing=_SIGNED, for_activations=_STATIC
    ),
    "gptq": _GPTQ._replace(zero_packing=_GPTQ_ZEROS._replace(less_one=True)),
    "gptq_v2": _GPTQ,
    "awq": _GPTQ._replace(packing=_AWQ, zero_packing=_AWQ, group_index=None),
    "W8A8_DYNAMIC": _MODELSLIM,
    "W8A8": _MODELSLIM._replace(
        scales=("{m}deq_scale",), scale_dtypes=("F32", "I64"), divisor="{m}input_scale", offset=None
    ),
    "W4A8_DYNAMIC": _MODELSLIM._replace(packing=Packing(along_outputs=True, signed=True)),
    "WFP8AFP8_DYNAMIC": Layout("fp8", "{w}", _FP8, loose_scales=True, offset="{w}_offset"),
}
