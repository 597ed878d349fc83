"""The settings with which our MXFP8 format is saved."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from hmc_hf._quantized.formats import OURS_ONLY, VERSION, VERSION_KEY
from hmc_kernels._core.quantized import ROWWISE
from hmc_patches.core.weights import SCALE

_STACK = re.compile(r"\.experts\.\w+_proj$")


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
