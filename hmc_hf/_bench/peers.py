"""Other ways to make a stock model faster. Both keep the experts implementation that transformers chose."""

import importlib

from transformers import PreTrainedModel

from hmc_cli.options import PEERS

COMPILED, LIGER = PEERS


def apply(peer: str, model: PreTrainedModel) -> None:
    if peer == COMPILED:
        model.compile()
        return
    # Liger-Kernel's own entry does nothing for a family that it lacks, and that would pass for its speed.
    try:
        patches = importlib.import_module("liger_kernel.transformers.monkey_patch")
    except ImportError as error:
        raise ValueError(f"Liger-Kernel does not import ({error}): pip install liger-kernel") from error
    if (patch := patches.MODEL_TYPE_TO_APPLY_LIGER_FN.get(model.config.model_type)) is None:
        raise ValueError(f"Liger-Kernel has no patch for {model.config.model_type}")
    patch(model=model)
