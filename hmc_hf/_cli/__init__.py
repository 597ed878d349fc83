"""The `hmc-hf` command. Each subcommand is a module with `add_arguments` and `run`."""

import argparse
import sys
from collections.abc import Sequence

from hmc_hf._cli import bench, doctor, generate, inspect, quantize

_COMMANDS = {"doctor": doctor, "inspect": inspect, "quantize": quantize, "generate": generate, "bench": bench}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="hmc-hf", description="Fused kernels for Hugging Face mixture-of-experts models."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        summary = module.__doc__
        module.add_arguments(commands.add_parser(name, help=summary, description=summary, allow_abbrev=False))
    args = parser.parse_args(argv)
    try:
        return _COMMANDS[args.command].run(args)
    except (OSError, ValueError) as error:
        print(f"hmc-hf {args.command}: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
