"""Whether this NPU can train in MXFP8. Emulating it would be far slower than bfloat16."""

from hmc_kernels._ascend.products import GROUPED, LINEAR
from hmc_kernels._device.backend import DeviceBackend


class LowPrecisionCapabilityError(RuntimeError):
    """MXFP8 training was asked of an NPU, or a torch_npu, that lacks it."""


def require_mxfp8(backend: DeviceBackend, experts: bool) -> None:
    toolkit = backend.toolkit
    if lack := toolkit if isinstance(toolkit, str) else toolkit.library.lacks(*LINEAR):
        raise LowPrecisionCapabilityError(
            f"MXFP8 training is not possible on this NPU: {lack}. Train without MXFP8, or emulate it slowly "
            "with backend='reference'. Quantized checkpoints run as they are."
        )
    if experts and not isinstance(toolkit, str) and (lack := toolkit.library.lacks(*GROUPED)):
        raise LowPrecisionCapabilityError(
            f"Experts cannot train in MXFP8 on this NPU: {lack}. Upgrade torch_npu, or keep them in high "
            "precision with mxfp8_skip=['experts']."
        )
