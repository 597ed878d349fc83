"""`hmc-hf run`. The program takes this process's place, so signals and the exit status are its own."""

import argparse
import json
import os
import shutil
import signal
import sys
import sysconfig
from pathlib import Path
from typing import NoReturn

from hmc_cli.output import CommandError

#: It has the options as JSON, for every process that the program starts.
VARIABLE = "HMC_HF_RUN"
_NOT_FOUND, _NOT_EXECUTABLE = 127, 126  # as in a shell


def _command(program: str) -> list[str]:
    """The scripts of our own environment come first, since hmc_hf is sure to be installed there."""
    if program.endswith(".py") and Path(program).is_file():
        return [sys.executable, program]
    found = shutil.which(program, path=sysconfig.get_path("scripts")) or shutil.which(program)
    if not (found or Path(program).is_file()):
        message = f"there is no program or .py file {program}: install it, or give its path"
        raise CommandError(message, _NOT_FOUND)
    return [found or program]


def run(args: argparse.Namespace) -> NoReturn:
    options = {
        name: value for name, value in vars(args).items() if name not in ("command", "program", "words")
    }
    paths = filter(None, (str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")))
    environment = os.environ | {VARIABLE: json.dumps(options), "PYTHONPATH": os.pathsep.join(paths)}
    command = [*_command(args.program), *args.words]
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, which a program would inherit
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execve(command[0], command, environment)
    except OSError as error:
        message = f"{command[0]} cannot be run ({error.strerror}): name the program that runs it"
        raise CommandError(message, _NOT_EXECUTABLE) from error
