"""Show the backends and instruction sets that run here, and why any other does not."""

import argparse
import os
import time
from pathlib import Path

import torch

from hmc_cli.options import VERIFIED_TOKENS
from hmc_hf import _machine, _versions
from hmc_hf._table import format_table
from hmc_kernels._backends.cpu import library
from hmc_kernels._backends.device.backend import DeviceBackend
from hmc_kernels._backends.multicore import library as multicore
from hmc_kernels._core.dispatch import BACKENDS, FOR_DEVICE, choose
from hmc_kernels._core.kernel import Matmul
from hmc_kernels._versions import installed

_WORK: dict[str, Matmul | None] = {"gates": None, "experts": "many", "experts, decoding": "few"}


def _build_status(name: str) -> str:
    if name == library.active().name:
        return "in use"
    if reason := library.load(name).unsupported_reason:
        return f"unavailable: {reason}"
    capped = library.BUILDS.index(name) < library.BUILDS.index(library.active().name or "portable")
    return f"above the cap set by {library.CAP_VARIABLE}" if capped else "available"


def _choices(device_type: str) -> list[tuple[str, ...]]:
    rows: list[tuple[str, ...]] = []
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        for work, matmul in _WORK.items():
            backend, reason = choose("auto", device_type, dtype, matmul)
            rows.append((device_type, str(dtype).removeprefix("torch."), work, backend, reason or ""))
    return rows


def _backend_status(name: str) -> str:
    device_type = next((device for device, own in FOR_DEVICE.items() if own == name), "cpu")
    why = BACKENDS[name].unsupported_reason(device_type, torch.float32)
    return f"unavailable: {why}" if why else "available"


def _ascend() -> list[str]:
    if isinstance(toolkit := multicore.ascend_backend().toolkit, str):
        return []
    npu, megakernels = toolkit.library, multicore.load()
    doubt = multicore.path_problem()
    status = megakernels if isinstance(megakernels, str) else "; ".join(filter(None, ("available", doubt)))
    lines = [
        f"torch_npu {npu.version} on {npu.device_name}, taken for {npu.chip or 'a chip that we do not know'}",
        f"CANN: {npu.cann_version()} in {os.environ.get('ASCEND_HOME_PATH', 'an unknown place')}",
        f"hyper_multicore: {status}",
    ]
    kernels = toolkit.kernels.items()
    rows = [
        (name, f"reference: {own}" if isinstance(own, str) else own.library or "torch_npu")
        for name, own in kernels
    ]
    return ["\n".join(lines), format_table(("Ascend function", "runs on"), rows)]


def _liger() -> list[str]:
    backend = BACKENDS["triton"]
    if not isinstance(backend, DeviceBackend) or isinstance(backend.toolkit, str):
        return []
    names = [
        name for name, own in backend.toolkit.kernels.items() if not isinstance(own, str) and own.library
    ]
    return [
        f"Liger-Kernel: {'used for ' + ', '.join(names) if names else 'not used, so our own kernels run'}"
    ]


def _packages() -> str:
    rows = []
    for name, use in _versions.USES.items():
        problem = _versions.problem(name)
        rows.append((name, use, f"unavailable: it {problem}" if problem else str(installed(name))))
    return format_table(("package", "needed for", "status"), rows)


def _describe() -> str:
    accelerator = _machine.accelerator()
    devices = ["cpu", *([accelerator.type] if accelerator else [])]
    sections = [
        ", ".join(f"{name} {version}" for name, version in _machine.versions().items())
        + f"\nprocessor: {_machine.processor()}"
        + f"\naccelerator: {_machine.device_name(accelerator) if accelerator else 'none'}",
        _packages(),
        format_table(("backend", "status"), [(name, _backend_status(name)) for name in BACKENDS]),
        *_ascend(),
        *_liger(),
        format_table(("CPU build", "status"), [(name, _build_status(name)) for name in library.BUILDS]),
        format_table(
            ("device", "dtype", "work", "auto picks", "reason"),
            [row for device in devices for row in _choices(device)],
        ),
    ]
    return "\n\n".join(sections)


def _verify(args: argparse.Namespace) -> int:
    from hmc_hf._verify import report

    path = args.output or Path(time.strftime("hmc-hf-report-%Y%m%d-%H%M%S.txt"))
    backend, tokens = args.backend or "auto", VERIFIED_TOKENS if args.tokens is None else args.tokens
    if path.exists():
        raise ValueError(f"{path} exists: name a new file in --output")
    if tokens < 32:
        raise ValueError(f"--tokens must be at least 32, not {tokens}")
    try:
        device = torch.zeros(1, device=args.device or _machine.accelerator() or "cpu").device
    except (AssertionError, ImportError, RuntimeError) as error:
        raise ValueError(f"torch cannot use the device {args.device or 'that it found'}: {error}") from error
    choose(backend, device.type, torch.bfloat16)  # raises if the backend cannot run there
    print(description := _describe())
    try:
        passed = report.write(path, description, device, backend, tokens)
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(f"could not write {path} ({error.strerror}): name another file in --output") from error
    print(f"The report is in {path}.")
    return 0 if passed else 1


def run(args: argparse.Namespace) -> int:
    if args.verify:
        return _verify(args)
    for name in ("output", "device", "backend", "tokens"):
        if getattr(args, name) is not None:
            raise ValueError(f"--{name} has no effect by itself: add --verify")
    print(_describe())
    return 0
