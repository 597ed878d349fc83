"""The output folder: which of its files are ours, and what a checkpoint or the result replaces.

Only the first process calls these functions.
"""

import contextlib
import itertools
import shutil
from collections.abc import Iterator
from pathlib import Path

from transformers.trainer import TRAINER_STATE_NAME

from hmc_hf._finetune.ranks import say
from hmc_hf._finetune.record import CHECKPOINT, MODEL_FILES, PLOT, RECORD, Record, stamps, step_of
from hmc_hf._publish import Stage, explained, locked, recover

#: The result is whole without these, so they give way to a user's file of the same name.
_OPTIONAL = ("README.md", PLOT)
_OLD_LEFTOVERS = (".partial", ".discarded")  # of format 1


@contextlib.contextmanager
def claimed(folder: Path) -> Iterator[bool]:
    """Keeps other runs out, and gives whether it completed what a killed one was publishing."""
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"--output-dir {folder} is a file")
    absent = list(itertools.takewhile(lambda path: not path.exists(), (folder, *folder.parents)))
    with contextlib.ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(locked(folder))
        except BlockingIOError:
            raise BlockingIOError(
                f"another run is using {folder}: wait, or name another --output-dir"
            ) from None
        except OSError as error:
            raise OSError(f"could not make {folder} ({error.strerror}): name another --output-dir") from error
        try:
            completed = recover(folder)
            with Stage(folder):  # or a folder that cannot be written would show only at the first save
                pass
            yield completed
        finally:
            with contextlib.suppress(OSError):  # they stay unless they are empty
                for path in absent:
                    path.rmdir()


def checkpoints(folder: Path) -> list[Path]:
    """Those of the run in the folder, the oldest first."""
    record = Record.read(folder)
    return [folder / name for name in record.checkpoints if (folder / name).is_dir()] if record else []


def foreign_files(folder: Path, record: Record | None) -> list[str]:
    """What would be taken for a part of the result, but is not as we wrote it."""
    ours = record.unchanged(folder) if record else ()
    return sorted(p.name for p in folder.iterdir() if MODEL_FILES.fullmatch(p.name) and p.name not in ours)


def foreign_checkpoints(folder: Path, record: Record | None) -> list[str]:
    ours = record.checkpoints + record.outdated if record else ()
    names = (path.name for path in folder.iterdir() if CHECKPOINT.fullmatch(path.name))
    return sorted(
        name for name in names if name not in ours and (folder / name / TRAINER_STATE_NAME).exists()
    )


def _removable(folder: Path, name: str) -> list[str]:
    """A checkpoint of ours, or only its parts if the user has put files into it."""
    checkpoint, record = folder / name, None
    if not checkpoint.exists():
        return []
    with contextlib.suppress(ValueError, OSError):
        record = None if checkpoint.is_symlink() else Record.read(checkpoint)
    if record is None:
        say(f"{checkpoint} is no longer as it was saved, so it is not removed.")
        return []
    ours = {checkpoint / file for file in (RECORD, *record.unchanged(checkpoint))}
    holders = {parent for path in ours for parent in path.parents}
    others = sorted(path for path in checkpoint.rglob("*") if path not in ours and path not in holders)
    if not others:
        return [name]
    say(f"{others[0]} was added or changed since the save, so it stays.")
    kept = {checkpoint} | {parent for path in others for parent in path.parents}
    parts = (path for path in ours | holders if path.parent in kept and path not in kept)
    return [str(path.relative_to(folder)) for path in sorted(parts, key=lambda path: path.name != RECORD)]


def _publish(stage: Stage, record: Record, replaces: list[str], set_aside: list[str]) -> None:
    record.write(stage.path)
    for path in stage.publish([RECORD, *replaces], set_aside):
        say(f"{path.name} was in the way and is not of this command's making, so it was moved to {path}.")


def begin(folder: Path, record: Record) -> None:
    """An earlier run keeps the folder, with its record, until this one has saved something."""
    earlier = Record.read(folder)
    if earlier and earlier.format_version == 1:
        for name in _OLD_LEFTOVERS:
            shutil.rmtree(folder / name, ignore_errors=True)
    if not (earlier and (earlier.files or earlier.checkpoints or earlier.outdated)):
        with Stage(folder) as stage, explained(stage.path, folder):
            _publish(stage, record, [], [])


def publish_checkpoint(stage: Stage, name: str, record: Record) -> None:
    """The stage has the checkpoint under its name."""
    folder, staged = stage.folder, stage.path / name
    record.write(staged, files=stamps(staged), checkpoints=[], outdated=[])
    replaces = _removable(folder, name) if name in record.checkpoints + record.outdated else []
    is_foreign = not replaces and (folder / name / TRAINER_STATE_NAME).exists()
    record.checkpoints = sorted({name, *record.checkpoints}, key=step_of)
    record.outdated = [one for one in record.outdated if one != name]
    _publish(stage, record, replaces, [name] * is_foreign)


def _surplus(folder: Path, record: Record, limit: int | None, best: str | None) -> list[str]:
    """Takes the oldest checkpoints off the record, never the best or the last, and returns their parts."""
    saved = [name for name in record.checkpoints if (folder / name).is_dir()]
    removable = [name for name in saved[:-1] if not (best and name == Path(best).name)]
    gone = removable[: max(0, len(saved) - limit) if limit and limit > 0 else 0]
    record.checkpoints = [name for name in saved if name not in gone]
    return [part for name in gone for part in _removable(folder, name)]


def rotate(folder: Path, record: Record, limit: int | None, best: str | None) -> None:
    if replaces := _surplus(folder, record, limit, best):
        with Stage(folder) as stage, explained(stage.path, folder):
            _publish(stage, record, replaces, [])


def publish_result(stage: Stage, record: Record, limit: int | None, best: str | None) -> None:
    folder, replaces = stage.folder, record.unchanged(stage.folder)
    for name in _OPTIONAL:
        if (stage.path / name).exists() and (folder / name).exists() and name not in replaces:
            say(f"{folder / name} is not of this command's making, so it stays, and none is written.")
            (stage.path / name).unlink()
    set_aside = foreign_files(folder, record)
    replaces += [part for name in record.outdated for part in _removable(folder, name)]
    replaces += _surplus(folder, record, limit, best)
    record.files, record.outdated, record.finished = stamps(stage.path), [], True
    _publish(stage, record, replaces, set_aside)
