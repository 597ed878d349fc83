"""Makes Hugging Face mixture-of-experts models train and run faster: `hmc_hf.patch_model(model)`."""

from hmc_hf._from_pretrained import from_pretrained
from hmc_hf._patch import patch_model, unpatch_model
from hmc_hf._quantize import export_vllm, quantize_model
from hmc_hf._quantized.files import CheckpointError
from hmc_hf._report import PatchReport, patch_report
from hmc_kernels import FallbackWarning

__all__ = [
    "CheckpointError",
    "FallbackWarning",
    "PatchReport",
    "export_vllm",
    "from_pretrained",
    "patch_model",
    "patch_report",
    "quantize_model",
    "unpatch_model",
]
