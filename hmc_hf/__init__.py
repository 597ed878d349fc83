"""Makes Hugging Face mixture-of-experts models train and run faster: `hmc_hf.patch_model(model)`."""

from hmc_hf._patch import patch_model, unpatch_model
from hmc_hf._report import PatchReport, patch_report
from hmc_kernels import FallbackWarning

__all__ = ["FallbackWarning", "PatchReport", "patch_model", "patch_report", "unpatch_model"]
