"""Each flag of `TrainingArguments` works, is refused, or is reported as changing nothing."""

import contextlib
import copy
import dataclasses
import math
import re
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from transformers import Trainer, TrainingArguments, get_scheduler

from hmc_hf._finetune.yaml_flags import dashed

#: These have their usual effect. A flag that is in none of the tables, from a later transformers, is refused.
WORKING = re.compile(
    r"output_dir|per_device_(train|eval)_batch_size|num_train_epochs|max_steps|learning_rate|"
    r"lr_scheduler_(type|kwargs)|warmup_steps|optim_(args|target_modules)|weight_decay|adam_(beta[12]|epsilon)|"
    r"gradient_accumulation_steps|max_grad_norm|label_smoothing_factor|bf16|fp16|tf32|neftune_noise_alpha|"
    r"(activation|gradient)_checkpointing(_kwargs)?|torch_compile(_backend|_mode)?|torch_empty_cache_steps|"
    r"logging_(strategy|steps|first_step)|log_(on_each_node|level|level_replica)|include_num_input_tokens_seen|"
    r"disable_tqdm|report_to|run_name|project|trackio_(space|bucket|static_space)_id|skip_memory_metrics|"
    r"eval_(strategy|steps|delay|on_start)|do_(train|eval)|prediction_loss_only|remove_unused_columns|"
    r"save_(only_model|strategy|steps|total_limit)|enable_jit_checkpoint|resume_from_checkpoint|"
    r"push_to_hub|hub_(token|private_repo|model_id|strategy|always_push|revision)|ignore_data_skip|"
    r"load_best_model_at_end|greater_is_better|full_determinism|seed|data_seed|use_cpu|local_rank|"
    r"dataloader_(drop_last|num_workers|pin_memory|persistent_workers|prefetch_factor|multiprocessing_context)|"
    r"ddp_(find_unused_parameters|bucket_cap_mb|broadcast_buffers|backend|timeout)|fsdp|fsdp_config|"
    r"accelerator_config"
)
_OWN_TRAINER = "patch the model in a Trainer of your own"
_METRICS = r"(eval_)?(loss|runtime|samples_per_second|steps_per_second)"
#: The values that a flag may not have, and why.
REFUSED: dict[str, tuple[Callable[[Any], Any], str]] = {
    "deepspeed": (bool, _OWN_TRAINER),
    "use_liger_kernel": (bool, _OWN_TRAINER),
    "liger_kernel_config": (bool, _OWN_TRAINER),
    "parallelism_config": (bool, _OWN_TRAINER),
    "auto_find_batch_size": (bool, _OWN_TRAINER),
    "save_on_each_node": (bool, "all processes share one output folder"),
    "do_predict": (bool, "use hmc-hf generate on the result"),
    "bf16_full_eval": (bool, "it evaluates the weights as they train, so use --bf16 or --dtype"),
    "fp16_full_eval": (bool, "it evaluates the weights as they train, so use --fp16 or --dtype"),
    "average_tokens_across_devices": (
        lambda on: not on,
        "a step is the mean over the targets of all processes",
    ),
    "label_names": (lambda names: names != ["labels"], "the labels come from the layout of the data"),
    "dataloader_in_order": (lambda on: not on, "a run would not resume exactly"),
    "train_sampling_strategy": (
        lambda name: name not in ("random", "sequential"),
        "a run would not resume exactly. Use random or sequential, with --packing to avoid padding",
    ),
    "ddp_static_graph": (bool, "which weights a step uses can change with its batch"),
    "optim": (
        lambda name: name.endswith(("lomo", "layerwise")),
        "that optimizer steps inside backward, before a step can be checked or saved. Choose another",
    ),
    "metric_for_best_model": (lambda name: not re.fullmatch(_METRICS, name), "it measures eval_loss"),
    "debug": (lambda names: "tpu_metrics_debug" in names, "it has only underflow_overflow"),
}
_NO_PREDICTIONS = "evaluation keeps no predictions"
#: These cannot change anything, and why.
IDLE = {
    "eval_do_concat_batches": _NO_PREDICTIONS,
    "eval_use_gather_object": _NO_PREDICTIONS,
    "eval_accumulation_steps": _NO_PREDICTIONS,
    "include_for_metrics": _NO_PREDICTIONS,
    "batch_eval_metrics": _NO_PREDICTIONS,
    "use_cache": "training uses no cache, and the saved model keeps its own setting",
    "length_column_name": "examples are not sampled by length",
    "logging_nan_inf_filter": "a loss that is not finite stops the run",
    "restore_callback_states_from_checkpoint": "a resumed run always gets all of its state back",
}
#: A number must be at least the first and below the second.
_RANGES = {
    name: bounds
    for bounds, names in {
        (1, math.inf): "per_device_train_batch_size per_device_eval_batch_size gradient_accumulation_steps "
        "dataloader_prefetch_factor ddp_timeout ddp_bucket_cap_mb",
        (0, math.inf): "learning_rate weight_decay adam_epsilon warmup_steps num_train_epochs logging_steps "
        "eval_steps eval_delay save_steps neftune_noise_alpha dataloader_num_workers",
        (0, 1): "adam_beta1 adam_beta2 label_smoothing_factor",
        (0, 2**32): "seed data_seed",
    }.items()
    for name in names.split()
}
DEFAULTS = {
    field.name: field.default_factory() if callable(field.default_factory) else field.default
    for field in dataclasses.fields(TrainingArguments)
    if field.init
}
_CHECKPOINTING = (
    *("every_n_layers", "offload", "use_reentrant", "preserve_rng_state"),
    *("determinism_check", "debug", "early_stop"),
)
OPTIMIZER = ("optim", "optim_args", "optim_target_modules")
SCHEDULER = ("lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps")


