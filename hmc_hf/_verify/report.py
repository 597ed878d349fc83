"""Writes the report line by line, so that a driver that kills the process still leaves what came before."""

import sys
import textwrap
from pathlib import Path

import torch

from hmc_hf._verify.cases import cases
from hmc_hf._verify.run import Outcome, verify

_ROW = "{:>8}  {:>7}  {:>9}  {:>12}  {}\n"
_NAME = "{:<31}"


def _row(outcome: Outcome, tolerance: float) -> str:
    error = "" if outcome.error is None else f"{outcome.error:.1e}"
    times = ("" if s is None else f"{1e3 * s:.2f}" for s in (outcome.seconds, outcome.reference_seconds))
    notes = "".join(textwrap.indent(note.rstrip(), "    ") + "\n" for note in outcome.notes)
    return _ROW.format(error, f"{tolerance:g}", *times, outcome.status) + notes


def write(path: Path, preamble: str, device: torch.device, backend: str, tokens: int) -> bool:
    """Whether all was well. All but the `preamble` is printed too."""
    with path.open("x", encoding="utf-8") as file:

        def say(text: str) -> None:
            for stream in (file, sys.stdout):
                print(text, end="", file=stream, flush=True)

        file.write(f"{preamble}\n")
        say(f"\nForward and backward on {device}, backend {backend}, {tokens} tokens. ")
        say("The error is the largest relative L2 error beside the reference on the CPU.\n\n")
        say(_NAME.format("operator") + _ROW.format("error", "allowed", "ms", "reference ms", "status"))
        failed, slower = [], []
        for case in cases(tokens):
            say(_NAME.format(case.name))
            outcome = verify(case, device, backend)
            say(_row(outcome, case.tolerance))
            failed += [] if outcome.status.startswith("ok") else [case.name]
            if outcome.is_slower and outcome.seconds and outcome.reference_seconds:
                slower.append(
                    f"{case.name} ({outcome.seconds / outcome.reference_seconds:.1f} times as long)"
                )
        say(f"\nSlower than the reference here: {'; '.join(slower)}.\n" if slower else "")
        say(f"\nFailed: {'; '.join(failed)}.\n" if failed else "\nAll operators give right results.\n")
    return not failed
