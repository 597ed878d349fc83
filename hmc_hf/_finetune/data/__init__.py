"""From people's files to token ids and labels."""

from hmc_hf._finetune.data.examples import Examples, load_examples
from hmc_hf._finetune.data.packing import pack
from hmc_hf._finetune.data.rows import DataError
from hmc_hf._finetune.data.templates import read_template

__all__ = ["DataError", "Examples", "load_examples", "pack", "read_template"]
