"""Fine-tune a model, on one device or under accelerate launch."""

import argparse

from hmc_hf._versions import require


def run(args: argparse.Namespace) -> int:
    require("fine-tuning", "accelerate", "datasets", "peft")
    from hmc_hf._finetune.run import finetune

    return finetune(args.flags)
