"""The `hmc-hf` command. Each subcommand is a module with `run`, and most have `add_arguments`."""

import argparse
import contextlib
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TextIO

from safetensors import SafetensorError

from hmc_hf import LowPrecisionCapabilityError
from hmc_hf._cli import bench, doctor, finetune, generate, inspect, profile, quantize, replay
from hmc_hf._errors import OutputError, cause, is_out_of_memory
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


_EXPECTED = (OSError, ValueError, ImportError, SafetensorError, LowPrecisionCapabilityError, VersionError)


def _parse(words: list[str]) -> argparse.Namespace:
    if words[:1] == ["finetune"]:  # its flags come from Trainer, which is slow to import
        return argparse.Namespace(command="finetune", flags=words[1:])
    parser = argparse.ArgumentParser(
        prog="hmc-hf", description="Fused kernels for Hugging Face mixture-of-experts models."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        summary = module.__doc__
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if module is not finetune:
            module.add_arguments(command)
    return parser.parse_args(words)


class _Output:
    """Names standard output in its errors, which otherwise look like any file's."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def _attempt(self, action: Callable[..., Any], *text: str) -> Any:
        try:
            return action(*text)
        except OSError as error:
            with contextlib.suppress(OSError), Path(os.devnull).open("w") as sink:
                os.dup2(sink.fileno(), self._stream.fileno())  # or Python's last flush would fail too
            raise OutputError(f"could not write to standard output ({error.strerror})") from error

    def write(self, text: str) -> int:
        return self._attempt(self._stream.write, text)

    def flush(self) -> None:
        self._attempt(self._stream.flush)


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    output: Any = sys.stdout and _Output(sys.stdout)
    try:
        with contextlib.redirect_stdout(output):
            try:
                args = _parse(words)
                return _COMMANDS[args.command].run(args)
            finally:
                print(end="", flush=True)
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        if is_out_of_memory(error):
            message = f"out of memory ({cause(error)}): free some, or use a smaller model or fewer tokens"
        elif isinstance(error, _EXPECTED):
            message = str(error)
        else:
            raise
    print(f"hmc-hf {words[0]}: error: {message}", file=sys.stderr)
    return 1
