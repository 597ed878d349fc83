"""The output folder: which run it holds, and checkpoints that are either whole or absent.

Only the first process calls these functions.
"""

import dataclasses
import datetime
import fcntl
import json
import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from transformers.trainer import SCHEDULER_NAME

from hmc_hf._durable import settle, sync
from hmc_hf._finetune.options import Settings, dashed

RECORD, PLOT, LOAD = "run.json", "training.png", "expert_load.json"
FORMAT_VERSION = 1
_PARTIAL, _DISCARDED = ".partial", ".discarded"
#: What a run writes, and what would be mistaken for it.
_OUTPUTS = re.compile(
    r"checkpoint-\d+|(adapter_|pytorch_)?model([-.].*)?\.(safetensors|bin|index\.json)|README\.md|"
    r"(adapter_|generation_|tokenizer_)?config\.json|tokenizer\.(json|model)|chat_template\.jinja|"
    r"trainer_state\.json|training_args\.bin|training\.png|expert_load\.json"
)
#: Flags that leave the weights alone. The data has a fingerprint instead.
_HARMLESS = re.compile(
    r"(logging|log|save|hub|ddp|trackio)_.*|eval_(?!fraction).*|.*_eval.*|dataloader_(?!drop_last).*|"
    r"output_dir|overwrite_output_dir|data|report_to|run_name|project|disable_tqdm|push_to_hub|use_cpu|threads"
)


@dataclass
class Record:
    """What `run.json` holds.

    Attributes:
        date: The day that chat templates print, which a resumed run must keep.
        data: A fingerprint of the training tokens.
    """

    settings: dict[str, Any]
    processes: int
    date: str
    data: str | None = None
    finished: bool = False

    def write(self, folder: Path) -> None:
        draft = folder / f".{RECORD}"
        draft.write_text(json.dumps({"format_version": FORMAT_VERSION} | vars(self), indent=2) + "\n")
        sync(draft)
        draft.replace(folder / RECORD)
        sync(folder)

    @classmethod
    def read(cls, folder: Path) -> "Record | None":
        if not (path := folder / RECORD).is_file():
            return None
        try:
            fields = json.loads(path.read_bytes())
            if (version := fields.pop("format_version")) > FORMAT_VERSION:
                raise OSError(f"{path} has format {version}, from a later hmc_hf: upgrade to read it")
            return cls(**fields)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise ValueError(f"{path} is not the record of a run ({error!r}): name another folder") from error

    def differences(self, earlier: "Record") -> list[str]:
        found = [
            f"{dashed(name)} was {earlier.settings.get(name, 'not given')}"
            for name in sorted(self.settings.keys() | earlier.settings.keys())
            if self.settings.get(name) != earlier.settings.get(name) and not _HARMLESS.fullmatch(name)
        ]
        if self.processes != earlier.processes:
            found.append(f"the number of processes was {earlier.processes}")
        return found + ["the training data was different"] * (self.data != earlier.data)


class Start(NamedTuple):
    """
    Attributes:
        continues: Whether the run in the folder goes on. Otherwise what it left is removed.
    """

    checkpoint: str | None
    continues: bool
    note: str | None = None


def _step(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("checkpoint-"))


def checkpoints(folder: Path) -> list[Path]:
    """The oldest first."""
    return sorted(
        (path for path in folder.glob("*") if re.fullmatch(r"checkpoint-\d+", path.name)), key=_step
    )


def _outputs(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("*") if _OUTPUTS.fullmatch(path.name))


def _named_checkpoint(settings: Settings) -> Path | None:
    """`true` asks for the folder's last one, which is taken anyway."""
    name = settings.training.resume_from_checkpoint
    if name is None or name.lower() in ("true", "false"):
        return None
    if not (Path(name, SCHEDULER_NAME).is_file() and Path(name, RECORD).is_file()):
        raise ValueError(
            f"{name} is not a checkpoint of this command with its optimizer: name a checkpoint-N"
        )
    return Path(name)


