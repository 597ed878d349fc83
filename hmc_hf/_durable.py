"""Puts staged files on the disk before they are renamed into place."""

import os
from pathlib import Path


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def settle(staged: Path) -> None:
    """Gives each file the permissions of a new one, and syncs everything in the folder."""
    for path in staged.rglob("*"):
        if path.is_file():
            path.chmod(staged.stat().st_mode & 0o666)  # safetensors ignores the umask
        sync(path)
