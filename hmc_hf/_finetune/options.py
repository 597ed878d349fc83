"""The command's flags: ours, and those of transformers' `TrainingArguments`."""
# ruff: noqa: RUF009

import argparse
import dataclasses
import json
import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from transformers import HfArgumentParser, TrainingArguments
from transformers.hf_argparser import string_to_bool

from hmc_cli.options import MAX_RESIDENT_HELP, parse_size
from hmc_hf import _machine
from hmc_hf._finetune import trainer_flags
from hmc_hf._finetune.yaml_flags import dashed, read_flags
from hmc_hf._loading import HCCL_TIMEOUT
from hmc_hf._quantized.recipes import check_quantizing

_LORA_LEARNING_RATE = 2e-4
#: Flags that take a JSON object, and for the last two also the name of a file that has one.
_JSON = ("lr_scheduler_kwargs", "activation_checkpointing_kwargs", "gradient_checkpointing_kwargs")
_JSON_OR_FILE = ("accelerator_config", "fsdp_config")
#: When `TrainingArguments` fails on one of these, it may not say which.
_UNNAMED = (*_JSON_OR_FILE, "fsdp", "ddp_backend", "report_to")
#: Flags that take yes or no, apart from those whose default shows it.
_SWITCHES = re.compile(
    r".*_(strategy|checkpointing|tokens_seen)|ddp_(find_unused_parameters|broadcast_buffers|static_graph)|"
    r"tf32|disable_tqdm|hub_private_repo|greater_is_better"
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
    quantize: bool = _flag(False, "quantize the base model after loading it")
    format: Literal["mxfp8", "int4", "int8", "nvfp4", "mxfp4"] = _flag("mxfp8", "for --quantize")
    activations: Literal["int8"] | None = _flag(
        None, "multiply integer and FP4 weights in integers, in forward"
    )
    max_resident: str | None = _flag(None, MAX_RESIDENT_HELP)
    mxfp8: bool = _flag(False, "run the products of linear layers and experts in MXFP8")
    train_indexer: Literal["dense", "sparse"] | None = _flag(None, "also train the indexers, in this mode")
    indexer_loss_coef: float = _flag(1.0, "the weight of their loss")
    router_aux_loss_coef: float | None = _flag(None, "the balancing loss's weight; the model's unless given")
    router_bias_update_rate: float = _flag(0.0, "move the gates' selection biases this far against the load")
    fused_loss: bool = _flag(True, "never hold all the logits")
    expert_parallel: int = _flag(1, "the number of processes that share one copy of the experts")
    threads: int | None = _flag(None, "for each process; on CPUs, its share of the cores unless given")
    overwrite_output_dir: bool = _flag(False, "replace the run or model that the output folder holds")


class Settings(NamedTuple):
    """
    Attributes:
        given: The flags that the user gave, as JSON holds it.
        remarks: On those that change nothing.
    """

    options: Options
    training: TrainingArguments
    given: dict[str, Any]
    remarks: list[str]


def _check(options: Options, given: dict[str, Any]) -> None:
    needed = ("model", "data") if "preview" in given else ("model", "data", "output_dir")
    if missing := [dashed(name) for name in needed if not given.get(name)]:
        raise ValueError(f"give {' and '.join(missing)}, as flags or in the file of --config")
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
    for name, bound in (
        ("eval_fraction", 1),
        ("router_aux_loss_coef", math.inf),
        ("router_bias_update_rate", math.inf),
        ("indexer_loss_coef", math.inf),
    ):
        if not 0 <= given.get(name, 0) < bound:
            raise ValueError(f"{dashed(name)} must be at least 0 and below {bound}, not {given[name]}")
    for name, most in (("threads", 4096), ("lora_r", 65536)):
        if given.get(name, most) > most:
            raise ValueError(f"{dashed(name)} must be at most {most}, not {given[name]}")
    if options.method != "lora":
        for name in (
            name for name in given if name.startswith("lora_") or name in ("quantize", "max_resident")
        ):
            raise ValueError(f"{dashed(name)} needs --method lora, not {options.method}")
    check_quantizing(options.quantize, given.get("format"), options.activations, options.method == "lora")
    if options.max_resident is not None:
        parse_size(options.max_resident)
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
    if options.method == "lora":
        defaults["learning_rate"] = _LORA_LEARNING_RATE
    if options.eval_data or options.eval_split or options.eval_fraction:
        defaults["eval_strategy"] = "steps" if "eval_steps" in given else "epoch"
    elif given.get("eval_strategy", "no") != "no" or any(map(given.get, ("eval_on_start", "do_eval"))):
        raise ValueError("there is nothing to evaluate on: give --eval-data, --eval-split or --eval-fraction")
    if getattr(_machine.accelerator(), "type", None) == "npu":
        defaults["ddp_timeout"] = int(HCCL_TIMEOUT.total_seconds())
    return defaults


def in_effect(given: dict[str, Any]) -> dict[str, Any]:
    """Every setting, so that a default counts the same whether it is given or not."""
    ours = {field.name: field.default for field in dataclasses.fields(Options)}
    values: dict[str, Any] = trainer_flags.DEFAULTS | ours | given
    if values["method"] == "lora":
        values |= {"learning_rate": _LORA_LEARNING_RATE, "lora_alpha": 2 * values["lora_r"]} | given
    if values["method"] == "indexer":
        values["train_indexer"] = values["train_indexer"] or "dense"
    for name in filter(values.get, ("lora_target_modules", "lora_target_parameters")):
        values[name] = sorted(values[name])
    known = (name for name in values if name in ours or name in trainer_flags.DEFAULTS)
    return json.loads(json.dumps({name: values[name] for name in known}, default=str))


def _training(options: Options, theirs: dict[str, Any]) -> TrainingArguments:
    values = _defaults(options, theirs) | theirs
    for name, text in theirs.items():
        if name in _JSON or (name in _JSON_OR_FILE and text.lstrip().startswith("{")):
            with trainer_flags.naming_flags(theirs, name):
                if not isinstance(json.loads(text), dict):
                    raise TypeError('it takes a JSON object, such as {"name": 1}')
            values[name] = text.lstrip()
    values["fsdp"] = {"true": True, "false": None}.get(str(values.get("fsdp")).lower(), values.get("fsdp"))
    if "WORLD_SIZE" not in os.environ:  # accelerate would look for the other processes
        values.pop("ddp_backend", None)
    if _machine.accelerator() is None:  # or several processes would each train alone
        values["use_cpu"] = True
    values |= {name: trainer_flags.DEFAULTS[name] for name in trainer_flags.IDLE}
    values |= {"remove_unused_columns": False, "logging_nan_inf_filter": False}
    with trainer_flags.naming_flags(theirs, *_UNNAMED):
        training = TrainingArguments(**values)
    # Beside any other option, transformers would leave this to torch, whose default loses gradients.
    recomputation = {"use_reentrant": False} | (training.activation_checkpointing_kwargs or {})
    training.activation_checkpointing_kwargs = training.gradient_checkpointing_kwargs = recomputation
    return training


def parse(argv: Sequence[str]) -> Settings:
    """It also joins the other processes, as making `TrainingArguments` does."""
    parser = HfArgumentParser(
        (Options, TrainingArguments),
        prog="hmc-hf finetune",
        usage="%(prog)s --model M --data D --output-dir O [flags]",
        allow_abbrev=False,
        conflict_handler="resolve",
    )
    # transformers' parser would take it for a switch, although it also has words.
    parser.add_argument(
        *(spell("include_num_input_tokens_seen") for spell in (dashed, "--{}".format)),
        nargs="?",
        const="all",
        type=lambda text: text if text in ("all", "non_padding") else "all" if string_to_bool(text) else "no",
        help="log the tokens seen: all, non_padding or no",
    )
    parser.add_argument("--config", metavar="FILE", help="a YAML file of flags, which those given override")
    ours = [field.name for field in dataclasses.fields(Options)]
    defaults = {field.name: field.default for field in dataclasses.fields(Options)} | trainer_flags.DEFAULTS
    known = list(defaults)
    if file := parser.parse_args(argv).config:
        switches = [name for name in known if isinstance(defaults[name], bool) or _SWITCHES.fullmatch(name)]
        argv = [*read_flags(file, known, switches), *argv]
    unset = object()
    parsed = parser.parse_args(argv, argparse.Namespace(**dict.fromkeys(known, unset)))
    given = {name: value for name, value in vars(parsed).items() if name in known and value is not unset}
    options = Options(**{name: given[name] for name in ours if name in given})
    theirs = {name: value for name, value in given.items() if name not in ours}
    _check(options, given)
    trainer_flags.check_given(theirs)
    if options.method == "indexer":
        options.train_indexer = options.train_indexer or "dense"
    training = _training(options, theirs)
    remarks = trainer_flags.check_built(training, theirs)
    return Settings(options, training, json.loads(json.dumps(given, default=str)), remarks)
