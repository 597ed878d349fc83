"""The `hmc-hf` command. Each subcommand is a module with `run`, and most have `add_arguments`."""

import argparse
import sys
from collections.abc import Sequence

from hmc_hf import LowPrecisionCapabilityError
from hmc_hf._cli import bench, doctor, finetune, generate, inspect, profile, quantize, replay
from hmc_kernels._versions import VersionError

_COMMANDS = {
    "doctor": doctor,
    "inspect": inspect,
    "quantize": quantize,
    "generate": generate,
    "finetune": finetune,
    "bench": bench,
    "profile": profile,
    "replay": replay,
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="hmc-hf", description="Fused kernels for Hugging Face mixture-of-experts models."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        summary = module.__doc__
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if module is not finetune:
            module.add_arguments(command)
    words = list(sys.argv[1:] if argv is None else argv)
    own_parser = words[:1] == ["finetune"]  # its flags come from Trainer, which is slow to import
    args = argparse.Namespace(command="finetune", flags=words[1:]) if own_parser else parser.parse_args(words)
    try:
        return _COMMANDS[args.command].run(args)
    except (OSError, ValueError, LowPrecisionCapabilityError, VersionError) as error:
        print(f"hmc-hf {args.command}: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
