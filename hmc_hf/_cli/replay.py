"""Run dumped kernel calls again, and compare each output with the reference's."""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from hmc_cli.options import AGREES, DIFFERS, FAILED
from hmc_cli.output import OutputError
from hmc_hf import _process_limits
from hmc_hf._errors import cause
from hmc_hf._table import format_table
from hmc_kernels._core.compare import errors, tolerance_of
from hmc_kernels._core.dispatch import BACKENDS, FOR_DEVICE, choose
from hmc_kernels._core.quantized import Weight
from hmc_kernels._core.records import tensors_in
from hmc_kernels._diagnostics.calls import NamedCall
from hmc_kernels._diagnostics.dumps import files, replay
from hmc_kernels._diagnostics.dumps.non_finite import non_finite
from hmc_kernels._diagnostics.dumps.recorder import Site, describe_device

_CPU = torch.device("cpu")
#: The memory that reading a dump and running the reference may take: for any, for a thread, and for a byte.
_BASE_BYTES, _THREAD_BYTES, _FACTOR = 1 << 30, 1 << 26, 256


def _device(name: str | None, backend: str) -> torch.device:
    if name is None:
        own = next((kind for kind, served in FOR_DEVICE.items() if served == backend), "cpu")
        usable = BACKENDS.get(backend, BACKENDS["reference"]).unsupported_reason(own, torch.float32) is None
        name = own if usable and hasattr(torch, own) and getattr(torch, own).is_available() else "cpu"
    if name.startswith("npu"):
        BACKENDS["ascend"].unsupported_reason("npu", torch.float32)  # loading it teaches torch that device
    try:
        device = torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        why = str(error).strip().partition("\n")[0]
        raise ValueError(f"--device {name} cannot be used here: {why}") from error
    if device.type == "meta":
        raise ValueError("--device meta holds no values: use cpu or an accelerator")
    return _CPU if device.type == "cpu" else device


def _paths(given: list[Path]) -> Iterator[Path]:
    for path in given:
        found = sorted(path.glob(f"*{files.SUFFIX}")) if path.is_dir() else [path]
        if not found:
            raise FileNotFoundError(f"{path} holds no dumps: hmc_hf.dump and watch_non_finite write them")
        yield from found


def _read(path: Path) -> files.Dump:
    manifest = (dump := files.read(path)).manifest
    if manifest["level"] != "L0":
        raise files.DumpError(f"{path} holds one task's rows, and replay needs a whole call: use level='L0'")
    if manifest["left_out"]:
        raise files.DumpError(
            f"{path} lacks {', '.join(manifest['left_out'])}, and replay needs a whole call: dump it without "
            "`stage` and `operand`"
        )
    return dump


def _describe(value: Weight) -> str:
    return f"{files.dtype_name(next(tensors_in(value)).dtype)} {list(value.shape)}"


def _replayed(
    recorded: NamedCall[Any], backend: str, device: torch.device
) -> tuple[NamedCall[Any] | None, str, bool]:
    """The call if there is anything to compare, what happened, and whether that is a failure."""
    try:
        name, reason = choose(backend, device.type, recorded.dtype)  # speed is of no concern here
    except ValueError as refusal:
        return None, f"NOT RUN: {refusal}", True
    if name == "reference" and device == _CPU:
        return None, "the reference itself" + (f", since {reason}" if reason else ""), False
    where = f"{name} backend on {describe_device(device)}" + (f", since {reason}" if reason else "")
    try:
        with torch.accelerator.device_index(device.index):
            done, fallback = replay.rerun(recorded, name, device)
            torch.get_device_module(device).synchronize()
    except Exception as error:  # a kernel that raises is a finding, and the recorded outputs are still judged
        return None, f"NOT RUN: the {where} raised {type(error).__name__}: {error}", True
    if fallback:
        return None, f"NOT RUN: the {name} backend fell back to the reference: {fallback}", True
    return done, where, False


def _replay(path: Path, backend: str, device: torch.device) -> int:
    with _process_limits.memory(
        _BASE_BYTES + _THREAD_BYTES * torch.get_num_threads() + _FACTOR * path.stat().st_size
    ):
        manifest = (dump := _read(path)).manifest
        try:
            recorded = replay.restore(dump)
            want, _ = replay.rerun(recorded, "reference", _CPU)
        except Exception as error:
            why = f"{type(error).__name__}: {cause(error)}"
            raise files.DumpError(f"the reference cannot run {path}: {why}") from error
    done, outcome, failed = _replayed(recorded, backend, device)
    calls = {"recorded": recorded} | ({"replayed": done} if done else {})
    allowed = tolerance_of(want.call, want.out)
    columns = [errors(want.call, call.out, want.out, allowed) for call in calls.values()]
    rows = [
        (name, _describe(value), *(c[name].text + " DIFFERS" * c[name].wrong for c in columns))
        for name, (_, value) in want.outputs.items()
    ]
    versions = ", ".join(f"{package} {version}" for package, version in manifest["versions"].items())
    fell_back = f"; it fell back to the reference: {manifest['fallback']}" if manifest["fallback"] else ""
    print(path, Site(*(manifest[field] for field in Site._fields)), sep="\n")
    print(f"recorded: {manifest['backend']} backend on {manifest['device']}, {versions}{fell_back}")
    print(f"replayed: {outcome}")
    print(f"Relative L2 error against the reference on the CPU; {allowed:g} is allowed.")
    print(format_table(("output", "type", *calls), rows))
    sides = {"inputs": recorded.inputs, "reference's outputs": want.outputs}
    for title, operands in sides.items():
        if found := non_finite(recorded, operands):
            print(f"Non-finite in the {title}: {', '.join(map(str, found))}")
    print()
    differs = any(error.wrong for column in columns for error in column.values())
    return DIFFERS if differs else FAILED if failed else AGREES


def run(args: argparse.Namespace) -> int:
    device, statuses = _device(args.device, args.backend), []
    for path in list(_paths(args.dumps)):
        try:
            statuses.append(_replay(path, args.backend, device))
        except OutputError:
            raise
        except Exception as error:  # the other dumps are still replayed
            is_named = isinstance(error, OSError | files.DumpError)
            message = error if is_named else f"{path} cannot be replayed ({cause(error)}): make a new dump"
            print(f"hmc-hf replay: error: {message}", file=sys.stderr)
            statuses.append(FAILED)
    counts = (statuses.count(status) for status in (AGREES, DIFFERS, FAILED))
    print("Dumps that agree: {}, differ: {}, were not replayed: {}".format(*counts))
    return max(statuses)
