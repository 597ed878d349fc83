"""Reads, checks and tokenizes the data in one pass."""

import array
import contextlib
import dataclasses
import datetime
import hashlib
import os
from collections.abc import Collection, Iterable, Iterator, Sequence

import datasets
import numpy as np
from tqdm import tqdm
from transformers import PreTrainedTokenizerBase

from hmc_hf._finetune.data import storage
from hmc_hf._finetune.data.encoding import NO_LOSS, Encoder, Rendered
from hmc_hf._finetune.data.layouts import read_example
from hmc_hf._finetune.data.rows import DataError, Notes, Row, RowError, listed
from hmc_hf._finetune.data.sources import open_source

BATCH_CHARACTERS = 200_000


@dataclasses.dataclass(frozen=True)
class Examples:
    #: `input_ids` and `labels`. Labels are not shifted, and are -100 without loss and at each first token.
    dataset: datasets.Dataset
    notes: list[str]
    #: A hash of the ids and labels, whatever files they came from.
    fingerprint: str
    #: The tokens that end the turns and texts, on which the trained model must stop.
    stop_ids: frozenset[int]


@dataclasses.dataclass
class Counts:
    with_loss: int = 0
    truncated: int = 0
    cut_tokens: int = 0
    dropped: int = 0


@contextlib.contextmanager
def located(where: str) -> Iterator[None]:
    try:
        yield
    except RowError as error:
        raise DataError(f"{where}: {error}") from error
    except RecursionError as error:
        raise DataError(f"{where}: lists and objects are nested too deep. Flatten them.") from error


def all_rows(sources: Sequence[str], split: str, notes: Notes) -> Iterator[Row]:
    for name, rows in [one for source in sources for one in open_source(os.fspath(source), split, notes)]:
        if first := next(rows, None):
            yield first
            yield from rows
        else:
            notes.say(f"{name} has no rows")


def batches(rows: Iterable[Row], encoder: Encoder, counts: Counts) -> Iterator[list[Rendered]]:
    batch, size = [], 0
    for row in rows:
        with located(row.where):
            rendered = encoder.render(read_example(row, encoder.notes, encoder.has_template), row.where)
        if rendered is None:
            counts.dropped += 1
            encoder.notes.count("Dropped, with no answer or text to learn", row.where)
            continue
        batch.append(rendered)
        size += len(rendered.text)
        if size >= BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    yield batch


def encoded(rows: Iterable[Row], encoder: Encoder, counts: Counts) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    limit = f"--max-length {encoder.max_length}"
    for batch in batches(rows, encoder, counts):
        for rendered, (all_ids, offsets) in zip(batch, encoder.tokenize(batch), strict=True):
            with located(where := rendered.where):
                ids, labels, cut = encoder.label(rendered, all_ids, offsets)
            if not (with_loss := int(np.count_nonzero(labels != NO_LOSS))):
                counts.dropped += 1
                encoder.notes.count(f"Dropped, with no loss {f'within {limit}' if cut else 'at all'}", where)
                continue
            if cut:
                counts.truncated += 1
                counts.cut_tokens += cut
                encoder.notes.count(f"Truncated to {limit}", where)
            counts.with_loss += with_loss
            yield ids, labels


def load_examples(
    sources: Sequence[str],
    tokenizer: PreTrainedTokenizerBase,
    *,
    max_length: int,
    split: str = "train",
    today: datetime.date | None = None,
    stop_ids: Collection[int] = (),
    template_name: str = "the chat template",
) -> Examples:
    """Tokenize files, folders and hub datasets, in their order.

    `split` chooses within a hub dataset or a folder. `today` is the date that a chat template prints.
    `stop_ids` are those of the model's generation config. `template_name` is for messages.
    """
    if max_length < 2:
        raise DataError(f"--max-length is {max_length}, but one token must predict another. Give 2 or more.")
    sources = [sources] if isinstance(sources, str) else sources
    notes, counts, digest, lengths = Notes(), Counts(), hashlib.sha256(), array.array("q")
    encoder = Encoder(tokenizer, max_length, today or datetime.date.today(), notes, stop_ids, template_name)
    hidden = os.environ.get("LOCAL_RANK", "0") != "0" or None  # None: unless on a terminal
    with (
        tqdm(all_rows(sources, split, notes), "Reading", unit=" rows", delay=3, disable=hidden) as rows,
        storage.scratch_file() as ids_file,
        storage.scratch_file() as labels_file,
    ):
        for ids, labels in encoded(rows, encoder, counts):
            lengths.append(len(ids))
            digest.update(len(ids).to_bytes(8, "little"))
            for file, values in ((ids_file, ids.tobytes()), (labels_file, labels.tobytes())):
                file.write(values)
                digest.update(values)
        columns = {"input_ids": storage.mapped(ids_file), "labels": storage.mapped(labels_file)}
    if not lengths:
        problem = f"Nothing is left to train on in {listed(list(map(str, sources))) or '--data'}."
        raise DataError("\n  ".join([problem, *notes.lines()]))
    summary = [
        f"Examples: {len(lengths):,}, with {sum(lengths):,} tokens, of which {counts.with_loss:,} have loss; "
        f"the longest has {max(lengths):,}",
        f"Truncated: {counts.truncated:,}, by {counts.cut_tokens:,} tokens. Dropped: {counts.dropped:,}",
    ]
    fingerprint = digest.hexdigest()
    dataset = storage.as_dataset(columns, np.asarray(lengths), fingerprint)
    return Examples(dataset, summary + notes.lines(), fingerprint, frozenset(encoder.stop_ids))
