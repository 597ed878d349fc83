"""Fine-tuning data: packing."""

import pickle

import datasets
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hmc_hf._finetune.data import DataError, pack, packing

LENGTHS = st.lists(st.integers(1, 12), min_size=1, max_size=40)


def examples_of(lengths):
    ids = [[100 * number + place for place in range(length)] for number, length in enumerate(lengths)]
    return datasets.Dataset.from_dict({"input_ids": ids, "labels": [[-100, *one[1:]] for one in ids]})


def unpacked(rows):
    for row in rows:
        starts = [place for place, position in enumerate(row["position_ids"]) if position == 0]
        for start, end in zip(starts, [*starts[1:], len(row["input_ids"])], strict=True):
            assert row["position_ids"][start:end] == list(range(end - start))
            yield row["input_ids"][start:end], row["labels"][start:end]


@given(LENGTHS, st.integers(12, 30))
def test_packing_loses_nothing(monkeypatch, lengths, max_length):
    monkeypatch.setattr(packing, "BATCH_TOKENS", 100)
    dataset = examples_of([*lengths, 1]).select(range(len(lengths) - 1, -1, -1))
    rows = pack(dataset, max_length).to_list()
    assert sorted(unpacked(rows)) == sorted((one["input_ids"], one["labels"]) for one in dataset)
    assert max(len(row["input_ids"]) for row in rows) <= max_length
    assert pack(dataset, max_length).to_list() == rows


@given(LENGTHS)
def test_rows_are_as_full_as_a_plain_best_fit_makes_them(lengths):
    want = []
    for length in sorted(lengths, reverse=True):
        fullest = max((size for size in want if size + length <= 12), default=0)
        if fullest:
            want.remove(fullest)
        want.append(fullest + length)
    assert sorted(np.bincount(packing.best_fit(np.array(lengths), 12), lengths)) == sorted(want)


def test_a_packed_dataset_goes_to_a_worker():
    packed = pack(examples_of([2, 3, 1]), 4)
    copy = pickle.loads(pickle.dumps(packed))
    assert [row["position_ids"] for row in copy] == [[0, 1, 2, 0], [0, 1]]


def test_no_examples_and_one_too_long():
    assert len(pack(examples_of([1]).select([]), 4)) == 0
    with pytest.raises(DataError, match="Example 2 has 5 tokens, and a row holds 4"):
        pack(examples_of([4, 5]), 4)