def _written(given: dict[str, Any], name: str) -> str:
    value = given[name]
    if value is True or name == "hub_token":
        return dashed(name)
    words = (str(getattr(one, "value", one)) for one in (value if isinstance(value, list) else [value]))
    return f"{dashed(name)} {' '.join(words)}"


@contextlib.contextmanager
def naming_flags(given: dict[str, Any], *names: str) -> Iterator[None]:
    """Libraries refuse a value with any type of error, and seldom name its flag."""
    try:
        yield
    except Exception as error:
        if not (flags := [_written(given, name) for name in names if name in given]):
            raise
        cause = " ".join(str(error).split())
        raise ValueError(f"{' '.join(flags)} cannot be used ({type(error).__name__}: {cause})") from error


def check_given(given: dict[str, Any]) -> None:
    """`given` has the flags of `TrainingArguments` only."""
    for name, value in given.items():
        least, bound = _RANGES.get(name, (0, 0))
        if name in _RANGES and not least <= value < bound:
            below = "finite" if bound == math.inf else f"below {bound}"
            raise ValueError(f"{dashed(name)} must be at least {least} and {below}, not {value}")
        if name not in IDLE and not WORKING.fullmatch(name) and value != DEFAULTS[name]:
            refuses, reason = REFUSED.get(name, (lambda _: True, "it is newer than this hmc_hf"))
            if refuses(value):
                raise ValueError(f"this command does not take {_written(given, name)}: {reason}")
    if math.isnan(given.get("max_grad_norm", 0)):
        raise ValueError("--max-grad-norm must be a number: 0 turns clipping off")
    steps = given.get("max_steps", -1)
    if steps == 0 or (steps < 0 and given.get("num_train_epochs") == 0):
        raise ValueError(f"{'--num-train-epochs' if steps else '--max-steps'} 0 would train nothing")
    if given.get("dataloader_persistent_workers") and not given.get("dataloader_num_workers"):
        raise ValueError("--dataloader-persistent-workers needs --dataloader-num-workers")
    if given.get("enable_jit_checkpoint") and given.get("dataloader_num_workers"):
        raise ValueError(
            "with --enable-jit-checkpoint, a launcher's SIGTERM would kill the data loader's workers, and "
            "the run before it saves: remove --dataloader-num-workers. The examples are tokenized beforehand"
        )


def _optimizer_options(training: TrainingArguments, **changes: Any) -> Any:
    changed = copy.copy(training)
    vars(changed).update(changes)
    return Trainer.get_optimizer_cls_and_kwargs(changed)[1]