def first_record(settings: Settings) -> Record:
    """Refuses at once what is sure to be refused, and finds the date with which to read the data."""
    folder, overwrite = Path(settings.training.output_dir), settings.options.overwrite_output_dir
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"--output-dir {folder} is a file")
    earlier, outputs = Record.read(folder), _outputs(folder)
    model = Path(str(settings.options.model)).resolve()
    if model in (folder.resolve(), *(path.resolve() for path in outputs)):
        raise ValueError(f"training would replace --model, which is in {folder}: name another --output-dir")
    if not overwrite and (earlier.finished if earlier else outputs):
        what = "a finished run" if earlier else f"{outputs[0].name}, which is of no run of this command"
        raise FileExistsError(
            f"{folder} holds {what}: name another --output-dir, or add --overwrite-output-dir"
        )
    named, given = _named_checkpoint(settings), dict(settings.given)
    if named is None:
        given.pop("resume_from_checkpoint", None)
    source = earlier if earlier and not earlier.finished else named and Record.read(named)
    return Record(given, settings.training.world_size, source.date if source else str(datetime.date.today()))


def choose_start(settings: Settings, record: Record) -> Start:
    folder, named = Path(settings.training.output_dir), _named_checkpoint(settings)
    earlier, saved = Record.read(folder), checkpoints(folder)
    if earlier and not earlier.finished and saved:
        obstacles = record.differences(earlier)
        if not (saved[-1] / SCHEDULER_NAME).is_file():
            obstacles.append("its checkpoints have no optimizer, because of --save-only-model")
        if not obstacles:
            return Start(str(saved[-1]), True, f"Resuming from {saved[-1]}.")
        if not settings.options.overwrite_output_dir:
            raise ValueError(
                f"{folder} holds an unfinished run that this one cannot resume: {'; '.join(obstacles)}. "
                "Repeat its command, name another --output-dir, or add --overwrite-output-dir"
            )
    if named is None:
        return Start(None, False)
    source = Record.read(named)
    assert source is not None
    changes = [text for text in record.differences(source) if "--resume-from-checkpoint" not in text]
    return Start(str(named), False, f"Resuming from {named}" + "".join(f"; {text}" for text in changes) + ".")


def lock(folder: Path) -> int:
    """Two runs in one folder would mix their checkpoints. Closing the result, or dying, lets go."""
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        raise BlockingIOError(f"another run is using {folder}: wait, or name another --output-dir") from None
    except OSError:  # some network file systems have no locks
        pass
    return descriptor


def discard(path: Path) -> None:
    """Renamed first, so that a half-deleted checkpoint is never taken for a whole one."""
    if not path.is_dir() or path.is_symlink():
        return path.unlink()
    shutil.rmtree(path.parent / _DISCARDED, ignore_errors=True)
    shutil.rmtree(path.rename(path.parent / _DISCARDED))


def begin(folder: Path, record: Record, start: Start) -> None:
    for leftover in (_PARTIAL, _DISCARDED):
        shutil.rmtree(folder / leftover, ignore_errors=True)
    if not start.continues:
        kept: list[Path] = []
        if start.checkpoint and (named := Path(start.checkpoint).resolve()).parent == folder.resolve():
            kept = [path for path in checkpoints(folder) if _step(path) <= _step(named)]
        for path in _outputs(folder):
            if path not in kept:
                discard(path)
    record.write(folder)


def stage(folder: Path) -> Path:
    """An empty place to write what `publish_checkpoint` or `finish` will move into the folder."""
    shutil.rmtree(folder / _PARTIAL, ignore_errors=True)
    (folder / _PARTIAL).mkdir()
    return folder / _PARTIAL


def publish_checkpoint(
    staged: Path, target: Path, record: Record, limit: int | None, best: str | None
) -> None:
    record.write(staged)
    settle(staged)
    if target.exists():
        discard(target)
    staged.rename(target)
    sync(target.parent)
    saved = checkpoints(target.parent)
    spare = [path for path in saved if path != target and not (best and path.name == Path(best).name)]
    for path in spare[: max(0, len(saved) - limit) if limit else 0]:
        discard(path)


def finish(staged: Path, record: Record) -> None:
    """A loader finds no config in the folder until the weights are there."""
    settle(staged)
    for path in sorted(
        staged.iterdir(), key=lambda path: path.name in ("config.json", "adapter_config.json")
    ):
        if path.is_dir():
            shutil.rmtree(staged.parent / path.name, ignore_errors=True)
        path.replace(staged.parent / path.name)
    staged.rmdir()
    dataclasses.replace(record, finished=True).write(staged.parent)
