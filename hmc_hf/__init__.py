"""Makes Hugging Face mixture-of-experts models train and run faster: `hmc_hf.patch_model(model)`."""

from typing import TYPE_CHECKING

from hmc_hf import _npu_import, _versions  # noqa: F401  # in this order, before anything imports torch

from hmc_hf import _transformers_loader  # noqa: F401  # isort: skip
from hmc_hf._dump import dump, watch_non_finite
from hmc_hf._from_pretrained import from_pretrained
from hmc_hf._patch import patch_model, unpatch_model
from hmc_hf._profile import profile
from hmc_hf._quantize import export_vllm, quantize_model
from hmc_hf._quantized.files import CheckpointError
from hmc_hf._report import PatchReport, patch_report
from hmc_hf._routing.record import RoutingRecord, record_routing
from hmc_hf._routing.replay import replay_routing
from hmc_kernels import FallbackWarning
from hmc_kernels._backends.ascend.capability import LowPrecisionCapabilityError
from hmc_kernels._diagnostics.dumps.watch import NonFiniteError

if TYPE_CHECKING:
    from hmc_hf._routing.balancing import RouterBiasCallback
else:

    def __getattr__(name: str) -> object:
        if name != "RouterBiasCallback":
            raise AttributeError(f"module 'hmc_hf' has no attribute {name!r}")
        from hmc_hf._routing import balancing  # transformers' training code is slow to import

        return balancing.RouterBiasCallback


__all__ = [
    "CheckpointError",
    "FallbackWarning",
    "LowPrecisionCapabilityError",
    "NonFiniteError",
    "PatchReport",
    "RouterBiasCallback",
    "RoutingRecord",
    "dump",
    "export_vllm",
    "from_pretrained",
    "patch_model",
    "patch_report",
    "profile",
    "quantize_model",
    "record_routing",
    "replay_routing",
    "unpatch_model",
    "watch_non_finite",
]
