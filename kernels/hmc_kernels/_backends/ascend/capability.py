"""Whether this NPU can train in MXFP8. Emulating it would be far slower than bfloat16."""

import torch

from hmc_kernels._backends.ascend import products
from hmc_kernels._backends.device.backend import DeviceBackend
from hmc_kernels._backends.device.toolkit import Toolkit
from hmc_kernels._core.dispatch import Backend


class LowPrecisionCapabilityError(RuntimeError):
    """MXFP8 training was asked of an NPU, or a torch_npu, that lacks it."""


def _grouped_unsupported_reason(backend: DeviceBackend, toolkit: Toolkit) -> str | None:
    """Where CANN lacks the second version of the kernel, `scale_alg` is in the schema and still raises."""
    x = torch.ones(64, 64, dtype=torch.bfloat16, device=toolkit.device_types[0])
    try:
        products.quantize_groups(toolkit.library, x, x.new_full((1,), len(x), dtype=torch.int32)).scale.cpu()
    except toolkit.failures as error:
        return f"{products.GROUPED[0]} {backend.fault_from(error)}"
    return None


def require_mxfp8(backend: Backend, experts: bool) -> None:
    assert isinstance(backend, DeviceBackend)
    toolkit = backend.toolkit
    if lack := toolkit if isinstance(toolkit, str) else toolkit.library.lacks(*products.LINEAR):
        raise LowPrecisionCapabilityError(
            f"MXFP8 training is not possible on this NPU: {lack}. Train without MXFP8, or emulate it slowly "
            "with backend='reference'. Quantized checkpoints run as they are."
        )
    assert isinstance(toolkit, Toolkit)
    if experts and (
        lack := toolkit.library.lacks(*products.GROUPED) or _grouped_unsupported_reason(backend, toolkit)
    ):
        raise LowPrecisionCapabilityError(
            f"Experts cannot train in MXFP8 on this NPU: {lack}. Upgrade torch_npu and CANN, or keep them in "
            "high precision with mxfp8_skip=['experts']."
        )
