"""Runs the parts in turn, the most telling first."""

import argparse
import functools
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

import gpu_check
from gpu_check import commands, counts, operators, training, whole_model
from gpu_check.findings import Finding, Summary
from gpu_check.settings import Settings
from gpu_check.workers import ROOT
from hmc_cli.arguments import positive
from hmc_hf import _machine

PARTS: dict[str, Callable[[Settings], Iterator[Finding]]] = {
    "kernels": functools.partial(operators.check, "kernels"),
    "qwen3-moe": functools.partial(training.check, "qwen3-moe"),
    "qwen3-moe-lora": functools.partial(training.check, "qwen3-moe-lora"),
    "whole-model": whole_model.check,
    "v4-mini": functools.partial(training.check, "v4-mini"),
    "more-kernels": functools.partial(operators.check, "more-kernels"),
    "granite": functools.partial(training.check, "granite"),
    "tests": commands.tests,
    "doctor": commands.doctor,
    "counts": counts.check,
}
#: With the start before it and the clean-up after it, a part then ends within 8 minutes.
_SECONDS = 435


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="gpu-check", description=gpu_check.__doc__)
    add = parser.add_argument
    add(
        "--only",
        nargs="+",
        choices=PARTS,
        default=PARTS,
        help="the parts to run (default: all, in this order)",
    )
    add("--tokens", type=positive, default=8192, help="in a training step (default: %(default)s)")
    add("--device", default="cuda", help="(default: %(default)s)")
    add("--seconds", type=positive, default=_SECONDS, help="for each part (default: %(default)s)")
    add("--rehearse", action="store_true", help="needs no GPU: small sizes, on Triton's interpreter")
    add("--out", type=Path, default=ROOT / "build/gpu-check", help="for reports (default: build/gpu-check)")
    args = parser.parse_args(arguments)
    if args.rehearse:
        args.device = "cpu"
        os.environ.update(TRITON_INTERPRET="1", LIGER_FUSED_MOE_AUTOTUNE="0")  # tuning needs a driver
    if list(args.only) == ["counts"]:
        args.device = "cpu"
    if args.device.startswith("cuda") and not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} finds no CUDA GPU: see docs/gpu.md for how to install")
    out = args.out.resolve()
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"cannot write reports to {out} ({error.strerror}): name another folder with --out")
    summary = Summary(out / "summary.txt")
    hardware = (
        "a rehearsal on the interpreter" if args.rehearse else _machine.device_name(torch.device(args.device))
    )
    summary.say(f"# {hardware}: " + ", ".join(map(" ".join, _machine.versions().items())))
    for part in args.only:
        start = time.monotonic()
        summary.say(f"## {part}")
        for finding in PARTS[part](
            Settings(args.device, args.tokens, out, args.rehearse, start + args.seconds)
        ):
            summary.add(finding)
        summary.add(Finding(part, f"took {time.monotonic() - start:.0f} s"))
    print(f"The reports are in {out}.")
    return int(summary.failed)
