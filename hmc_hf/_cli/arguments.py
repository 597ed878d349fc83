"""What several commands make of the arguments that they share."""

import argparse

import torch

from hmc_hf import _machine
from hmc_hf._quantized.recipes import check_quantizing
from hmc_kernels._core.dispatch import choose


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
