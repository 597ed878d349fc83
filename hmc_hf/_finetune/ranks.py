"""What the processes of a run do together."""

import functools
import os
import sys
from collections.abc import Callable, Sequence
from typing import TypeVar

import psutil
import torch
import torch.distributed as dist
from accelerate import DistributedType, PartialState
from accelerate.state import AcceleratorState
from accelerate.utils import FullyShardedDataParallelPlugin, gather_object
from tqdm import tqdm
from transformers import PreTrainedModel, TrainingArguments

from hmc_patches.compat.fsdp import is_fsdp
from hmc_patches.compat.trainer import declare_fsdp, remove_fsdp_hooks
from hmc_patches.compat.transformers import implementation_of

Result = TypeVar("Result")
_FIRST_READS = "FSDP_CPU_RAM_EFFICIENT_LOADING"


def say(text: str) -> None:
    if PartialState().is_main_process:
        tqdm.write(text, sys.stderr)


def on_each(work: Callable[[], Result]) -> list[Result]:
    """Every process does the work, and gets the results of all, or the first refusal of any."""
    outcome: Result | Exception
    try:
        outcome = work()
    except (OSError, ValueError) as error:
        outcome = error
    outcomes = gather_object([outcome])
    if refusals := [one for one in (outcome, *outcomes) if isinstance(one, Exception)]:
        raise refusals[0]
    return outcomes


def on_first(work: Callable[[], Result]) -> Result:
    """The first process does the work, and every process gets its result or its refusal."""
    return on_each(work if PartialState().is_main_process else lambda: None)[0]  # type: ignore[return-value]


def all_reduce(values: torch.Tensor, largest: bool = False) -> torch.Tensor:
    """The sum over the processes, or the largest."""
    if PartialState().num_processes > 1:
        values = values.to(PartialState().device, copy=True)
        dist.all_reduce(values, dist.ReduceOp.MAX if largest else dist.ReduceOp.SUM)
    return values.cpu()


def average_gradients(weights: Sequence[torch.Tensor]) -> None:
    """In one transfer. A weight that this process did not use counts as zeros."""
    if not weights:
        return
    flat = torch.cat([(torch.zeros_like(w) if w.grad is None else w.grad).flatten() for w in weights])
    dist.all_reduce(flat.div_(dist.get_world_size()))
    for weight, part in zip(weights, flat.split([weight.numel() for weight in weights]), strict=True):
        weight.grad = part.view_as(weight).to(weight.dtype)


def set_threads(asked: int | None) -> None:
    """accelerate and torchrun give a process one thread, which would starve a run on CPUs."""
    on_cpu = PartialState().device.type == "cpu"
    launched = any(name in os.environ for name in ("ACCELERATE_DYNAMO_BACKEND", "TORCHELASTIC_RUN_ID"))
    if asked is None and on_cpu and launched and torch.get_num_threads() == 1:
        allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        cores = min(allowed, psutil.cpu_count(logical=False) or allowed)
        asked = max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", "1")))
    if asked is not None:
        torch.set_num_threads(asked)
    if on_cpu:
        say(f"Processes: {PartialState().num_processes}. CPU threads in each: {torch.get_num_threads()}.")


def wants_fsdp(training: TrainingArguments) -> bool:
    asked = training.fsdp or os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true"
    return bool(asked) and training.world_size > 1


def shard_on_cpus_too(training: TrainingArguments) -> None:
    """On CPUs accelerate drops its FSDP plugin and runs DDP without a word, although FSDP2 works there."""
    state = AcceleratorState()
    if not wants_fsdp(training):
        return
    if state.distributed_type == DistributedType.MULTI_CPU:
        state.fsdp_plugin = FullyShardedDataParallelPlugin(**training.fsdp_plugin_args or {})
        declare_fsdp()
        if state.mixed_precision != "no":
            state.fsdp_plugin.set_mixed_precision(state.mixed_precision)
    if state.fsdp_plugin.fsdp_version != 2:
        raise ValueError("this command needs FSDP2: set fsdp_version to 2")


def read_weights_everywhere(training: TrainingArguments) -> None:
    """For packed weights, which FSDP's loading on the first process alone would cast or could not send."""
    if os.environ.get(_FIRST_READS, "false").lower() == "true":
        say("Every process reads the weights, since they are quantized.")
    os.environ[_FIRST_READS] = "false"
    if training.fsdp_plugin_args:
        training.fsdp_plugin_args["cpu_ram_efficient_loading"] = False


def skip_redundant_all_gathers(model: PreTrainedModel) -> None:
    """For a model under expert parallelism, before its first forward."""
    for experts in filter(implementation_of, filter(is_fsdp, model.modules())):
        ranks, stacks = implementation_of(experts).ep_mesh.size(), list(experts.parameters(recurse=False))
        if any(stack.device_mesh.size() > ranks for stack in stacks):
            continue
        # FSDP only copies the experts that no other rank shares. Without it, their gradient is scaled here.
        if not remove_fsdp_hooks(experts):
            say(f"FSDP copies the experts at each step, since torch {torch.__version__} has other hooks.")
            break
        for stack in (stack for stack in stacks if stack.requires_grad):
            stack.register_hook(functools.partial(torch.div, other=ranks))
    head, embedding = model.get_output_embeddings(), model.get_input_embeddings()
    owner = embedding if head.weight is embedding.weight else head
    # The head is whole when memory peaks, at the end of forward, so a frozen one may as well stay so.
    if is_fsdp(owner) and not any(weight.requires_grad for weight in owner.parameters()):
        owner.set_reshard_after_backward(False, recurse=False)
