"""Prints the requirements of a stack, for `scripts/setup`: `oldest`, a version of torch, or the usual one."""

import re
import sys
import tomllib
from importlib import metadata
from pathlib import Path

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
USUAL_TORCH = "2.13.0"  # the version that CI tests
#: The Triton that each torch ships with. A CPU build of torch asks for none.
TRITON = {
    "2.9.0": "3.5.0",
    "2.9": "3.5.1",
    "2.10": "3.6.0",
    "2.11": "3.6.0",
    "2.12.0": "3.7.0",
    "2.12": "3.7.1",
    "2.13": "3.7.1",
    "2.14": "3.8.0",
    "2.15": "3.9.0",
    "2.16": "3.9.0",
}


def _triton(torch: str) -> str:
    numbers = [*re.findall(r"\d+", torch), "0"]
    known = TRITON.get(".".join(numbers[:3])) or TRITON.get(".".join(numbers[:2]))
    return f"triton=={known}" if known else PROJECT["optional-dependencies"]["cuda"][0]


def _usual_torch() -> str:
    """One that is there already stays."""
    try:
        return metadata.version("torch")
    except metadata.PackageNotFoundError:
        return USUAL_TORCH


def requirements(stack: str) -> list[str]:
    floors = dict(line.split(">=") for line in PROJECT["dependencies"])
    tools, floor = PROJECT["optional-dependencies"]["dev"], floors.pop("torch")
    if stack == "oldest":
        torch, relation = floor, "=="
        tools = [tool for tool in tools if tool != "trl"]  # it would raise datasets and pyarrow
    else:
        torch, relation = stack or _usual_torch(), ">="
    others = (f"{name}{relation}{version}" for name, version in floors.items())
    return [f"torch=={torch}", f"{_triton(torch)}; sys_platform == 'linux'", *others, *tools]


if __name__ == "__main__":
    print(*requirements(sys.argv[1]), sep="\n")
