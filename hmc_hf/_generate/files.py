"""Answers the prompts in a file, in batches."""

import contextlib
import datetime
import functools
import json
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from tqdm import tqdm

from hmc_hf._finetune.data import other_jobs
from hmc_hf._finetune.data.cells import column_name, is_empty
from hmc_hf._finetune.data.examples import all_rows, located
from hmc_hf._finetune.data.layouts import KNOWN_COLUMNS, Chat, Plain, Reading, layouts_of
from hmc_hf._finetune.data.rows import DataError, Notes, Row, RowError, listed
from hmc_hf._finetune.data.templates import Template
from hmc_hf._generate import prompts
from hmc_hf._generate.answering import Answerer

ANSWER, FINISH = "generated_text", "finish_reason"
_INSTRUCTIONS = ("instruction", "question", "input")
#: The prompts of this many batches are sorted by length together, which spares padding.
_WINDOW = 8


class Prompt(NamedTuple):
    fields: dict[str, Any]
    ids: list[int]


def _example(row: Row, notes: Notes, chats: bool) -> Plain | Chat:
    """A row that has its answer is read as `finetune` reads it, and any other as `--prompt` is."""
    if not isinstance(row.fields, dict):
        raise RowError(f'a row must be an object such as {{"prompt": ...}}, but this is {row.fields!r:.60}.')
    reading = Reading(row, notes, chats)
    filled = [name for name, value in reading.fields.items() if not is_empty(value)]
    other_jobs.refuse({name: reading.fields[name] for name in filled if name in other_jobs.MEDIA_COLUMNS}, ())
    if layout := next((one for one in layouts_of(filled) if one.columns != ("text",)), None):
        return layout.read(reading, *layout.columns)
    if (
        column := next((name for name in ("prompt", *_INSTRUCTIONS, "text") if name in filled), None)
    ) is None:
        has = listed(list(map(repr, filled))) or "no text"
        raise RowError(f"the row has {has}. Use the column prompt, messages, instruction, question or text.")
    if column in _INSTRUCTIONS:
        return reading.instruction(column, "output")
    if not chats and isinstance(reading.fields[column], str):
        return Plain(reading.text(column), "")
    return reading.chat(reading.turns(column, "user"), [])


class _Reader:
    def __init__(self, encoder: prompts.Encoder) -> None:
        self.encoder, self.notes = encoder, Notes()
        self._template = functools.cache(
            lambda source: Template(
                encoder.tokenizer, source, "the chat template", datetime.date.today(), self.notes
            )
        )

    def ids(self, row: Row) -> list[int]:
        example = _example(row, self.notes, self.encoder.chats)
        if isinstance(example, Plain):
            if self.encoder.system is not None:
                self.notes.count("Rows without --system, since they are plain text", row.where)
            return self.encoder.text(prompts.checked(example.prompt))
        if not self.encoder.chats:
            raise RowError("this is a conversation, which needs a chat template, and no --raw.")
        messages = self.encoder.with_system(example.messages)
        while messages and messages[-1]["role"] == "assistant":
            if messages.pop()["content"]:
                self.notes.count("Last answers that the model was not shown", row.where)
        if not any(message["role"] != "system" for message in messages):
            raise RowError("the conversation has nothing to answer.")
        template = self._template(self.encoder.tokenizer.get_chat_template(tools=example.tools))
        template.adapt(Chat(messages, [], example.tools))
        text = template.render(messages, example.tools, prompt=True)
        return self.encoder.text(prompts.checked(text), is_rendered=True)


def read(source: str, encoder: prompts.Encoder) -> list[Prompt]:
    """All of them, so that a faulty row is found before the model loads."""
    reader, found = _Reader(encoder), []
    for row in all_rows([source], "test", reader.notes):
        with located(row.where):
            try:
                ids = reader.ids(row)
            except ValueError as error:
                raise RowError(str(error)) from error
            if taken := row.fields.keys() & {ANSWER, FINISH}:
                raise RowError(f"the row already has {min(taken)!r}, which would be replaced. Rename it.")
        kept = {
            name: one
            for name, one in row.fields.items()
            if row.is_whole or column_name(name) in KNOWN_COLUMNS
        }
        reader.notes.ignore("Columns that are not copied to the output", row.fields.keys() - kept.keys())
        found.append(Prompt(kept, ids))
    if not found:
        raise DataError(f"{source} has no rows. Name a file of prompts.")
    for line in reader.notes.lines():
        print(line, file=sys.stderr)
    return found


def _unfinished(path: Path) -> Path:
    return path.with_name(f"{path.name}.partial")


def check_output(path: Path) -> None:
    for taken in filter(os.path.lexists, (path, _unfinished(path))):
        raise FileExistsError(
            f"{taken} exists, and is never overwritten: remove it, or name another --output"
        )
    if not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise ValueError(f"cannot write {path}: name a file in a folder that exists and is writable")


def _answers(answerer: Answerer, rows: list[Prompt], batch_size: int, bar: tqdm) -> Iterator[list[int]]:
    for start in range(0, len(rows), _WINDOW * batch_size):
        numbers, answers = range(len(rows))[start : start + _WINDOW * batch_size], dict[int, list[int]]()
        order = sorted(numbers, key=lambda number: -len(rows[number].ids))
        for batch in (order[first : first + batch_size] for first in range(0, len(order), batch_size)):
            answers.update(
                zip(batch, answerer.generate([rows[number].ids for number in batch])[0], strict=True)
            )
            bar.update(len(batch))
        yield from map(answers.__getitem__, numbers)


def write(answerer: Answerer, rows: list[Prompt], path: Path, batch_size: int) -> None:
    """Each row with its answer, in their order. The file gets its name when it is whole."""
    partial, written, tokens, start = _unfinished(path), 0, 0, time.perf_counter()
    # Half of a surrogate pair can only be in a string, where its escape is JSON's too.
    file = partial.open("x", buffering=1, encoding="utf-8", errors="backslashreplace")
    try:
        with file, tqdm(total=len(rows), desc="Answering", unit=" prompts") as bar:
            for row, answer in zip(rows, _answers(answerer, rows, batch_size, bar), strict=True):
                finish = "stop" if answer[-1] in answerer.stop_ids else "length"
                fields = row.fields | {ANSWER: answerer.decode(answer), FINISH: finish}
                file.write(json.dumps(fields, ensure_ascii=False, default=str) + "\n")
                written, tokens = written + 1, tokens + len(answer)
    except BaseException:
        if written:
            print(f"{partial} has the first {written:,} answers.", file=sys.stderr)
        else:
            with contextlib.suppress(OSError):
                partial.unlink()
        raise
    partial.rename(path)
    rate = tokens / (time.perf_counter() - start)
    print(f"Wrote {written:,} answers to {path}, at {rate:.1f} tokens per second.", file=sys.stderr)
