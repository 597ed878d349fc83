"""Fine-tuning data: small files that expand, and work in step with size."""

import bz2
import functools
import gzip
import json
import lzma
import tracemalloc

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

from hmc_hf._finetune.data import DataError, load_examples, rows, sandbox, turns
from hmc_hf._finetune.data.arrow_sizes import sizes
from hmc_hf._finetune.data.sources import open_source
from tests.chats import CHAT, END, FOOTER, HEADER, SYSTEM, TOKENIZER, Loaded, assistant, each, user
from tests.tiny_tokenizer import CHAT_TEMPLATE, tiny_tokenizer

TOO_LARGE, EXPANDS = "the row is over the limit", "expands past their limit"


@pytest.fixture
def load(tmp_path):
    return functools.partial(Loaded, tmp_path)


def shared(length, count):
    return pa.DictionaryArray.from_arrays(np.zeros(count, np.int32), ["x" * length])


def one_list(values):
    return pa.ListArray.from_arrays([0, len(values)], values)


def assert_refused_in_little_memory(path, message):
    previous = pa.default_memory_pool()
    pa.set_memory_pool(pool := POOLS.setdefault(path, pa.proxy_memory_pool(previous)))
    tracemalloc.start()
    try:
        with pytest.raises(DataError, match=f"{path.name}.*{message}"):
            load_examples([str(path)], TOKENIZER, max_length=9)
        assert tracemalloc.get_traced_memory()[1] + pool.max_memory() < 80_000_000
    finally:
        tracemalloc.stop()
        pa.set_memory_pool(previous)


POOLS = {}  # each must outlive its buffers
DELTAS = {"use_dictionary": False, "column_encoding": {"text": "DELTA_BYTE_ARRAY"}}
COLUMNS = {
    "shared": (lambda: shared(5 * 10**6, 64), {}, TOO_LARGE),
    "shared within the limit": (lambda: shared(10**6, 300), {}, EXPANDS),
    "shared within a row": (
        lambda: one_list(pa.StructArray.from_arrays([shared(10**6, 300)], "a")),
        {},
        TOO_LARGE,
    ),
    "many rows": (lambda: pa.nulls(3 * 10**6), {}, EXPANDS),
    "many values": (lambda: one_list(pa.nulls(5 * 10**6)), {}, TOO_LARGE),
    "deltas": (lambda: shared(10**6, 90).cast(pa.string()), DELTAS, EXPANDS),
}


@pytest.mark.parametrize("name", COLUMNS)
def test_parquet_that_expands(name, tmp_path):
    column, options, message = COLUMNS[name]
    path = tmp_path / "a.parquet"
    parquet.write_table(pa.table({"text": column()}), path, compression="zstd", store_schema=False, **options)
    assert_refused_in_little_memory(path, message)


@pytest.mark.parametrize(
    ("column", "compression"), [(lambda: shared(10**5, 3000), None), (lambda: ["x" * 10**6] * 40, "zstd")]
)
def test_a_saved_dataset_that_expands(column, compression, tmp_path):
    table, options = pa.table({"text": column()}), pa.ipc.IpcWriteOptions(compression=compression)
    with pa.ipc.new_stream(str(tmp_path / "a.arrow"), table.schema, options=options) as file:
        file.write_table(table)
    (tmp_path / "state.json").write_text(json.dumps({"_data_files": [{"filename": "a.arrow"}]}))
    assert_refused_in_little_memory(tmp_path, "a.arrow has .*" + EXPANDS)


@pytest.mark.parametrize(("suffix", "module"), [("gz", gzip), ("bz2", bz2), ("xz", lzma)])
def test_text_that_expands_is_refused_before_its_first_row(suffix, module, tmp_path, monkeypatch):
    monkeypatch.setattr(rows, "EXPANDED", 1000)
    (path := tmp_path / f"a.txt.{suffix}").write_bytes(module.compress(b"a\n" * 10**5))
    with pytest.raises(DataError, match=f"{path.name} has .* {EXPANDS}"):
        next(open_source(str(path), "train", rows.Notes())[0][1])


