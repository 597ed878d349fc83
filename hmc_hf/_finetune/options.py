"""The command's flags: ours, and those of transformers' `TrainingArguments`."""
# ruff: noqa: RUF009

import argparse
import dataclasses
import difflib
import json
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import yaml
from transformers import HfArgumentParser, TrainingArguments

from hmc_hf import _machine
from hmc_hf._loading import HCCL_TIMEOUT

_LORA_LEARNING_RATE = 2e-4
#: Flags of `TrainingArguments` that would replace our kernels, our checkpoints or our split of the batches.
_REFUSED = (
    "deepspeed",
    "use_liger_kernel",
    "save_on_each_node",
    "parallelism_config",
    "auto_find_batch_size",
)


def _flag(default: Any, help: str) -> Any:
    return dataclasses.field(default=default, metadata={"help": help})


@dataclass
class Options:
    model: str | None = _flag(None, "a hub name or a folder, quantized or not")
    data: list[str] | None = _flag(None, "files, folders or a hub name")
    split: str = _flag("train", "the split of a hub dataset or a folder")
    eval_data: list[str] | None = _flag(None, "held-out data")
    eval_split: str | None = _flag(None, "the split to evaluate on, of --eval-data or else of --data")
    eval_fraction: float = _flag(0.0, "or the share of --data to hold out")
    chat_template: str | None = _flag(None, "a Jinja file to use in place of the tokenizer's template")
    preview: int = _flag(0, "print this many examples as the model will see them, and train nothing")
    max_length: int = _flag(1024, "the most tokens in an example, and in a packed row")
    packing: bool = _flag(False, "join short examples into rows of --max-length tokens")
    method: Literal["lora", "full", "indexer"] = _flag("lora", "train adapters, all weights, or the indexers")
    lora_r: int = _flag(16, "the adapters' rank")
    lora_alpha: int | None = _flag(None, "twice the rank unless given")
    lora_target_modules: list[str] | None = _flag(None, "linear layers to adapt, or 'none'")
    lora_target_parameters: list[str] | None = _flag(None, "expert stacks to adapt, or 'none'")
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = _flag("auto", "of the weights")
    quantize: bool = _flag(False, "quantize the base model to MXFP8 after loading it")
    mxfp8: bool = _flag(False, "run the products of linear layers and experts in MXFP8")
    train_indexer: Literal["dense", "sparse"] | None = _flag(None, "also train the indexers, in this mode")
    indexer_loss_coef: float = _flag(1.0, "the weight of their loss")
    router_aux_loss_coef: float | None = _flag(None, "the balancing loss's weight; the model's unless given")
    fused_loss: bool = _flag(True, "never hold all the logits")
    expert_parallel: int = _flag(1, "the number of processes that share one copy of the experts")
    threads: int | None = _flag(None, "for each process; on CPUs, its share of the cores unless given")
    overwrite_output_dir: bool = _flag(False, "replace the run or model that the output folder holds")


class Settings(NamedTuple):
    """
    Attributes:
        given: The flags that the user gave, as JSON holds it.
    """

    options: Options
    training: TrainingArguments
    given: dict[str, Any]


def dashed(name: str) -> str:
    return "--" + name.replace("_", "-")


def _from_yaml(path: str, known: Sequence[str]) -> list[str]:
    """As flags, so that the file's values are checked as theirs are."""
    try:
        content = yaml.safe_load(Path(path).read_bytes())
    except yaml.YAMLError as error:
        raise ValueError(f"{path} is not valid YAML: {error}") from error
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold flags and their values, such as 'learning_rate: 1e-4'")
    flags = []
    for key, value in content.items():
        name = str(key).replace("-", "_")
        if name not in known:
            close = difflib.get_close_matches(name, known, 1)
            raise ValueError(
                f"{path}: {key} is no setting" + (f": did you mean {close[0]}?" if close else "")
            )
        if isinstance(value, list):
            flags += [dashed(name), *map(str, value or ["none"])]
        elif value is False:  # YAML reads a strategy of `no` as False, and a switch takes "no" too
            flags.append(f"{dashed(name)}=no")
        elif value is not None:
            flags.append(f"{dashed(name)}={json.dumps(value) if isinstance(value, dict) else value}")
    return flags


