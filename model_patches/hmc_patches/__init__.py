"""All that hmc_hf knows of transformers' models: the family table, and how their modules are swapped.

Private: use `hmc_hf`. Importing it registers our implementations with transformers, so unpickling a
patched model is enough to run it.
"""

from transformers.distributed.expert_parallel import EPImplementationInterface
from transformers.integrations.moe import ExpertsInterface

from hmc_patches import adapters, pickles
from hmc_patches.core import marks
from hmc_patches.modules import expert_calls, expert_parallel

ExpertsInterface.register(expert_calls.IMPLEMENTATION, expert_calls.forward)
EPImplementationInterface.register(expert_parallel.IMPLEMENTATION, expert_parallel.Overlapped)
marks.SETUP.append(adapters.watch_wrappers)
pickles.register()
