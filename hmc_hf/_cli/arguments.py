"""Arguments that several commands share."""

import argparse

import torch

from hmc_hf import _machine
from hmc_hf._bench.models import GRANITE, V4_MINI
from hmc_hf._on_disk import budget
from hmc_hf._patch import ACTIVATIONS
from hmc_hf._quantized.recipes import FORMATS, check_quantizing
from hmc_kernels._core.dispatch import BACKENDS, choose


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def add_model(parser: argparse.ArgumentParser) -> None:
    """What `bench` and `profile` run, and on what."""
    add = parser.add_argument
    kinds = f"a hub name, a folder, or {V4_MINI}, a small random DeepSeek-V4 (default: %(default)s)"
    add("model", metavar="MODEL", nargs="?", default=GRANITE, help=kinds)
    add("--random-weights", action="store_true", help="load no weights; MODEL may then be a config.json")
    add("--dtype", choices=("bfloat16", "float16", "float32"), default="bfloat16", help="(default: bfloat16)")
    add("--device", help="(default: the accelerator if there is one, or else the CPU)")
    add("--backend", choices=("auto", *BACKENDS), default="auto", help="passed to patch_model")


def add_quantization(parser: argparse.ArgumentParser) -> None:
    """What goes beside `--quantize`."""
    parser.add_argument("--format", choices=FORMATS, help="for --quantize (default: mxfp8)")
    parser.add_argument(
        "--activations", choices=ACTIVATIONS, help="multiply integer and FP4 weights in integers"
    )


def _size(text: str) -> str:
    try:
        budget.parse(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from error
    return text


def add_max_resident(parser: argparse.ArgumentParser, help: str = budget.HELP) -> None:
    parser.add_argument("--max-resident", type=_size, metavar="SIZE", help=help)


def format_to_quantize(args: argparse.Namespace, may_be_quantized: bool = False) -> str | None:
    """None without `--quantize`."""
    check_quantizing(args.quantize, args.format, args.activations, may_be_quantized)
    return (args.format or "mxfp8") if args.quantize else None


def placement(args: argparse.Namespace) -> tuple[torch.device, torch.dtype]:
    """From the arguments of `add_model`. It raises if the backend cannot run there."""
    try:
        device = torch.empty(0, device=args.device or _machine.accelerator() or "cpu").device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(f"--device {args.device} is not usable here ({error}): see hmc-hf doctor") from error
    dtype = getattr(torch, args.dtype)
    choose(args.backend, device.type, dtype)
    return device, dtype
