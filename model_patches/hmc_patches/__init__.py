"""All that hmc_hf knows of transformers' models: the family table, and how their modules are swapped.

Private: use `hmc_hf`. Importing it registers the experts implementation, so unpickling a patched model is
enough to run it.
"""

from hmc_patches import experts as _experts

_experts.register()
