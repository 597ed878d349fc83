"""The private names that the fine-tuning command uses. Each package is imported only when it is needed."""

import contextlib
import time
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim.lr_scheduler import LambdaLR, LRScheduler

from hmc_kernels._interface import VersionError
from hmc_patches import compat

#: The methods of `Trainer` that the command overrides. If one were renamed, ours would never be called.
OVERRIDDEN = (
    *("_get_train_sampler", "_get_eval_sampler", "_get_num_items_in_batch", "_track_num_input_tokens"),
    *("_prepare_for_training", "_init_training_state", "_run_epoch", "_maybe_log_save_evaluate"),
    *("_sync_replicated_trainable_parameters", "_get_grad_norm", "_save_checkpoint", "_get_output_dir"),
    *("_load_from_checkpoint", "_load_optimizer_and_scheduler", "_load_rng_state", "_load_best_model"),
)
CALLED = ("_prepare_inputs", "_save_scaler", "_save_rng_state")
REQUIRED = (
    *(f"transformers:Trainer.{method}" for method in OVERRIDDEN + CALLED),
    "transformers:AutoModel._model_mapping",
    "transformers.utils.chat_template_utils:_compile_jinja_template",
    "accelerate:PartialState._shared_state",
    "torch.nn.parallel:DistributedDataParallel._set_params_and_buffers_to_ignore_for_model",
)
#: What activation checkpointing and `torch.compile` add to the name of a weight.
WRAPPERS = ("_checkpoint_wrapped_module", "_orig_mod")
#: A schedule has one of these for each group of weights, and sharding changes the number of groups.
_BY_GROUP = ("min_lrs", "max_lrs", "_init_lrs", "_last_lr")


def require() -> None:
    compat.require("fine-tuning", REQUIRED)


def model_class(auto_class: Any, config: object) -> type[nn.Module]:
    return auto_class._model_mapping[type(config)]


def chat_template_environment() -> Any:
    from transformers.utils.chat_template_utils import _compile_jinja_template

    return _compile_jinja_template("").environment


def use_one_device(training: Any) -> None:
    """Or `Trainer` would wrap the model in `DataParallel`."""
    training._n_gpu = 1
    if training.n_gpu != 1:
        raise VersionError(f"fine-tuning {compat.lacking('transformers', 'TrainingArguments._n_gpu')}")


def declare_fsdp() -> None:
    from accelerate.state import AcceleratorState, DistributedType, PartialState

    AcceleratorState().distributed_type = DistributedType.FSDP
    PartialState._shared_state["distributed_type"] = DistributedType.FSDP


def hide_from_ddp(model: nn.Module, weights: list[str]) -> None:
    torch.nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, weights)


def remove_fsdp_hooks(module: Any) -> bool:
    """Whether this torch allows it."""
    try:
        state = module._get_fsdp_state()
        handles = (state._pre_forward_hook_handle, state._post_forward_hook_handle)
    except AttributeError:
        return False
    for handle in handles:
        handle.remove()
    return True


def resume_schedule(scheduler: LRScheduler, saved: dict[str, Any]) -> None:
    """A schedule that is a function of the step takes only the step, so that new flags apply at once."""
    if isinstance(scheduler, LambdaLR):
        scheduler.last_epoch, scheduler._step_count = saved["last_epoch"] - 1, saved["last_epoch"] + 2
        scheduler.step()
    else:
        own = scheduler.state_dict()
        scheduler.load_state_dict(saved | {key: own[key] for key in _BY_GROUP if key in own})


def gloo_threads() -> dict[int, bool]:
    """Their ids on Linux, and whether each can run."""
    found = {}
    for thread in Path("/proc/self/task").glob("*"):
        with contextlib.suppress(OSError):  # it has ended
            if state := (thread / "stat").read_bytes().partition(b"(pt_gloo_runloop) ")[2]:
                found[int(thread.name)] = state.startswith(b"R")
    return found


def wait_for_gloo_threads() -> None:
    """For `atexit`. They free a collective's tensors after it has returned, and take the GIL to do so.

    One that is waiting for it when Python finalizes aborts the process. `destroy_process_group` does not join
    them while a device mesh holds the group, and a barrier is only one more collective.
    """
    while any(gloo_threads().values()):
        time.sleep(0.001)
