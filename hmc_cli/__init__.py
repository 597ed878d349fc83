"""The `hmc-hf` command, as far as it needs only the standard library. Private.

torch takes seconds to import, so help, a mistyped flag and `run` do without it and without `hmc_hf`.
"""

import contextlib
import importlib
import sys
from collections.abc import Sequence
from typing import Any

from hmc_cli import launch
from hmc_cli.output import CommandError, Output, OutputError
from hmc_cli.parser import parse


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    output: Any = sys.stdout and Output(sys.stdout)
    try:
        with contextlib.redirect_stdout(output):
            try:
                if (args := parse(words)).command == "run":
                    launch.run(args)
                return importlib.import_module("hmc_hf._cli").execute(args)
            finally:
                print(end="", flush=True)
    except KeyboardInterrupt:
        return 130
    except (CommandError, OutputError) as error:
        print(f"hmc-hf {words[0]}: error: {error}", file=sys.stderr)
        return getattr(error, "status", 1)
