"""Fine-tuning data: files, folders and hub names."""

import bz2
import csv
import datetime
import gzip
import io
import json
import lzma
import os
import random
import tempfile
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import datasets
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

from hmc_hf._finetune.data import DataError, json_files, load_examples
from hmc_hf._finetune.data.rows import ROW_LIMIT, Notes
from hmc_hf._finetune.data.sources import open_source
from tests.tiny_tokenizer import tiny_tokenizer

TOKENIZER = tiny_tokenizer()
ROWS = [{"prompt": 'Say "a, b"; now', "completion": " a,\n\nb"}, {"prompt": "Two|2?", "completion": "2"}]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS)
ARRAY = json.dumps(ROWS, indent=2)


def table(rows=ROWS, **dialect):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), lineterminator="\n", **dialect)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def as_parquet(rows):
    content = io.BytesIO()
    parquet.write_table(pa.Table.from_pylist(rows), content)
    return content.getvalue()


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def load(*sources, **options):
    return load_examples(list(map(str, sources)), TOKENIZER, max_length=200, **options)


def texts(examples):
    return [TOKENIZER.decode(row["input_ids"]).removesuffix("</s>") for row in examples.dataset]


def says(examples, remark):
    return any(remark in note for note in examples.notes)


WANT = [row["prompt"] + row["completion"] for row in ROWS]
FILES = {
    "clean.jsonl": LINES,
    "lines.json": LINES,
    "UPPER.JSONL": LINES.replace("prompt", "PROMPT").replace("completion", " Completion"),
    "joined.ndjson": LINES.replace("}\n", "}\n\ufeff"),
    "commas.jsonl": LINES.replace("}\n", "},\n"),
    "pretty.json": ARRAY,
    "compact.json": json.dumps(ROWS),
    "pretty.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "wrapped.json": json.dumps({"version": 1.5, "data": ROWS, "by": "me"}, indent=1),
    "lines.txt": LINES,
    "clean.csv": table(),
    "upper.CSV": table().replace("prompt,completion", "Prompt,COMPLETION"),
    "quoted.csv": table(quoting=csv.QUOTE_ALL),
    "semicolons.csv": "sep=;\n" + table(delimiter=";") + ";\n",
    "bars.csv": table(delimiter="|"),
    "tabs.csv": table(delimiter="\t"),
    "tabs.tsv": table(delimiter="\t"),
    "excel.txt": table(delimiter="\t"),
    "titled.csv": "My data, version 2\n\n" + table(),
    "joined.csv": table(ROWS[:1]) + "\ufeff" + table(ROWS[1:]),
    "spaced.csv": 'prompt, completion,\n"Say ""a, b""; now", " a,\n\nb",\nTwo|2?, 2\n',
}
SAVES = {
    "": str.encode,
    "-bom": lambda text: text.encode("utf-8-sig"),
    "-utf16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "-utf16be": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "-utf32": lambda text: text.encode("utf-32"),
    "-cr": lambda text: text.replace("\n", "\r").encode(),
    "-blank": lambda text: f"\n \n{text}\n\t\n\n".encode(),
    "-unended": lambda text: text.rstrip("\n").encode(),
}


@pytest.mark.parametrize("name", FILES)
def test_every_way_to_save_gives_the_same_examples(name, tmp_path):
    want = load(write(tmp_path / "want.jsonl", LINES))
    assert texts(want) == WANT
    for kind, save in SAVES.items():
        assert load(write(tmp_path / f"a{kind}-{name}", save(FILES[name]))).fingerprint == want.fingerprint, (
            kind
        )


@pytest.mark.parametrize(("suffix", "module"), [(".GZ", gzip), (".bz2", bz2), (".xz", lzma)])
def test_compressed_files(suffix, module, tmp_path):
    content = module.compress(table().encode("utf-16"))
    assert texts(load(write(tmp_path / f"a.csv{suffix}", content))) == WANT
    with pytest.raises(DataError, match=f"cut.csv{suffix} cannot be read"):
        load(write(tmp_path / f"cut.csv{suffix}", content[:-12]))


@pytest.mark.parametrize(
    ("name", "remark"),
    [
        ("semicolons.csv", "took semicolons for the separator"),
        ("titled.csv", "took line 3 for the header"),
        ("joined.csv", "Repeats of the header, ignored: 1"),
        ("wrapped.json", "read the rows under 'data'"),
        ("lines.txt", "read as JSON"),
        ("excel.txt", "read as a table"),
    ],
)
def test_guesses_are_reported(name, remark, tmp_path):
    assert says(load(write(tmp_path / name, FILES[name])), remark)


