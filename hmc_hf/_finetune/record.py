"""`run.json`: what a run was asked to do, on what, and which files it wrote."""

import dataclasses
import datetime
import hashlib
import json
import re
import zipfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import xxhash
from transformers.trainer import SCHEDULER_NAME, TRAINER_STATE_NAME

RECORD, PLOT, LOAD, PROGRESS = "run.json", "training.png", "expert_load.json", "progress.json"
FORMAT_VERSION = 2
CHECKPOINT = re.compile(r"checkpoint-\d+")
#: What a loader, or a reader of the log, would take for a part of the result.
MODEL_FILES = re.compile(
    r"(adapter_|pytorch_)?model([-.].*)?\.(safetensors|bin|index\.json)|"
    r"(adapter_|generation_|tokenizer_)?config\.json|tokenizer\.(json|model)|chat_template\.jinja|"
    r"trainer_state\.json|training_args\.bin|expert_load\.json"
)
#: What a resume reads, apart from configs, which people may edit.
_STATE = re.compile(
    r".*\.(safetensors|pt|pth|distcp|metadata|index\.json)|(trainer_state|progress|expert_load)\.json"
)
#: Format 1 did not list its files. Its checkpoints had these too.
_OLD_STATE = re.compile(
    r"(rank\d+-of-\d+-)?optimizer\.pt|scheduler\.pt|scaler\.pt|rng_state(_\d+)?\.pth|README\.md"
)

#: A file's size, time of change and XXH3 checksum.
Stamp = tuple[int, int, str]


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def stamps(folder: Path) -> dict[str, Stamp | None]:
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return {str(p.relative_to(folder)): (p.stat().st_size, p.stat().st_mtime_ns, _checksum(p)) for p in files}


def step_of(name: str) -> int:
    return int(name.removeprefix("checkpoint-"))


@dataclass
class Record:
    """
    Attributes:
        settings: The flags that were given.
        date: The day that chat templates print, which a resumed run must keep.
        data: A fingerprint of the training tokens.
        batch: The rows in a process's batch, and the batches that it accumulates.
        base: Fingerprints of the base model's `weights` and `config`.
        files: What we wrote in this folder, outside its checkpoints. Format 1 left no stamps.
        checkpoints: Those of the run, the oldest first.
        outdated: Checkpoints of earlier runs, which go when this one has finished.
    """

    settings: dict[str, Any]
    processes: int
    date: str
    data: str | None = None
    finished: bool = False
    batch: list[int] = field(default_factory=list)
    base: dict[str, str] = field(default_factory=dict)
    files: dict[str, Stamp | None] = field(default_factory=dict)
    checkpoints: list[str] = field(default_factory=list)
    outdated: list[str] = field(default_factory=list)
    format_version: int = FORMAT_VERSION

    @property
    def global_batch(self) -> int:
        return self.batch[0] * self.batch[1] * self.processes

    def write(self, folder: Path, **changes: Any) -> None:
        fields = {"format_version": FORMAT_VERSION} | vars(dataclasses.replace(self, **changes))
        (folder / RECORD).write_text(json.dumps(fields, indent=2) + "\n")

    @classmethod
    def read(cls, folder: Path) -> "Record | None":
        if not (path := folder / RECORD).is_file():
            return None
        try:
            fields = json.loads(path.read_bytes())
            if (version := fields["format_version"]) > FORMAT_VERSION:
                raise OSError(f"{path} has format {version}, from a later hmc_hf: upgrade to read it")
            record = cls(**fields)
            if version == 1:
                record._migrate(folder)
            record._validate()
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise ValueError(
                f"{path} is damaged, or is not the record of a run ({error!r:.200}): "
                "restore it, or name another folder"
            ) from error
        return record

    def _migrate(self, folder: Path) -> None:
        sizes = {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 1}
        self.batch = [self.settings.get(name, default) for name, default in sizes.items()]
        names = [path.name for path in folder.iterdir()]
        saved = (name for name in names if CHECKPOINT.fullmatch(name) and (folder / name / RECORD).is_file())
        self.checkpoints = sorted(saved, key=step_of)
        if CHECKPOINT.fullmatch(folder.name) and not self.finished and TRAINER_STATE_NAME in names:
            self.files = {
                name: None for name in names if MODEL_FILES.fullmatch(name) or _OLD_STATE.fullmatch(name)
            }
        elif self.finished:
            self.files = {name: None for name in names if MODEL_FILES.fullmatch(name) or name == PLOT}

    def _validate(self) -> None:
        datetime.date.fromisoformat(self.date)
        if not all(isinstance(value, dict) for value in (self.settings, self.base, self.files)):
            raise TypeError("settings, base and files must be objects")
        if len(self.batch) != 2 or not all(type(n) is int and n > 0 for n in (*self.batch, self.processes)):
            raise ValueError("batch and processes must be positive integers")
        for name, stamp in self.files.items():
            if (
                Path(name).is_absolute()
                or ".." in Path(name).parts
                or (stamp is not None and len(stamp) != 3)
            ):
                raise ValueError(f"{name} is no file in the folder")
        if not all(map(CHECKPOINT.fullmatch, self.checkpoints + self.outdated)):
            raise ValueError("a checkpoint's name must be checkpoint-N")

    def unchanged(self, folder: Path) -> list[str]:
        """The files that are still as we wrote them. One that was edited is the user's."""

        def is_same(path: Path, stamp: Stamp | None) -> bool:
            if path.is_symlink() or not path.is_file():
                return False
            found = path.stat()
            return stamp is None or (
                found.st_size == stamp[0] and (found.st_mtime_ns == stamp[1] or _checksum(path) == stamp[2])
            )

        return [name for name, stamp in self.files.items() if is_same(folder / name, stamp)]


def _damage(path: Path, stamp: Stamp | None) -> str | None:
    if not path.is_file():
        return "is missing"
    if stamp is not None:
        if (size := path.stat().st_size) != stamp[0]:
            return f"has {size:,} bytes, but was saved with {stamp[0]:,}"
        return None if _checksum(path) == stamp[2] else "has changed since it was saved"
    try:
        if path.suffix == ".json":
            json.loads(path.read_bytes())
        elif path.suffix != ".safetensors":  # those are checked as they load
            zipfile.ZipFile(path).close()
    except (ValueError, RecursionError, zipfile.BadZipFile) as error:
        return f"is damaged ({error})"
    return None


def verify(checkpoint: Path) -> Record:
    """Its record, if all that a resume reads is as it was saved."""
    way_out = "restore it, or remove that checkpoint and resume from an earlier one"
    if (record := Record.read(checkpoint)) is None:
        raise ValueError(f"{checkpoint / RECORD} is missing: {way_out}")
    needed = [TRAINER_STATE_NAME, LOAD]
    if record.format_version == 1 and not record.settings.get("save_only_model"):
        ranks = [f"_{rank}" for rank in range(record.processes)] if record.processes > 1 else [""]
        needed += [SCHEDULER_NAME, *(f"rng_state{rank}.pth" for rank in ranks)]
    for name, stamp in (dict.fromkeys(needed) | record.files).items():
        if _STATE.fullmatch(name) and (damage := _damage(checkpoint / name, stamp)):
            raise ValueError(f"{checkpoint / name} {damage}: {way_out}")
    return record