def test_sizes_of_every_layout():
    lists, maps = [["a"], ["b\u00e9", None], None, []], [[("a", "b")], [("b", "cd")], None, []]
    for array, want in (
        (pa.array(lists), [4, 0, 0]),
        (pa.array(lists, pa.large_list(pa.dictionary(pa.int8(), pa.large_string()))), [4, 0, 0]),
        (pa.array(maps, pa.map_(pa.string(), pa.string())), [len("keybvaluecd") + 1, 0, 0]),
        (pa.array([{"key": b"a"}, {"key": b"bc"}, {"key": None}]), [5, 0]),
        (pa.RunEndEncodedArray.from_arrays([2, 3], ["abc", "d"]), [3, 1]),
    ):
        assert sizes(array[1:]).tolist() == want, array.type


@pytest.mark.parametrize(
    "start",
    [
        "{{ 'x' * 10**9 }}",
        "{{ 9 ** (9 ** 8) }}",
        "{{ '%999999999s' % 'x' }}",
        "{{ '{:999999999}'.format('x') }}",
        "{{ 'x' | center(10**9) }}",
        "{{ ('x' * 30000).replace('x', 'x' * 30000) }}",
        "{% set n = namespace(s='x') %}{% for _ in range(29) %}{% set n.s = n.s ~ n.s %}{% endfor %}",
        "{% set x %}{% for _ in range(5000) %}{{ 'x' * 99999 }}{% endfor %}{% endset %}",
        "{% for _ in range(999) %}{% for _ in range(999) if false %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(14) }}",
    ],
)
def test_a_template_that_expands(start, tmp_path, monkeypatch):
    monkeypatch.setattr(sandbox, "STEPS", 5000)
    monkeypatch.setattr(TOKENIZER, "chat_template", start + CHAT_TEMPLATE)
    (path := tmp_path / "a.json").write_text(json.dumps({"messages": CHAT}))
    assert_refused_in_little_memory(path, "the chat template (makes|takes) over")


CALL = assistant("", tool_calls=[{"name": "f"}])
#: Rows whose size grows in step with `n`.
AXES = {
    "turns": lambda n: {"messages": [user("Q"), assistant("A")] * n},
    "empty requests": lambda n: {"messages": [user(""), assistant("A")] * n},
    "answers alone": lambda n: {"messages": [assistant("A")] * n},
    "calls": lambda n: {"messages": [user("Q" * 9 * n), *[CALL, {"role": "tool", "content": "T"}] * n]},
    "tools and system": lambda n: {
        "messages": [SYSTEM | {"content": "S" * 9 * n}, *[user("Q"), assistant("A")] * n],
        "tools": [{"name": "f"}] * n,
    },
    "keys": lambda n: {"messages": [user("Q") | {f"k{key}": 1} for key in range(n)] + [assistant("A")]},
}


@pytest.mark.parametrize("axis", AXES)
def test_rendering_grows_in_step_with_a_row(axis, load, monkeypatch):
    lengths, run = [], sandbox.Program.run

    def counting(*args):
        text, marks = run(*args)
        lengths[-1] += len(text)
        return text, marks

    monkeypatch.setattr(sandbox.Program, "run", counting)
    for count in (30, 240):
        lengths.append(0)
        got = load(row := AXES[axis](count))
        answers = [one for one in row["messages"] if one["role"] == "assistant"]
        assert got.learned == [(one["content"] or '{"name": "f", "arguments": {}}') + END for one in answers]
    assert lengths[1] < 9 * lengths[0]


def test_a_template_that_numbers_its_turns_has_a_limit(load, monkeypatch):
    tokenizer = tiny_tokenizer(each(HEADER + "{{ m.content }}{{ loop.index }}" + FOOTER))
    monkeypatch.setattr(turns, "REPEATS", 0)
    got = load(AXES["turns"](20), tokenizer=tokenizer)
    assert got.learned == [f"A{2 * turn}{END}" for turn in range(1, 21)]
    with pytest.raises(DataError, match="the row has too many for that"):
        load(AXES["turns"](200), tokenizer=tokenizer)


def test_unread_columns_are_not_in_every_row(tmp_path):
    parquet.write_table(pa.table({name: ["a"] * 3 for name in ("text", "b", "c")}), tmp_path / "a.parquet")
    ((_, read),) = open_source(str(tmp_path / "a.parquet"), "train", rows.Notes())
    assert [len(row.fields) for row in read] == [3, 1, 1]
