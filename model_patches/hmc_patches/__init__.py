"""All that hmc_hf knows of transformers' models: the family table, and how their modules are swapped.

Private: use `hmc_hf`. Importing it registers our implementations with transformers, so unpickling a
patched model is enough to run it.
"""

from hmc_patches import adapters as _adapters
from hmc_patches import pickles as _pickles
from hmc_patches.modules import expert_parallel as _expert_parallel
from hmc_patches.modules import experts as _experts

_experts.register()
_expert_parallel.register()
_adapters.register()
_pickles.register()