@pytest.mark.parametrize(("name", "header"), [("a.txt", ""), ("a.csv", "text\n")])
def test_one_text_to_a_line(name, header, tmp_path):
    path = write(tmp_path / name, header + "one, two; three\r\n\r\nfour\x0cfive\r\nsix\0")
    assert texts(load(path)) == ["one, two; three", "four\x0cfive", "six<unk>"]


@given(
    st.lists(
        st.fixed_dictionaries(
            dict.fromkeys(
                ("prompt", "completion"),
                st.text(st.sampled_from(' \t\n,;|"\\[]{}\x85\u2028é炽😀a')).map("{}!".format),
            )
        ),
        min_size=1,
        max_size=4,
    ),
    st.sampled_from(",;\t|"),
)
def test_any_text_survives_every_format(tmp_path, rows, separator):
    files = {
        "a.jsonl": "\n".join(json.dumps(row, ensure_ascii=False) for row in rows),
        "a.json": json.dumps(rows, indent=1),
        "a.csv": table(rows, delimiter=separator),
        "a.parquet": as_parquet(rows),
    }
    for name, content in files.items():
        ((_, read),) = open_source(str(write(tmp_path / name, content)), "train", Notes())
        assert [row.fields for row in read] == rows, name


def test_rows_and_line_numbers_cross_the_readers_buffer(tmp_path, monkeypatch):
    monkeypatch.setattr(json_files, "ROW_LIMIT", 60)
    rows = [{"text": "x" * (number % 37)} for number in range(200)]
    path = write(tmp_path / "a.json", "\n" * 500 + json.dumps(rows, indent=1))
    want = [(f"{path}, line {502 + 3 * number}", row) for number, row in enumerate(rows)]
    assert [row[:2] for row in json_files.read_json(path, Notes())] == want


