"""What the check finds. Each line is written as it comes, since a run may be cut off at any time."""

from pathlib import Path
from typing import NamedTuple

_VERDICTS = {True: "ok", False: "FAILED", None: ""}


class Finding(NamedTuple):
    check: str
    result: str
    passed: bool | None = None  # None for a figure that has no target


class Summary:
    """It adds to the file, so that parts that are run one by one make one summary."""

    def __init__(self, path: Path) -> None:
        self._path, self.failed = path, False

    def say(self, text: str) -> None:
        print(text, flush=True)
        with self._path.open("a", encoding="utf-8") as file:
            print(text, file=file)

    def add(self, finding: Finding) -> None:
        self.failed |= finding.passed is False
        self.say(
            f"{_VERDICTS[finding.passed]:<8}{finding.check}: " + finding.result.replace("\n", "\n" + 12 * " ")
        )
