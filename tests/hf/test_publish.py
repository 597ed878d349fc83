"""Publishing a folder, killed at each of its steps."""

import itertools
import os
import resource
import signal
import sys

import pytest
import torch
from safetensors.torch import save_file

from hmc_hf import _publish
from hmc_hf._publish import Stage, check_vacant, new_folder, recover

OLD = {"config.json": "old", "model.bin": "old", "stale.bin": "old", "step/a": "old", "shared/ours": "old"}
NEW = {"config.json": "new", "model.bin": "new", "step/b": "new", "shared/ours": "new", "plot": "new"}
THEIRS = {"notes": "mine", "shared/theirs": "mine"}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def read(folder, hidden=True):
    names = (str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())
    return {name: (folder / name).read_text() for name in names if hidden or not name.startswith(".")}


def dies_at(step, work):
    """Runs `work` in a child that is killed before this change to the disk. False if it ended first."""
    if (child := os.fork()) == 0:
        steps = itertools.count()

        def dying(function):
            return lambda *a, **k: os._exit(9) if next(steps) == step else function(*a, **k)

        for name in ("rename", "replace", "unlink", "rmdir", "mkdir"):
            setattr(os, name, dying(getattr(os, name)))
        try:
            work()
            os._exit(0)
        finally:
            os._exit(1)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert code in (0, 9)
    return code == 9


@pytest.fixture(autouse=True)
def _no_sync(monkeypatch):
    synced = []
    monkeypatch.setattr(_publish, "_sync", synced.append)
    return synced


def test_a_kill_leaves_the_old_files_or_the_new_and_never_a_model_of_both(tmp_path):
    before, after = OLD | THEIRS | {"plot": "mine"}, NEW | THEIRS | {"previous/plot": "mine"}
    outcomes = []
    for step in itertools.count():
        write(folder := tmp_path / str(step), before)

        def work(folder=folder):
            with Stage(folder) as stage:
                write(stage.path, NEW)
                moved = stage.publish(["config.json", "model.bin", "stale.bin", "step", "shared/ours"])
            assert moved == [folder / "previous/plot"]

        died, seen = dies_at(step, work), read(folder, hidden=False)
        assert "config.json" not in seen or seen in (before, after)
        recover(folder)
        outcomes.append([before, after].index(read(folder)))
        assert not list(folder.glob(".*"))
        if not died:
            break
    assert outcomes == sorted(outcomes) and outcomes[0] == 0 and outcomes[-1] == 1


@pytest.mark.parametrize("existed", [False, True])
def test_a_new_folder_is_whole_after_a_kill_or_can_be_written_again(tmp_path, existed):
    for step in itertools.count():
        folder = tmp_path / str(step) / "out"
        (folder if existed else folder.parent).mkdir(parents=True)

        def work(folder=folder):
            with new_folder(folder) as staged:
                write(staged, NEW)

        died = dies_at(step, work)
        if (folder / "config.json").exists():
            recover(folder)
        else:
            work()
        assert read(folder) == NEW and not list(folder.parent.rglob(".*"))
        if not died:
            break


def test_files_are_synced_before_they_appear(tmp_path, _no_sync):
    with new_folder(tmp_path) as staged:
        write(staged, NEW)
    assert {staged / name for name in NEW} <= set(_no_sync) and tmp_path in _no_sync


def test_writers_that_are_alive_are_left_alone(tmp_path):
    with Stage(tmp_path / "out") as one, Stage(tmp_path / "out") as other:
        write(one.path, {"a": "1"})
        write(other.path, {"b": "2"})
        one.publish(())
        other.publish(())
    assert read(tmp_path) == {"out/a": "1", "out/b": "2"}
    (tmp_path / "empty").mkdir()
    with new_folder(tmp_path / "empty"), pytest.raises(FileExistsError, match="another command is writing"):
        check_vacant(tmp_path / "empty")


def test_a_hidden_folder_that_is_not_ours_stays_and_is_named(tmp_path):
    write(tmp_path, {".out.partial-12345678/notes": "mine"})
    with pytest.raises(FileExistsError, match=r"it holds \.out\.partial-12345678"):
        check_vacant(tmp_path)
    assert read(tmp_path) == {".out.partial-12345678/notes": "mine"}


@pytest.mark.parametrize(
    ("save", "named"),
    [
        (lambda path: path.write_bytes(bytes(9000)), r"out/big \("),
        (lambda path: torch.save(torch.zeros(9000), path), r"out/big \("),
        (lambda path: save_file({"a": torch.zeros(9000)}, path), r"out/model.safetensors or a shard"),
    ],
)
def test_a_full_disk_is_one_message_and_leaves_nothing(tmp_path, save, named):
    def work():
        sys.dont_write_bytecode = True  # Python would keep a truncated .pyc
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
        with pytest.raises(OSError, match=f"could not write .*{named}"), new_folder(tmp_path / "out") as path:
            save(path / "big")

    assert not dies_at(None, work) and not any(tmp_path.iterdir())
