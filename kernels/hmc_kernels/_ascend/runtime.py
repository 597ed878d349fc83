"""Imports torch_npu, or says why it cannot, and knows which chip has which of its operators."""

import importlib
import importlib.util
from typing import Any

import torch

from hmc_kernels._device.kernels import UnavailableError

HALF = (torch.bfloat16, torch.float16)
_PREFIXES = {"Ascend910B": "A2", "Ascend910_93": "A3", "Ascend950": "A5", "Ascend910_95": "A5"}
_EVERY, _OLDER, _A5 = ("A2", "A3", "A5"), ("A2", "A3"), ("A5",)

#: One wheel serves all chips, so an operator's presence proves nothing. Huawei does not list the A5 for
#: gating and the unquantized grouped matmul, nor the 950PR for dual-axis quantization. There the
#: self-check decides.
CHIPS = {
    "npu_moe_gating_top_k": _EVERY,
    "npu_moe_gating_top_k_backward": _EVERY,
    "npu_moe_token_permute": _EVERY,
    "npu_moe_token_permute_grad": _EVERY,
    "npu_moe_token_unpermute": _EVERY,
    "npu_grouped_matmul": _EVERY,
    "npu_swiglu": ("A2",),
    "npu_swiglu_backward": ("A2",),
    "npu_clipped_swiglu": _OLDER,
    "npu_mhc_pre": _A5,
    "npu_mhc_pre_backward": _A5,
    "npu_mhc_sinkhorn": _A5,
    "npu_mhc_sinkhorn_backward": _A5,
    "npu_mhc_post": _A5,
    "npu_mhc_post_backward": _A5,
    "npu_lightning_indexer": _EVERY,
    "npu_dense_lightning_indexer_softmax_lse": _OLDER,
    "npu_dense_lightning_indexer_grad_kl_loss": _OLDER,
    "npu_sparse_lightning_indexer_grad_kl_loss": _OLDER,
    "npu_sparse_flash_attention": _EVERY,
    "npu_sparse_flash_attention_grad": _EVERY,
    "npu_dynamic_mx_quant": _A5,
    "npu_dynamic_mx_quant_with_dual_axis": _A5,
    "npu_grouped_dynamic_mx_quant": _A5,
    "npu_quant_matmul": _A5,
    "float8_e8m0fnu": _A5,  # a type code
}
#: Keywords that we pass, and that older wheels lack.
_KEYWORDS = {"npu_grouped_dynamic_mx_quant": "scale_alg"}


class Npu:
    """torch_npu on one chip. Its operators are attributes.

    Attributes:
        device_name: As torch_npu gives it.
        chip: "A2", "A3", "A5", or None for one that we do not know.
    """

    def __init__(self, module: Any) -> None:
        self._module, self.version = module, str(module.__version__)
        try:
            self.device_name: str = module.npu.get_device_name()
        except Exception as error:  # an AssertionError where there is no device
            raise UnavailableError(
                f"torch_npu {self.version} finds no NPU ({error}): check the driver with `npu-smi info`, "
                "and ASCEND_RT_VISIBLE_DEVICES"
            ) from error
        self.chip = next((chip for start, chip in _PREFIXES.items() if start in self.device_name), None)

    def __getattr__(self, name: str) -> Any:
        if name not in CHIPS:
            raise AttributeError(name)
        return getattr(self._module, name)

    def cann_version(self) -> str:
        try:
            return str(self._module.npu.utils.get_cann_version()) or "an unknown version"
        except Exception as error:
            return f"an unknown version ({error})"

    def lacks(self, *names: str) -> str | None:
        """Why one of these operators cannot be used here."""
        for name in names:
            if (operator := getattr(self._module, name, None)) is None:
                return f"torch_npu {self.version} has no {name}"
            if self.chip not in CHIPS[name]:
                chips = " or ".join(CHIPS[name])
                return f"{name} needs an Ascend {chips}, not {self.device_name} (torch_npu {self.version})"
            if keyword := _KEYWORDS.get(name):
                schema = operator.default._schema
                if keyword not in (argument.name for argument in schema.arguments):
                    return f"{name} has no {keyword} in torch_npu {self.version}"
        return None


def find() -> Npu:
    if importlib.util.find_spec("torch_npu") is None:
        raise UnavailableError("torch_npu is not installed: on an NPU machine, pip install 'hmc_hf[npu]'")
    try:
        module = importlib.import_module("torch_npu")
    except Exception as error:
        raise UnavailableError(f"torch_npu does not import ({error}): `hmc-hf doctor` says why") from error
    return Npu(module)
