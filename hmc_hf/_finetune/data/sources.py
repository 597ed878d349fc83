"""From what follows `--data` to rows."""

import difflib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import datasets

from hmc_hf._finetune.data.arrow_tables import read_arrow, read_dataset, read_parquet
from hmc_hf._finetune.data.csv_files import as_header, filled_lines, read_csv
from hmc_hf._finetune.data.json_files import read_json
from hmc_hf._finetune.data.rows import DataError, Notes, Row, listed
from hmc_hf._finetune.data.text_files import COMPRESSED, measure, open_text

HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::(.+))?")
SPLITS = {"train", "training", "test", "validation", "valid", "val", "dev", "eval"}


def read_text(path: Path, notes: Notes) -> Iterator[Row]:
    with open_text(path) as file:
        head = file.read(1000).lstrip()
    line = head.partition("\n")[0]
    if re.match(r'(\[\s*)?\{\s*"\w+"\s*:', head):
        notes.say(f"{path}: read as JSON, which it starts like")
        yield from read_json(path, notes)
    elif "\t" in line and as_header(1, line, "\t"):  # Excel's "Unicode Text"
        notes.say(f"{path}: read as a table, since it starts with a header")
        yield from read_csv(path, notes)
    else:
        notes.say("Each line of a text file is one example")
        for number, line in filled_lines(path):
            yield Row(f"{path}, line {number}", {"text": line.removesuffix("\n")})


READERS = {
    ".jsonl": read_json,
    ".ndjson": read_json,
    ".json": read_json,
    ".csv": read_csv,
    ".tsv": read_csv,
    ".parquet": read_parquet,
    ".txt": read_text,
}


def extension(path: Path) -> str:
    return (path.with_suffix("") if path.suffix.lower() in COMPRESSED else path).suffix.lower()


def read_file(path: Path, notes: Notes) -> Iterator[Row]:
    if path.exists() and not path.is_file():
        raise DataError(f"{path} is a pipe or a device, which cannot be read twice. Save its rows in a file.")
    measure(path)
    yield from READERS[extension(path)](path, notes)


def entries(folder: Path) -> Iterator[Path]:
    """The files and the links to folders, which are not followed. `rglob` would skip what it cannot list."""

    def refuse(error: OSError) -> None:
        raise DataError(f"{error.filename} cannot be listed ({error.strerror}). Check its permissions.")

    for parent, folders, files in os.walk(folder, onerror=refuse):
        folders[:] = [name for name in folders if not name.startswith(".")]
        links = [name for name in folders if Path(parent, name).is_symlink()]
        yield from (Path(parent, name) for name in files + links if not name.startswith("."))


def data_files(folder: Path, split: str, notes: Notes) -> list[Path]:
    """A folder's files of this split, in an order that is the same on every machine."""
    found = sorted(path.relative_to(folder) for path in entries(folder))
    files = [path for path in found if extension(path) in READERS and not (folder / path).is_dir()]
    files = [path for path in files if extension(path) != ".txt"] or files  # LICENSE.txt and its like
    if not files:
        raise DataError(f"{folder} holds no file that ends in {', '.join(READERS)}. Name a folder that does.")
    named = re.compile(rf"(?<![a-z]){re.escape(split)}(ing)?(?![a-z])", re.IGNORECASE)
    chosen = [path for path in files if named.search(str(path))] or [
        path for path in files if SPLITS.isdisjoint(re.findall("[a-z]+", str(path).lower()))
    ]
    if not chosen:
        raise DataError(
            f"{folder} has no file for the split {split!r}, only {listed(list(map(str, files)))}. "
            "Name the files themselves."
        )
    notes.say(f"{folder}: read {listed(list(map(str, chosen)))}")
    if others := sorted(set(found) - set(chosen)):
        notes.say(f"{folder}: ignored {listed(list(map(str, others)))}")
    return [folder / path for path in chosen]


def read_saved(folder: Path) -> Iterator[Row]:
    files = saved_json(state := folder / "state.json").get("_data_files")
    names = (
        [one.get("filename") for one in files if isinstance(one, dict)] if isinstance(files, list) else [None]
    )
    are_beside = all(isinstance(name, str) and Path(name).name == name for name in names)
    if not are_beside or len({*names}) < len(names):
        raise DataError(f"{state} does not list the files beside it, each once. Save the dataset again.")
    for name in names:
        yield from read_arrow(folder / str(name))


def saved_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise DataError(f"{path} is missing or damaged ({error}). Save the dataset again.") from error


def saved_dataset(folder: Path, split: str, notes: Notes) -> Iterator[Row]:
    if not (index := folder / "dataset_dict.json").exists():
        return read_saved(folder)
    if not isinstance(splits := saved_json(index).get("splits"), list):
        raise DataError(f"{index} lists no splits. Save the dataset again.")
    if split not in splits:
        raise DataError(f"{folder} has no split {split!r}. Name one of {listed(list(map(str, splits)))}.")
    notes.say(f"{folder}: read the split {split!r}")
    return read_saved(folder / split)


def hub_dataset(source: str, path: Path, split: str, notes: Notes) -> Iterator[Row]:
    neighbours = [str(one) for one in path.parent.glob("*")]
    close = difflib.get_close_matches(str(path), neighbours, n=1, cutoff=0.85)
    missing = f"There is no file or folder {path.absolute()}"
    hint = f"Did you mean {close[0]}?" if close else "Give a path, or a hub name as owner/name[:config]."
    if extension(path) in READERS or not (name := HUB_NAME.fullmatch(source)):
        raise DataError(f"{missing}. {hint}")
    try:
        dataset = datasets.load_dataset(name[1], name[2], split=split)
    except Exception as error:  # the hub's client, its HTTP library and each builder have their own
        raise DataError(f"{missing}, and the hub did not give {source} ({error}). {hint}") from error
    notes.say(f"{source}: read the split {split!r} from the hub")
    return read_dataset(source, dataset)


def open_source(source: str, split: str, notes: Notes) -> list[tuple[str, Iterator[Row]]]:
    """Names with their rows. A source that is missing fails here, before any row is read."""
    if not source.strip():
        raise DataError("--data is empty. Give a file, a folder or a hub name.")
    path = Path(source).expanduser()
    if not path.exists():
        return [(source, hub_dataset(source, path, split, notes))]
    has_state, has_info = ((path / name).exists() for name in ("state.json", "dataset_info.json"))
    if (path / "dataset_dict.json").exists() or (has_state and (has_info or any(path.glob("*.arrow")))):
        return [(source, saved_dataset(path, split, notes))]
    if not path.is_dir() and extension(path) not in READERS:
        raise DataError(
            f"{path} is of no known kind. Save or rename it as one of {', '.join(READERS)}; "
            f"{', '.join(COMPRESSED)} may follow."
        )
    files = data_files(path, split, notes) if path.is_dir() else [path]
    return [(str(file), read_file(file, notes)) for file in files]
