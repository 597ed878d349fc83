"""How every command puts files into a folder: stage, sync, rename, and only then remove what they replace.

The renames are listed on the disk before the first is made, so the next command can end what a kill cut
short. Nothing is deleted but what the caller names. Any other file that is in the way is moved to `previous`.
"""

import contextlib
import errno
import fcntl
import itertools
import json
import os
import re
import shutil
import tempfile
import time
from collections.abc import Collection, Iterator
from pathlib import Path

from safetensors import SafetensorError

#: A loader takes a folder for a model by these, so the old ones go first and the new ones come last.
_CONFIGS = ("config.json", "adapter_config.json")
_STAGE = re.compile(r"\.(.*)\.partial-\w{8}", re.DOTALL)
_FILES, _REPLACED, _PLAN, _DRAFT = _PARTS = ("files", "replaced", "plan.json", "plan.draft")
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
#: The same errors, in the words of the Rust libraries and of torch.
_NO_ROOM_TEXT = re.compile(rf"os error ({'|'.join(map(str, _NO_ROOM))})\)|file write failed|unexpected pos")
SHARDED_WEIGHTS = "model.safetensors or a shard of it"
_ABANDONED_SECONDS = 600  # for file systems without locks


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def locked(folder: Path, wait: bool = False) -> Iterator[bool]:
    """Gives whether the file system has locks. Raises BlockingIOError if another holds this one."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            held = True
        except BlockingIOError:
            raise
        except OSError:
            held = False
        yield held
    finally:
        os.close(descriptor)


def _stages(place: Path, name: str | None = None) -> list[Path]:
    """The stages in `place`; with `name`, only those for that folder."""
    found = []
    for path in place.glob(".*.partial-*"):
        with contextlib.suppress(OSError):  # it is no folder, another user's, or has just gone
            fits = (match := _STAGE.fullmatch(path.name)) and name in (None, match[1])
            if fits and not path.is_symlink() and all(part.name in _PARTS for part in path.iterdir()):
                found.append(path)
    return found


def _rename_all(folder: Path, home: Path, steps: list[list[str]]) -> None:
    """A step that has been taken is not taken again. An empty source stands for the staged file."""
    changed = {folder}
    for source, target in steps:
        old, new = folder / source if source else home / _FILES / target, folder / target
        if os.path.lexists(old) and not (source and os.path.lexists(new)):
            new.parent.mkdir(parents=True, exist_ok=True)
            old.replace(new)
            changed.add(new.parent)
    for path in changed:
        _sync(path)


def _end(folder: Path, home: Path) -> bool:
    """Removes a stage, and returns whether its files are in the folder."""
    published = (home / _PLAN).exists()
    if published:
        plan = json.loads((home / _PLAN).read_bytes())
        if plan["vacant"] and any((home / _FILES).iterdir()):  # the command starts again, on an empty folder
            published = False
            for _, target in reversed(plan["steps"]):
                if not os.path.lexists(home / _FILES / target) and os.path.lexists(folder / target):
                    (folder / target).replace(home / _FILES / target)
        else:
            _rename_all(folder, home, plan["steps"])
        (home / _PLAN).unlink()
    shutil.rmtree(home, ignore_errors=True)
    return published


def recover(folder: Path) -> bool:
    """Clears up after commands that were killed. Returns whether it completed one's publication."""
    folder, completed = folder.resolve(), False
    for home in (*_stages(folder), *_stages(folder.parent, folder.name[:50])):
        with contextlib.suppress(BlockingIOError, FileNotFoundError), locked(home) as held:
            if held or (home / _PLAN).exists() or time.time() - home.stat().st_mtime > _ABANDONED_SECONDS:
                completed |= _end(home.parent, home) and home.parent == folder
    return completed


def check_vacant(folder: Path) -> None:
    recover(folder)
    if folder.is_dir() and (stages := _stages(folder)):
        raise FileExistsError(f"another command is writing {stages[0]}: wait for it, or name another folder")
    if folder.exists() and (first := next(folder.iterdir(), None) if folder.is_dir() else folder):
        what = "a file" if first == folder else f"it holds {first.name}"
        raise FileExistsError(
            f"{folder} already exists and is not an empty folder ({what}): name a new one, or remove it"
        )


def _is_out_of_room(error: BaseException | None) -> bool:
    return error is not None and (
        getattr(error, "errno", None) in _NO_ROOM
        or bool(_NO_ROOM_TEXT.search(str(error)))
        or _is_out_of_room(error.__cause__ or error.__context__)
    )


@contextlib.contextmanager
def explained(staged: Path, folder: Path, weights: str = SHARDED_WEIGHTS) -> Iterator[None]:
    """Names the file that found no room: the last to be written, since a failed write gives no name.

    safetensors removes the file that it could not finish, so that one is taken for `weights`.
    """
    try:
        yield
    except Exception as error:
        if not _is_out_of_room(error) or str(error).startswith("could not write"):
            raise
        times = {}
        for path in staged.rglob("*"):
            with contextlib.suppress(FileNotFoundError):  # other processes may be writing too
                times[path.relative_to(staged)] = (path.is_file(), path.stat().st_mtime_ns)
        name = (
            weights if isinstance(error, SafetensorError) else max(times, key=times.__getitem__, default="")
        )
        raise OSError(
            f"could not write {folder / name} ({error}). "
            f"{folder} is as it was: make room on its disk, and run the command again"
        ) from error