def _try_a_step(training: TrainingArguments, given: dict[str, Any]) -> None:
    """On one small weight, so that a typo need not wait for the model to load."""
    weight = torch.nn.Parameter(torch.ones(2, 2, device=training.device))
    weight.grad = torch.ones_like(weight)
    with naming_flags(given, *OPTIMIZER):
        cls, options = Trainer.get_optimizer_cls_and_kwargs(training)
        optimizer = cls([weight], **{name: value for name, value in options.items() if name != "params"})
        getattr(optimizer, "train", lambda: None)()
        optimizer.step()
    with naming_flags(given, *SCHEDULER):
        kind, steps, options = training.lr_scheduler_type, 10**6, copy.copy(training.lr_scheduler_kwargs)
        scheduler = get_scheduler(kind, optimizer, training.get_warmup_steps(steps), steps, options)
        for factor in getattr(scheduler, "lr_lambdas", ()):
            float(factor(steps // 2) + factor(steps))
    words = (training.optim_args or "").replace(" ", "").split(",")
    for word in filter(None, words):
        others = ",".join(other for other in words if other != word)
        if _optimizer_options(training, optim_args=others) == _optimizer_options(training):
            name = word.partition("=")[0]
            if name not in _optimizer_options(training):
                raise ValueError(f"--optim {training.optim.value} takes no {name} in --optim-args: remove it")


def _check_checkpointing(training: TrainingArguments) -> None:
    for name, value in training.activation_checkpointing_kwargs.items():
        if name not in _CHECKPOINTING:
            problem = f"has no {name}: it takes {', '.join(_CHECKPOINTING)}"
        elif name == "every_n_layers" and not (isinstance(value, int) and value > 0):
            problem = f"needs a positive integer for every_n_layers, not {value!r}"
        elif name == "offload" and value and training.device.type == "cpu":
            problem = "cannot offload from a CPU: remove offload"
        else:
            continue
        raise ValueError(f"--activation-checkpointing-kwargs {problem}")


def _idle(training: TrainingArguments, given: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Patterns of the flags that have nothing to act on in this run, and why."""
    yield from IDLE.items()
    schedule = training.lr_scheduler_type.value
    if schedule in ("constant", "reduce_lr_on_plateau", "greedy"):
        yield "warmup_steps", f"the {schedule} schedule has no warm-up"
    if schedule in ("constant", "constant_with_warmup"):
        yield "lr_scheduler_kwargs", f"the {schedule} schedule takes none"
    if not re.match("galore|apollo", training.optim.value):
        for name in ("adam_beta1", "adam_beta2", "adam_epsilon", "optim_target_modules"):
            if name in given and _optimizer_options(training, **{name: DEFAULTS[name]}) == (
                _optimizer_options(training)
            ):
                yield name, f"{training.optim.value} does not use it"
    if training.max_steps > 0:
        yield "num_train_epochs", "--max-steps decides"
    for what in ("eval", "save", "logging"):
        if (strategy := getattr(training, f"{what}_strategy").value) != "steps":
            yield f"{what}_steps", f"--{what}-strategy is {strategy}"
    if training.eval_strategy == "no":
        yield "eval_delay|load_best_model_at_end|.*_best_model|greater_is_better", "--eval-strategy is no"
    if training.world_size == 1:
        yield "ddp_.*|fsdp.*|log_level_replica|log_on_each_node", "there is one process"
    if not training.activation_checkpointing:
        yield ".*_checkpointing_kwargs", "--activation-checkpointing is off"
    if not training.push_to_hub:
        yield "hub_.*", "--push-to-hub is off"
    if not training.report_to:
        yield "run_name|project|trackio_.*", "--report-to names no service"


def check_built(training: TrainingArguments, given: dict[str, Any]) -> list[str]:
    """Refuses what only the built arguments show. Returns a remark for each flag that changes nothing."""
    accelerator = training.accelerator_config
    accumulation = set(accelerator.gradient_accumulation_kwargs or ()) - {"sync_each_batch"}
    if any(
        (
            accelerator.split_batches,
            accelerator.dispatch_batches,
            accelerator.use_configured_state,
            accumulation,
        )
    ):
        raise ValueError(
            "of --accelerator-config this command takes only non_blocking and sync_each_batch, "
            "since it splits the batches itself: remove the rest"
        )
    if training.fp16 and training.device.type == "cpu":
        raise ValueError("--fp16 needs a GPU or an NPU: use --bf16")
    _check_checkpointing(training)
    if training.torch_compile_mode:
        with naming_flags(given, "torch_compile_mode", "torch_compile_backend"):
            torch.compile(torch.neg, mode=training.torch_compile_mode, backend=training.torch_compile_backend)
    if not re.match("galore|apollo", training.optim.value):  # these look at the model
        with warnings.catch_warnings(action="ignore"):
            _try_a_step(training, given)
    usual = DEFAULTS | {"logging_nan_inf_filter": False}
    changed = [name for name in given if given[name] != usual[name]]
    return [
        f"{dashed(name)} changes nothing, since {reason}."
        for pattern, reason in _idle(training, given)
        for name in changed
        if re.fullmatch(pattern, name)
    ]
