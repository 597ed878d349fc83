"""From the command line's words to a namespace."""

import argparse
from typing import NoReturn

from hmc_cli.commands import COMMANDS


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> NoReturn:
        from importlib import metadata  # it would double the time of --help

        print(f"hmc-hf {metadata.version('hmc_hf')}")
        parser.exit()


def parse(words: list[str]) -> argparse.Namespace:
    if words[:1] == ["finetune"]:  # its flags come from Trainer, which is slow to import
        return argparse.Namespace(command="finetune", flags=words[1:])
    parser = argparse.ArgumentParser(
        prog="hmc-hf", description="Fused kernels for Hugging Face mixture-of-experts models."
    )
    parser.add_argument(
        "--version", action=_Version, nargs=0, default=argparse.SUPPRESS, help="show the version and exit"
    )
    commands = parser.add_subparsers(dest="command", required=True)
    for add_arguments in COMMANDS:
        name, summary = add_arguments.__name__, add_arguments.__doc__
        add_arguments(commands.add_parser(name, help=summary, description=summary, allow_abbrev=False))
    return parser.parse_args(words)
