"""Show the backends and instruction sets that run here, and why any other does not."""

import argparse

import torch

from hmc_hf import _machine
from hmc_hf._table import format_table
from hmc_kernels._backends import BACKENDS, choose
from hmc_kernels._cpu import library


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = f"{library.CAP_VARIABLE} caps the CPU build: {', '.join(library.BUILDS)}."


def _build_status(name: str) -> str:
    if name == library.active().name:
        return "in use"
    if problem := library.load(name).problem:
        return f"unavailable: {problem}"
    capped = library.BUILDS.index(name) < library.BUILDS.index(library.active().name or "portable")
    return f"above the cap set by {library.CAP_VARIABLE}" if capped else "available"


def _choices(device_type: str) -> list[tuple[str, ...]]:
    rows: list[tuple[str, ...]] = []
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        for work, matmul in (("gates", None), ("experts", "many"), ("experts, decoding", "few")):
            backend, reason = choose("auto", device_type, dtype, matmul)
            rows.append((device_type, str(dtype).removeprefix("torch."), work, backend, reason or ""))
    return rows


def run(args: argparse.Namespace) -> int:
    accelerator = _machine.accelerator()
    refusals = {name: backend.refusal("cpu", torch.float32) for name, backend in BACKENDS.items()}
    devices = ["cpu", *([accelerator.type] if accelerator else [])]
    sections = [
        ", ".join(f"{name} {version}" for name, version in _machine.versions().items())
        + f"\nprocessor: {_machine.processor()}"
        + f"\naccelerator: {_machine.device_name(accelerator) if accelerator else 'none'}",
        format_table(
            ("backend", "status"),
            [(name, f"unavailable: {why}" if why else "available") for name, why in refusals.items()],
        ),
        format_table(("CPU build", "status"), [(name, _build_status(name)) for name in library.BUILDS]),
        format_table(
            ("device", "dtype", "work", "auto picks", "reason"),
            [row for device in devices for row in _choices(device)],
        ),
    ]
    print(*sections, sep="\n\n")
    return 0
