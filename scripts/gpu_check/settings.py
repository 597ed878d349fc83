"""What every part is told."""

from pathlib import Path
from typing import NamedTuple


class Settings(NamedTuple):
    """
    Attributes:
        rehearsal: Everything is small, and runs on Triton's interpreter. Its timings mean nothing.
        deadline: By `time.monotonic`.
    """

    device: str
    tokens: int
    out: Path
    rehearsal: bool
    deadline: float