BAD_FILES = {
    "cut.jsonl": (LINES + '\n{"text": "a"\n' + LINES, "line 4: the row is not valid JSON"),
    "quote.json": (ARRAY.replace('"2"', "'2'"), r"line 6: the row is not valid JSON \(.* on line 8"),
    "cut.json": (ARRAY[:-1], "line 1: the array that opens here never closes"),
    "columns.json": (ARRAY.replace('"completion": "2"', '"x": 2'), "line 6: the row has 'prompt', 'x'"),
    "more.json": (json.dumps({"data": ROWS, "test": ROWS}), "line 1: the object should end after 'data'"),
    "twice.jsonl": ('{"text": "a", "text": "b"}', "line 1: .* 'text' comes twice"),
    "case.jsonl": ('{"text": "a", "TEXT": "b"}', "line 1: 'text' comes twice"),
    "deep.jsonl": ('{"text": ' + "[" * 50_000, "line 1: the row cannot be read"),
    "string.jsonl": (LINES + '"a"', "line 3: a row must be an object"),
    "surrogate.jsonl": (LINES + '{"text": "a\\ud83d"}', "line 3: .* half of an escaped pair"),
    "latin.csv": ((table() + "café,b\n").encode("cp1252"), "line 6: the text after 'caf' is not UTF-8"),
    "unmarked.csv": (table().encode("utf-16-le"), "line 1: this is not UTF-8"),
    "long.csv": (table() + "a,b,c\n", "line 6: the header has 2 cells and this row has 3"),
    "short.csv": (table() + "\na\n", "line 7: the header has 2 cells and this row has 1"),
    "open.csv": (table() + 'a,"b\nc,d\n', "line 6: the row's quotes do not pair up"),
    "headless.csv": ("\na,b\nc,d\n", "line 2: 'a,b' is no header"),
    "twice.csv": ("text,text\na,b\n", "line 1: two columns are named 'text'"),
    "fenced.csv": ("```csv\ntext\na\n```\n", "line 1: this is a Markdown fence"),
    "type.parquet": (as_parquet([{"text": None}, {"text": [1]}]), "row 2: 'text' must be text"),
    "columns.parquet": (as_parquet([{"body": "a"}]), "row 1: the row has 'body'"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_row_is_named(name, tmp_path):
    content, message = BAD_FILES[name]
    with pytest.raises(DataError, match=f"{name}, {message}"):
        load(write(tmp_path / name, content))


@pytest.mark.parametrize(
    ("name", "start", "repeated", "end"),
    [
        ("a.jsonl", LINES + '{"text": "', "x", '"}'),
        ("a.json", '[\n\n{"messages": [', '"abcdefgh",\n', "0]}]"),
        ("a.csv", 'text\na\n"', "x" * 99 + "\n", '"'),
        ("a.txt", "a\nb\n", "x", ""),
    ],
    ids=["jsonl", "json", "csv", "txt"],
)
@pytest.mark.parametrize("size", [ROW_LIMIT + 200, 3 * ROW_LIMIT])
def test_a_row_over_the_limit_is_refused(name, start, repeated, end, size, tmp_path):
    with pytest.raises(DataError, match=f"{name}, line 3: the row is over the limit of 4,000,000 characters"):
        load(write(tmp_path / name, start + repeated * (size // len(repeated)) + end))


def test_a_huge_row_is_refused_unread(tmp_path):
    path = write(tmp_path / "a.txt", "x" * 100)
    os.truncate(path, 50 * ROW_LIMIT)
    tracemalloc.start()
    try:
        with pytest.raises(DataError, match="line 1: the row is over the limit"):
            load(path)
        assert tracemalloc.get_traced_memory()[1] < 5 * ROW_LIMIT
    finally:
        tracemalloc.stop()


def test_parquet_has_the_limit_too_but_only_in_used_columns(tmp_path):
    large = "x" * (ROW_LIMIT + 1)
    examples = load(write(tmp_path / "a.parquet", as_parquet([{"Text": "a", "image": large}])))
    assert texts(examples) == ["a"] and says(examples, "Ignored columns: 'image'")
    with pytest.raises(DataError, match="row 2: the row is over the limit"):
        load(write(tmp_path / "b.parquet", as_parquet([{"text": "a"}, {"text": large}])))


def test_parquet_adds_no_keys_to_tool_calls(tmp_path):
    calls = [{"name": "f", "arguments": {key: 1}} for key in "ab"]
    rows = [{"messages": [{"role": "assistant", "content": None, "tool_calls": [call]}]} for call in calls]
    rows.append({"messages": [{"role": "user", "content": None}, {"role": "assistant", "content": "a"}]})
    want = load(write(tmp_path / "a.json", json.dumps(rows)))
    assert texts(load(write(tmp_path / "a.parquet", as_parquet(rows)))) == texts(want)


def test_parquet_gives_back_maps_and_dates(tmp_path):
    arguments = pa.array([[("day", datetime.date(2001, 2, 3))]], pa.map_(pa.string(), pa.date32()))
    calls = pa.ListArray.from_arrays(
        [0, 1], pa.StructArray.from_arrays([["f"], arguments], ["name", "arguments"])
    )
    turns = pa.StructArray.from_arrays([["assistant"], calls], ["role", "tool_calls"])
    parquet.write_table(
        pa.table({"messages": pa.ListArray.from_arrays([0, 1], turns)}), tmp_path / "a.parquet"
    )
    assert '"arguments": {"day": "2001-02-03"}' in texts(load(tmp_path / "a.parquet"))[0]


CHAT = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]
OTHER_JOBS = [
    ({"prompt": "Q", "completion": "A", "label": False}, "KTOTrainer"),
    ({"conversations": CHAT, "kto_tag": 1}, "KTOTrainer"),
    ({"messages": CHAT, "Chosen": CHAT, "rejected": CHAT}, "DPOTrainer"),
    ({"prompt": "Q", "chosen": "A", "rejected": "B"}, "DPOTrainer"),
    ({"messages": CHAT, "rejected_response": "B"}, "DPOTrainer"),
    ({"prompt": "Q", "completions": ["A", "B"], "labels": [True, False]}, "PRMTrainer"),
    ({"messages": CHAT, "images": [{"path": "x" * 2000}]}, "vision or audio"),
    ({"text": "A", "audio": "a.wav"}, "vision or audio"),
    ({"text": "A", "input_ids": [1, 2], "labels": [-100, 2]}, "tokenized data"),
]


def saved_as(kind, rows, folder):
    if kind == "saved":
        datasets.Dataset.from_list(rows).save_to_disk(folder / kind)
        return folder / kind
    if kind == "csv":
        rows = [
            {key: json.dumps(one) if isinstance(one, list) else one for key, one in row.items()}
            for row in rows
        ]
    return write(folder / f"a.{kind}", {"csv": table, "json": json.dumps, "parquet": as_parquet}[kind](rows))


@pytest.mark.parametrize("kind", ["json", "csv", "parquet", "saved"])
def test_a_file_for_another_job_is_refused(kind, tmp_path):
    for row, trainer in OTHER_JOBS:
        with pytest.raises(DataError, match=f"(line [12]|row 1): the row has .*{trainer}"):
            load(saved_as(kind, [row], tmp_path))
    harmless = [{"text": "A", "label": 0, "chosen": True, "images": None}]
    assert texts(load(saved_as(kind, harmless, tmp_path))) == ["A"]


def test_a_folder_gives_its_split_in_order(tmp_path):
    for name in ("train/b.jsonl", "train/a.jsonl", "test.jsonl", ".cache/train.jsonl", "LICENSE.txt"):
        write(tmp_path / name, json.dumps({"text": name}))
    examples = load(tmp_path, tmp_path / "test.jsonl")
    assert texts(examples) == ["train/a.jsonl", "train/b.jsonl", "test.jsonl"]
    assert says(examples, "ignored LICENSE.txt, test.jsonl")
    assert texts(load(tmp_path, split="test")) == ["test.jsonl"]
    assert len(load(tmp_path / "train").dataset) == 2
    with pytest.raises(DataError, match="no file for the split 'validation'"):
        load(tmp_path, split="validation")


def test_folders_that_datasets_saved(tmp_path):
    train, test = datasets.Dataset.from_list(ROWS), datasets.Dataset.from_list([{"text": "a"}])
    datasets.DatasetDict(train=train, test=test).save_to_disk(tmp_path)
    assert texts(load(tmp_path)) == texts(load(tmp_path / "train")) == WANT
    assert texts(load(tmp_path, split="test")) == ["a"]
    with pytest.raises(DataError, match=r"no split 'dev'. Name one of train, test"):
        load(tmp_path, split="dev")


@pytest.mark.parametrize("name", ["dataset_dict.json", "train/state.json", "train/data-00000-of-00001.arrow"])
def test_a_damaged_saved_dataset_is_named(name, tmp_path):
    datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS)).save_to_disk(tmp_path)
    content = (tmp_path / name).read_bytes()
    for damaged in (content[: len(content) // 2], b"{}", b"7"):
        write(tmp_path / name, damaged)
        with pytest.raises(DataError, match=name):
            load(tmp_path)


def test_no_damaged_byte_of_a_parquet_file_gets_past_a_message(tmp_path):
    """Some would abort the process."""
    content, draw, refused = as_parquet([{"messages": CHAT}]), random.Random(0), 0
    for place in draw.sample(range(content.index(b"ARROW:schema")), 300):
        path = write(tmp_path / "a.parquet", content[:place] + b"\x02" + content[place + 1 :])
        try:
            list(open_source(str(path), "train", Notes())[0][1])
        except DataError as error:
            assert str(path) in str(error)
            refused += 1
    assert refused > 50


def test_a_folder_that_cannot_be_listed_is_not_skipped(tmp_path, monkeypatch):
    write(tmp_path / "a.jsonl", LINES), write(tmp_path / "locked/b.jsonl", LINES)

    def scandir(path, original=os.scandir):
        if str(path).endswith("locked"):
            raise PermissionError(13, "Permission denied", path)
        return original(path)

    monkeypatch.setattr(os, "scandir", scandir)
    with pytest.raises(DataError, match="locked cannot be listed"):
        load(tmp_path)


@pytest.fixture
def hub(monkeypatch, tmp_path):
    calls = []

    def load_dataset(name, config, split):
        calls.append((name, config, split))
        if name != "owner/set":
            raise ConnectionError("no route")
        return datasets.Dataset.from_list(ROWS)

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    monkeypatch.chdir(tmp_path)
    return calls


def test_hub_names(hub):
    assert texts(load("owner/set", "owner/set:en", split="test[:5]")) == WANT * 2
    assert hub == [("owner/set", None, "test[:5]"), ("owner/set", "en", "test[:5]")]
    with pytest.raises(DataError, match=r"no file or folder .* the hub did not give owner/other \(no route"):
        load("owner/other")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("data/trian.jsonl", r"no file or folder .*trian.jsonl. Did you mean data/train.jsonl\?"),
        ("json", "no file or folder .* owner/name"),
        ("", "--data is empty"),
        ("other/a.xlsx", "a.xlsx is of no known kind"),
        ("other", "other holds no file that ends in .jsonl"),
        ("data/bad.parquet", "bad.parquet cannot be read as Parquet"),
        ("data/empty.csv", "Nothing is left to train on in data/empty.csv.\n  data/empty.csv has no rows"),
    ],
)
def test_a_wrong_path_is_explained_without_the_hub(source, message, hub, tmp_path):
    for name in ("data/train.jsonl", "other/a.xlsx", "data/bad.parquet", "data/empty.csv"):
        write(tmp_path / name, "")
    with pytest.raises(DataError, match=message):
        load(source)
    assert not hub


def test_an_edit_shows_even_with_the_same_size_and_time(tmp_path):
    path = write(tmp_path / "a.txt", "old")
    before, stat = load(path), path.stat()
    os.utime(write(path, "new"), ns=(stat.st_atime_ns, stat.st_mtime_ns))
    after = load(path)
    assert texts(before) == ["old"] and texts(after) == ["new"] and before.fingerprint != after.fingerprint


def test_loads_at_once_agree_and_leave_no_files(tmp_path, monkeypatch):
    path = write(tmp_path / "a.jsonl", LINES * 50)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(load, [path] * 3))
    assert all(texts(one) == WANT * 50 for one in results) and list(tmp_path.iterdir()) == [path]
