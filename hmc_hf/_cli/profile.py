"""Profile a step of a patched model: a table by stage, a Chrome trace, and the experts' load."""

import argparse
import functools
import os
import sys
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch import Tensor
from transformers import PreTrainedModel

from hmc_cli.options import BUILT_IN
from hmc_hf import _machine, patch_model
from hmc_hf._bench import models
from hmc_hf._bench.workloads import NEW_TOKENS, WORKLOADS
from hmc_hf._cli.arguments import format_to_quantize, placement
from hmc_hf._loading import join_npus, running
from hmc_hf._on_disk import choice
from hmc_hf._profile import profile, write
from hmc_hf._profiling import files


def _check(args: argparse.Namespace, workload: str, ranks: int, is_frozen: bool, is_plain: bool) -> None:
    if is_frozen and workload == "train":
        why = "--quantize freezes the weights" if args.quantize else "packed weights are frozen"
        raise ValueError(f"{why}: use --workload prefill or decode")
    if args.tokens and workload == "decode":
        raise ValueError(f"a decoding step is always {NEW_TOKENS} tokens: use --steps in place of --tokens")
    if ranks > 1 and (args.device or args.quantize or args.max_resident):
        raise ValueError("several processes take neither --device nor --quantize nor --max-resident")
    if ranks > 1 and not is_plain:
        raise ValueError("several processes take neither an adapter nor packed weights: profile it in one")
    if args.max_resident and (args.random_weights or args.model in BUILT_IN):
        raise ValueError("--max-resident needs a checkpoint, and random weights have none")


def _spread(model: PreTrainedModel, text: Tensor, ranks: int) -> tuple[PreTrainedModel, Tensor]:
    """Each process gets its share of the experts, and text of its own."""
    from transformers.distributed import DistributedConfig

    from hmc_patches.modules.expert_parallel import IMPLEMENTATION

    join_npus()
    sharding = DistributedConfig(fsdp_size=ranks, ep_size=ranks, ep_implementation=IMPLEMENTATION)
    weights = {"config": model.config, "state_dict": model.state_dict(), "dtype": model.dtype}
    model = model.from_pretrained(None, distributed_config=sharding, **weights)
    return model, text.roll(dist.get_rank() * (len(text) // ranks))


def run(args: argparse.Namespace) -> int:
    ranks, built_in = int(os.environ.get("WORLD_SIZE", "1")), args.model in BUILT_IN
    named, is_random = models.named_by(args.model, args.base), args.random_weights or built_in
    is_packed = models.is_packed(named, is_random)
    is_frozen = (args.quantize or is_packed) and not named.adapter
    workload = args.workload or ("prefill" if is_frozen else "train")
    _check(args, workload, ranks, is_frozen, not (is_packed or named.adapter))
    format = format_to_quantize(args, may_be_quantized=not is_random)
    device, dtype = placement(args)
    named = named.quantized_to(format)
    models.check(named, dtype, is_random)
    max_resident, say = None, functools.partial(print, file=sys.stderr)
    if ranks == 1 and not is_random:
        config = models.config_of(named.weights)
        max_resident = choice.choose(args.max_resident, named, config, args.dtype, device, say)
    paths = files.claim(args.output_dir)  # before the work, not after it

    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    model, text = models.load(named, dtype, is_random, max_resident=max_resident)
    model, text = _spread(model, text, ranks) if ranks > 1 else (model.to(device), text)
    patch_model(model, mxfp8=args.mxfp8, backend=args.backend, activations=args.activations)
    work = WORKLOADS[workload](
        model.eval(), text.to(model.device), args.tokens or (2048 if built_in else 512)
    )
    with running(args.model):
        work.step()
    if ranks > 1:
        dist.barrier()
    with profile(model, max_records=args.max_records) as found:
        for _ in range(args.steps):
            work.step()

    steps = f"{args.steps} steps" if args.steps > 1 else "one step"
    where = f" on {_machine.device_name(model.device)}" if model.device.type != "cpu" else ""
    title = f"{args.model} in {args.dtype}{where}: {workload}, {steps} of {work.tokens:,} tokens"
    del model, work  # measuring the limits takes memory
    heading, _, rest = found._table().partition("\n")
    results: list[Any] = [(found, f"{heading}\n{title}\n{rest}")]
    if ranks > 1:
        own, first, results = results[0], dist.get_rank() == 0, [None] * ranks
        dist.gather_object(own, results if first else None)
        dist.destroy_process_group()
        if not first:
            return 0
    report, written = write([one for one, _ in results], [table for _, table in results], paths)
    print(report)
    print(f"\nWrote {', '.join(map(str, written))}.", file=sys.stderr)
    return 0
