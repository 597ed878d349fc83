"""Imports torch_npu, or says why it cannot, and knows which chip has which of its operators."""

import importlib
import importlib.util
import re
from collections.abc import Mapping
from typing import Any

import torch

from hmc_kernels._backends.ascend import task_queue
from hmc_kernels._backends.device.toolkit import UnavailableError
from hmc_kernels._fallback import warn_once

HALF = (torch.bfloat16, torch.float16)
#: Plain Ascend910B, with no digit, is a chip of the first generation.
_NAMES = {"A2": r"Ascend910B\d", "A3": "Ascend910_93", "A5": "Ascend950|Ascend910_95"}
_EVERY, _OLDER, _A5 = ("A2", "A3", "A5"), ("A2", "A3"), ("A5",)

#: One wheel serves all chips, so an operator's presence proves nothing.
CHIPS = {
    "npu_moe_gating_top_k": _EVERY,
    "npu_moe_gating_top_k_backward": _EVERY,
    "npu_moe_token_permute": _EVERY,
    "npu_moe_token_permute_grad": _EVERY,
    "npu_moe_token_unpermute": _EVERY,
    "npu_grouped_matmul": _EVERY,
    "npu_dynamic_quant": _EVERY,
    "npu_rms_norm": _EVERY,
    "npu_rms_norm_backward": _EVERY,
    "npu_rotary_mul": _EVERY,
    "npu_cross_entropy_loss": _EVERY,
    "npu_cross_entropy_loss_backward": _EVERY,
    "npu_swiglu": _EVERY,
    "npu_swiglu_backward": _EVERY,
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
#: CANN's own bindings, and the chips on which they are used. On A5, torch_npu's hyper-connections take more.
CANN = "cann_ops_transformer"
BINDINGS = {
    "mhc_pre_sinkhorn": _OLDER,
    "mhc_pre_sinkhorn_backward": _OLDER,
    "mhc_post": _OLDER,
    "mhc_post_backward": _OLDER,
    "sparse_flash_mla": _EVERY,
    "sparse_flash_mla_metadata": _EVERY,
    "sparse_flash_mla_grad": _EVERY,
    "sparse_flash_mla_grad_metadata": _A5,
}
#: The chips, by name, for which Huawei does not list an operator that they may well have. The self-check
#: decides, except where a refusal would be fatal.
_UNCONFIRMED = {
    "npu_moe_gating_top_k": _NAMES["A5"],
    "npu_moe_gating_top_k_backward": _NAMES["A5"],
    "npu_grouped_matmul": _NAMES["A5"],
    "npu_dynamic_quant": _NAMES["A5"],
    "npu_rms_norm": _NAMES["A5"],
    "npu_rms_norm_backward": _NAMES["A5"],
    "npu_rotary_mul": _NAMES["A5"],
    "npu_cross_entropy_loss": _NAMES["A5"],
    "npu_cross_entropy_loss_backward": _NAMES["A5"],
    "npu_dynamic_mx_quant_with_dual_axis": "Ascend950(?!DT)|Ascend910_95",
    "npu_grouped_dynamic_mx_quant": "Ascend950(?!DT)|Ascend910_95",
}
#: Keywords that we pass, and that older wheels lack.
_KEYWORDS = {"npu_grouped_dynamic_mx_quant": "scale_alg"}


class Npu:
    """torch_npu on one chip. Its operators are attributes, and so are the `bindings` that CANN has.

    Attributes:
        device_name: As torch_npu gives it.
        chip: "A2", "A3", "A5", or None for one that we do not know.
    """

    def __init__(self, module: Any, bindings: Mapping[str, Any] | None = None) -> None:
        self._module, self._bindings, self.version = module, bindings or {}, str(module.__version__)
        try:
            self.device_name: str = module.npu.get_device_name()
        except Exception as error:  # an AssertionError where there is no device
            raise UnavailableError(
                f"torch_npu {self.version} finds no NPU ({error}): check the driver with `npu-smi info`, "
                "and ASCEND_RT_VISIBLE_DEVICES"
            ) from error
        self.chip = next((chip for chip, name in _NAMES.items() if re.search(name, self.device_name)), None)

    def __getattr__(self, name: str) -> Any:
        if name in BINDINGS:
            return self._bindings[name]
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
            if name in BINDINGS:
                if name not in self._bindings or self.chip not in BINDINGS[name]:
                    return f"no {CANN} with {name} for {self.device_name} is installed"
                continue
            if (operator := getattr(self._module, name, None)) is None:
                return f"torch_npu {self.version} has no {name}"
            if self.chip not in CHIPS[name]:
                chips = " or ".join(CHIPS[name])
                return f"{name} needs an Ascend {chips}, not {self.device_name} (torch_npu {self.version})"
            unconfirmed = name in _UNCONFIRMED and re.search(_UNCONFIRMED[name], self.device_name)
            if unconfirmed and task_queue.checks_arguments():
                return (
                    f"Huawei does not list {name} for {self.device_name}, and under {task_queue.VARIABLE}=2 "
                    f"a refusal would end the process: set {task_queue.VARIABLE}=1 to try it"
                )
            if keyword := _KEYWORDS.get(name):
                schema = operator.default._schema
                if keyword not in (argument.name for argument in schema.arguments):
                    return f"{name} has no {keyword} in torch_npu {self.version}"
        return None


def _find_bindings() -> dict[str, Any]:
    if importlib.util.find_spec(CANN) is None:
        return {}
    try:
        functions = importlib.import_module(f"{CANN}.ops")
    except Exception as error:
        warn_once(f"{CANN} is not used, because it does not import: {error}")
        return {}
    # Its functions for hyper-connections keep back the results that backward needs. Their operators do not.
    operators = getattr(torch.ops, CANN)
    found = {
        name: getattr(operators if name.startswith("mhc") else functions, name, None) for name in BINDINGS
    }
    return {name: binding for name, binding in found.items() if binding is not None}


def find() -> Npu:
    if importlib.util.find_spec("torch_npu") is None:
        raise UnavailableError(
            "torch_npu is not installed: on an NPU machine, install torch's CPU build and then the torch-npu "
            "of the same release, as docs/ascend.md shows"
        )
    try:
        module = importlib.import_module("torch_npu")
    except Exception as error:
        raise UnavailableError(f"torch_npu does not import ({error}): `hmc-hf doctor` says why") from error
    return Npu(module, _find_bindings())
