"""Stream a model's answer, hold a conversation, or answer a file of prompts."""

import argparse
import functools
import sys

import torch
from safetensors import SafetensorError
from transformers import PreTrainedConfig

from hmc_hf import _file_checks, _machine, patch_model
from hmc_hf._cli.arguments import format_to_quantize
from hmc_hf._from_pretrained import load_base, with_adapter
from hmc_hf._generate import prompts, terminal
from hmc_hf._generate.answering import Answerer, sampling
from hmc_hf._loading import read_config, read_tokenizer
from hmc_hf._named import Named, resolve
from hmc_hf._on_disk import choice
from hmc_hf._versions import require

_PROMPT = "Explain in a few sentences what a mixture-of-experts model is."
_BATCH_SIZE = 8


def _check(args: argparse.Namespace) -> None:
    if (args.input is None) != (args.output is None):
        raise ValueError("--input and --output go together: give both")
    if args.input is not None and (args.chat or args.prompt is not None):
        raise ValueError("--input has the prompts: leave out --prompt and --chat")
    if args.batch_size and args.input is None:
        raise ValueError("--batch-size needs --input")
    if args.raw and (args.chat or args.system is not None or args.chat_template):
        raise ValueError("--raw skips the chat template: leave out --chat, --system and --chat-template")
    if args.chat and args.prompt == "-":
        raise ValueError("--chat reads its turns from standard input: leave out --prompt -")


def _encoder(args: argparse.Namespace, named: Named, config: PreTrainedConfig) -> prompts.Encoder:
    tokenizer = read_tokenizer(named.tokenizer)
    if args.chat_template:
        require("--chat-template", "datasets")
        from hmc_hf._finetune.data import read_template  # slow to import

        tokenizer.chat_template = read_template(args.chat_template.expanduser())
    system = None if args.system is None else prompts.checked(args.system, "--system")
    encoder = prompts.Encoder(tokenizer, config, system, args.raw)
    if (args.chat or system) and not encoder.chats:
        raise ValueError(
            f"{named.tokenizer} has no chat template for --chat or --system: give --chat-template"
        )
    return encoder


def _load(args: argparse.Namespace, named: Named, config: PreTrainedConfig) -> torch.nn.Module:
    max_resident, say = args.max_resident, functools.partial(print, file=sys.stderr)
    if max_resident or not (args.device_map or args.offload_folder):
        max_resident = choice.choose(max_resident, named, config, args.dtype, _machine.accelerator(), say)
    options = {
        "generation_config": _file_checks.read_generation_config(named.own),
        "device_map": args.device_map or _machine.accelerator(),
        "offload_folder": args.offload_folder,
    }
    try:
        model = load_base(named, max_resident, dtype=args.dtype, trust_remote_code=False, **options)[0]
    except SafetensorError as error:  # what it reads has been checked
        if args.offload_folder is None:
            raise
        raise OSError(f"could not write in {args.offload_folder} ({error}): name another folder") from error
    patch_model(model, activations=args.activations)
    return with_adapter(model, named.adapter.name) if named.adapter else model


def run(args: argparse.Namespace) -> int:
    _check(args)
    format, settings, prompt = format_to_quantize(args, may_be_quantized=True), sampling(args), args.prompt
    if prompt is not None:
        prompt = prompts.checked(prompts.standard_input() if prompt == "-" else prompt)
    named = resolve(args.model, args.base).quantized_to(format)
    config = read_config(named.weights)  # its errors are clearer than a tokenizer's
    encoder = _encoder(args, named, config)
    if args.input is None:
        ids = encoder.question(prompt or ("Hello" if args.chat else _PROMPT))
    else:
        require("--input", "datasets")
        from hmc_hf._generate import files  # slow to import

        files.check_output(args.output)
        rows = files.read(args.input, encoder)
    answerer = Answerer(_load(args, named, config), encoder.tokenizer, args.model, settings)
    if args.seed is not None:
        torch.manual_seed(args.seed)
    if args.input is not None:
        files.write(answerer, rows, args.output, args.batch_size or _BATCH_SIZE)
    elif args.chat:
        terminal.converse(answerer, encoder, prompt)
    else:
        terminal.stream(answerer, ids)
    return 0
