"""The settings with which MXFP8 is saved: ours, and ModelOpt's for vLLM."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from hmc_hf._quantized.files import write_json
from hmc_hf._quantized.formats import MODELOPT_FILE, OURS_ONLY, VERSION, VERSION_KEY
from hmc_kernels._core.quantized import ROWWISE
from hmc_patches.core.weights import SCALE

_STACK = re.compile(r"\.experts\.\w+_proj$")
#: vLLM multiplies by each of these sets as one matrix.
_FUSED = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"), ("q_a_proj", "kv_a_proj_with_mqa"))


def our_settings(unquantized: Iterable[str], opens_in_stock: bool) -> dict[str, Any]:
    return {
        "quant_method": "mxfp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [*ROWWISE],
        "scale_fmt": "ue8m0" if opens_in_stock else OURS_ONLY,
        "modules_to_not_convert": sorted(set(unquantized)),
        VERSION_KEY: VERSION,
    }


def plain_modules(shapes: Mapping[str, Sequence[int]], quantized: Iterable[str]) -> set[str]:
    """The linear layers and stacked experts among these keys that are not quantized."""
    taken = {key + end for key in quantized for end in ("", SCALE)}
    return {
        key.rpartition(".")[0]
        for key, shape in shapes.items()
        if key not in taken and len(shape) > 1 and (key.endswith(".weight") or _STACK.search(key))
    }


def vllm_exclusions(
    shapes: Mapping[str, Sequence[int]], quantized: Collection[str], tied: Iterable[str]
) -> list[str]:
    """vLLM takes every linear layer that is not listed for quantized.

    A tied head is one, though no file has it.
    """
    in_mxfp8 = {key.removesuffix(".weight") for key in quantized}
    plain = (plain_modules(shapes, quantized) | {key.removesuffix(".weight") for key in tied}) - in_mxfp8
    for name in plain:
        parent, _, last = name.rpartition(".")
        siblings = {f"{parent}.{other}" for group in _FUSED if last in group for other in group}
        if mixed := siblings & in_mxfp8:
            raise ValueError(
                f"vLLM fuses {name} with {min(mixed)}, so both or neither must be quantized: skip both"
            )
    return sorted(plain)


def write_vllm_settings(folder: Path, config: Mapping[str, Any], excluded: list[str]) -> None:
    """ModelOpt's layout, in both of its forms."""
    producer = {"name": "modelopt"}
    older = {"quant_algo": "MXFP8", "kv_cache_quant_algo": None, "exclude_modules": excluded}
    write_json(folder / MODELOPT_FILE, {"producer": producer, "quantization": older})
    settings = {"quant_method": "modelopt", "quant_algo": "MXFP8", "ignore": excluded, "producer": producer}
    write_json(folder / "config.json", {**config, "quantization_config": settings | {VERSION_KEY: VERSION}})
