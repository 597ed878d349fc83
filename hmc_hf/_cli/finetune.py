"""Fine-tune a model, on one device or under accelerate launch."""

import argparse


def run(args: argparse.Namespace) -> int:
    from hmc_hf._finetune.run import finetune

    finetune(args.flags)
    return 0