class Stage:
    """A hidden folder on the same file system, which is gone when the `with` block ends.

    Attributes:
        path: Where to write.
    """

    def __init__(self, folder: Path) -> None:
        self.folder, self._stack = folder.resolve(), contextlib.ExitStack()

    def __enter__(self) -> "Stage":
        recover(self.folder)
        # A folder that exists may be a mount point or the working directory, so it is filled, never replaced.
        place = self.folder if self.folder.exists() else self.folder.parent
        try:
            place.mkdir(parents=True, exist_ok=True)
            while not self._begin(Path(tempfile.mkdtemp("", f".{self.folder.name[:50]}.partial-", place))):
                pass
        except OSError as error:
            self._stack.close()
            cause = "it is a file" if place.is_file() else error.strerror
            raise OSError(f"could not write in {place} ({cause}): name another folder") from error
        return self

    def _begin(self, home: Path) -> bool:
        """False if another process took it for a leftover before it was locked."""
        try:
            self._stack.enter_context(locked(home, wait=True))
            self._home, self.path = home, home / _FILES
            self.path.mkdir()
        except FileNotFoundError:
            return False
        return True

    def __exit__(self, *_: object) -> None:
        with self._stack:
            _end(self.folder, self._home)

    def _entries(self, inside: Path, leaving: Collection[str]) -> Iterator[str]:
        """What to rename. A folder that exists and stays is filled."""
        for path in sorted(inside.iterdir()):
            name = str(path.relative_to(self.path))
            if path.is_dir() and (self.folder / name).is_dir() and name not in leaving:
                yield from self._entries(path, leaving)
            else:
                yield name

    def _plan(
        self, replaces: Collection[str], set_aside: Collection[str]
    ) -> tuple[list[list[str]], list[str]]:
        """The renames, and where files that are not replaced go."""
        new = list(self._entries(self.path, {*replaces, *set_aside}))
        numbered = (f"previous-{number}" for number in itertools.count(2))
        previous = next(
            n for n in itertools.chain(["previous"], numbered) if not os.path.lexists(self.folder / n)
        )
        old = {name: f"{previous}/{name}" for name in (*set_aside, *new)}
        old |= {name: f"{self._home.name}/{_REPLACED}/{name}" for name in replaces}
        old = {name: target for name, target in old.items() if os.path.lexists(self.folder / name)}
        moved = [target for name, target in old.items() if name not in replaces]
        steps = [[name, old.pop(name)] for name in _CONFIGS if name in old]
        for name in (name for name in new if name not in _CONFIGS):
            if name in old:
                target = old.pop(name)
                if not (name in replaces and (self.path / name).is_file() and (self.folder / name).is_file()):
                    steps.append([name, target])
            steps.append(["", name])
        return [*steps, *map(list, old.items()), *(["", name] for name in new if name in _CONFIGS)], moved

    def publish(self, replaces: Collection[str] | None = None, set_aside: Collection[str] = ()) -> list[Path]:
        """Returns the new places of the files that were set aside, for the caller to report.

        Args:
            replaces: Files and folders that we wrote, relative to the folder, which go once the new ones have
                come. None asks for a folder that is absent or empty.
            set_aside: Others' files that must not stay beside the new ones.
        """
        mode = self.path.stat().st_mode & 0o666
        for path in (*self.path.rglob("*"), self.path):
            if path.is_file():
                path.chmod(mode)  # safetensors ignores the umask
            _sync(path)
        if self._home.parent != self.folder:
            try:
                self.path.rename(self.folder)
                _sync(self.folder.parent)
                return []
            except OSError:
                if not self.folder.is_dir():
                    raise
            # Another process has made the folder meanwhile.
            self._home = self._home.rename(self.folder / self._home.name)
            self.path = self._home / _FILES
        if replaces is None and (others := set(self.folder.iterdir()) - set(_stages(self.folder))):
            raise FileExistsError(f"{min(others)} appeared while this was being written: name another folder")
        steps, moved = self._plan(dict.fromkeys(replaces or ()), set_aside)
        (self._home / _DRAFT).write_text(json.dumps({"vacant": replaces is None, "steps": steps}))
        _sync(self._home / _DRAFT)
        (self._home / _DRAFT).rename(self._home / _PLAN)
        _sync(self._home)
        _rename_all(self.folder, self._home, steps)
        return [self.folder / name for name in moved]


@contextlib.contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """A place to write what appears in `folder`, which must be absent or empty, when the block ends."""
    check_vacant(folder)
    with Stage(folder) as stage, explained(stage.path, folder):
        yield stage.path
        stage.publish()
