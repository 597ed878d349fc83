"""The subcommands of `hmc-hf`. Each is a module with `run`, which gets what `hmc_cli` has parsed."""

import argparse
import importlib

from safetensors import SafetensorError

from hmc_cli import main as main  # the script of an earlier install names it here
from hmc_cli.output import CommandError
from hmc_hf import LowPrecisionCapabilityError
from hmc_hf._errors import cause, is_out_of_memory
from hmc_kernels._versions import VersionError

_EXPECTED = (OSError, ValueError, ImportError, SafetensorError, LowPrecisionCapabilityError, VersionError)


def execute(args: argparse.Namespace) -> int:
    try:
        return importlib.import_module(f"{__name__}.{args.command}").run(args)
    except Exception as error:
        if is_out_of_memory(error):
            message = f"out of memory ({cause(error)}): free some, or use a smaller model or fewer tokens"
            raise CommandError(message) from error
        if isinstance(error, _EXPECTED):
            raise CommandError(str(error)) from error
        raise