def _check(options: Options, given: dict[str, Any]) -> None:
    needed = ("model", "data") if "preview" in given else ("model", "data", "output_dir")
    if missing := [dashed(name) for name in needed if not given.get(name)]:
        raise ValueError(f"give {' and '.join(missing)}, as flags or in the file of --config")
    for name in filter(given.get, _REFUSED):
        raise ValueError(
            f"this command does not take {dashed(name)}: patch the model in a Trainer of your own"
        )
    for name, least in (
        ("max_length", 2),
        ("preview", 1),
        ("lora_r", 1),
        ("lora_alpha", 1),
        ("expert_parallel", 1),
        ("threads", 1),
    ):
        if given.get(name, least) < least:
            raise ValueError(f"{dashed(name)} must be at least {least}, not {given[name]}")
    for name, bound in (("eval_fraction", 1), ("router_aux_loss_coef", math.inf)):
        if not 0 <= given.get(name, 0) < bound:
            raise ValueError(f"{dashed(name)} must be at least 0 and below {bound}, not {given[name]}")
    if options.method != "lora":
        for name in (name for name in given if name.startswith("lora_") or name == "quantize"):
            raise ValueError(f"{dashed(name)} needs --method lora, not {options.method}")
    if given.get("train_sampling_strategy", "random") not in ("random", "sequential"):
        raise ValueError(
            f"--train-sampling-strategy {given['train_sampling_strategy']} would not resume exactly: "
            "use random or sequential, with --packing to avoid padding"
        )
    if "indexer_loss_coef" in given and not (options.train_indexer or options.method == "indexer"):
        raise ValueError("--indexer-loss-coef needs --train-indexer")
    if options.eval_fraction and (options.eval_data or options.eval_split):
        raise ValueError("give --eval-fraction, or --eval-data or --eval-split, but not both")
    if options.quantize and options.expert_parallel > 1:
        raise ValueError("--quantize needs whole weights: run hmc-hf quantize first, and name its output")
    if options.train_indexer and options.method == "lora" and options.expert_parallel > 1:
        raise ValueError(
            "PEFT cannot copy the indexers once --expert-parallel has sharded them: "
            "train them in a run of their own, with --method indexer"
        )
    processes = int(os.environ.get("WORLD_SIZE", "1"))
    if processes % options.expert_parallel:
        raise ValueError(
            f"--expert-parallel {options.expert_parallel} must divide the number of processes, which is "
            f"{processes}: start a multiple of it with accelerate launch --multi_gpu --num_processes"
        )


def _defaults(options: Options, given: dict[str, Any]) -> dict[str, Any]:
    """Ours, where they differ from those of `TrainingArguments`."""
    defaults: dict[str, Any] = {"logging_steps": 10, "ddp_find_unused_parameters": True}
    defaults["logging_nan_inf_filter"] = False  # it would log a diverged run's last good loss
    if options.method == "lora":
        defaults["learning_rate"] = _LORA_LEARNING_RATE
    if options.eval_data or options.eval_split or options.eval_fraction:
        defaults["eval_strategy"] = "steps" if "eval_steps" in given else "epoch"
    elif given.get("eval_strategy", "no") != "no" or any(map(given.get, ("eval_on_start", "do_eval"))):
        raise ValueError("there is nothing to evaluate on: give --eval-data, --eval-split or --eval-fraction")
    accelerator = _machine.accelerator()
    if accelerator is None:  # without use_cpu, several processes would each train alone
        defaults |= {"use_cpu": True, "dataloader_pin_memory": False}
    elif accelerator.type == "npu":
        defaults["ddp_timeout"] = int(HCCL_TIMEOUT.total_seconds())
    return defaults


def parse(argv: Sequence[str]) -> Settings:
    """It also joins the other processes, as making `TrainingArguments` does."""
    parser = HfArgumentParser(
        (Options, TrainingArguments),
        prog="hmc-hf finetune",
        usage="%(prog)s --model M --data D --output-dir O [flags]",
        allow_abbrev=False,
    )
    parser.add_argument("--config", metavar="FILE", help="a YAML file of flags, which those given override")
    ours = [field.name for field in dataclasses.fields(Options)]
    known = ours + [field.name for field in dataclasses.fields(TrainingArguments) if field.init]
    if file := parser.parse_args(argv).config:
        argv = [*_from_yaml(file, known), *argv]
    unset = object()
    parsed = parser.parse_args(argv, argparse.Namespace(**dict.fromkeys(known, unset)))
    given = {name: value for name, value in vars(parsed).items() if name in known and value is not unset}
    options = Options(**{name: given[name] for name in ours if name in given})
    _check(options, given)
    if options.method == "indexer":
        options.train_indexer = options.train_indexer or "dense"
    theirs = {name: value for name, value in given.items() if name not in ours}
    training = TrainingArguments(**_defaults(options, given) | theirs)
    training.remove_unused_columns = False
    return Settings(options, training, json.loads(json.dumps(given, default=str)))
