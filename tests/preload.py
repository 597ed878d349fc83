"""What the server of `ranks.py` does once, so that the processes it forks need not. It starts no thread."""

import gc
import importlib

from transformers.conversion_mapping import get_checkpoint_conversion_mapping

for name in (
    *("pytest", "tests.finetuning", "tests.model_parity", "tests.quantized_models", "matplotlib"),
    "hmc_hf._finetune.run",
    *(f"transformers.models.{one}.modeling_{one}" for one in ("qwen3_moe", "granitemoe", "deepseek_v4")),
):
    importlib.import_module(name)
get_checkpoint_conversion_mapping("qwen3_moe")  # it compiles the patterns of every family
gc.freeze()  # or each process would walk, and so copy, all of that
gc.set_threshold(20_000)
