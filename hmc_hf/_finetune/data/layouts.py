"""Which columns make an example, and how."""

import contextlib
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from hmc_hf._finetune.data import other_jobs
from hmc_hf._finetune.data.cells import as_list, as_text, folded, is_empty
from hmc_hf._finetune.data.loss_flags import ROW_FLAGS, is_switched_off
from hmc_hf._finetune.data.messages import Message, as_messages, holds_messages
from hmc_hf._finetune.data.rows import Notes, Row, RowError, listed
from hmc_hf._finetune.data.tools import as_tools


class Plain(NamedTuple):
    prompt: str
    completion: str


class Chat(NamedTuple):
    messages: list[Message]
    trained: list[int]  # the indices of the messages with loss
    tools: list[Any] | None


class Reading:
    """One row on its way to an example. What is not taken from `fields` is reported as ignored."""

    def __init__(self, row: Row, notes: Notes, has_template: bool) -> None:
        self.fields, self.where = folded(row.fields), row.where
        self.notes, self.has_template = notes, has_template

    def text(self, column: str) -> str:
        return as_text(self.fields.pop(column, None), repr(column))

    def turns(self, column: str, role: str) -> list[Message]:
        if holds_messages(self.fields[column]):
            return as_messages(self.fields.pop(column), column)
        text = self.text(column)
        return [{"role": role, "content": text}] if text.strip() else []

    def chat(self, context: list[Message], rest: list[Message]) -> Chat:
        """The assistant's turns in `context` have no loss."""
        systems = [message["content"].strip() for message in context + rest if message["role"] == "system"]
        system = self.fields.get("system")
        if systems and isinstance(system, str) and system.strip() in systems:
            del self.fields["system"]
        elif not systems and (system := self.text("system")).strip():
            context = [{"role": "system", "content": system}, *context]
        messages, trained = context + rest, []
        for index, message in enumerate(messages):
            has_loss = message.pop("loss", None)
            if message["role"] != "assistant" or index < len(context):
                if has_loss:
                    self.notes.count(
                        "Messages that ask for loss, but are no answer and have none", self.where
                    )
            elif has_loss is False:
                self.notes.count(
                    "Assistant turns without loss, since they say so or their weight is 0", self.where
                )
            elif is_empty(message["content"]) and "tool_calls" not in message:
                self.notes.count("Assistant turns without loss, since they are empty", self.where)
            else:
                trained.append(index)
        return Chat(messages, trained, self.tools() or None)

    def tools(self) -> list[Any]:
        if tools := as_tools(self.fields.pop("tools", None), "'tools'"):
            return tools
        with contextlib.suppress(RowError):  # OpenAI's older name, but a set about code may mean otherwise
            tools = as_tools(self.fields.get("functions"), "'functions'")
            self.fields.pop("functions", None)
        return tools

    def conversation(self, column: str) -> Chat:
        return self.chat([], as_messages(self.fields.pop(column), column))

    def completion(self, prompt: str, completion: str) -> Plain | Chat:
        if holds_messages(self.fields[prompt]) or holds_messages(self.fields[completion]):
            return self.chat(self.turns(prompt, "user"), self.turns(completion, "assistant"))
        if self.has_template:
            self.notes.say(
                f"Joined {prompt} and {completion} as they are. "
                "To put them in the chat template, name the columns instruction and output"
            )
        return Plain(self.text(prompt), self.text(completion))

    def instruction(self, instruction: str, output: str) -> Plain | Chat:
        answer = self.text(output)
        parts = [self.text(column) for column in (instruction, "input", "context")]
        request = "\n\n".join(part for part in parts if part.strip())
        if not request and answer.strip():
            self.notes.count(f"Rows with an empty {instruction}, kept", self.where)
        if not self.has_template:
            self.notes.say("The tokenizer has no chat template: used '### Instruction:' and '### Response:'")
            return Plain(f"### Instruction:\n{request}\n\n### Response:\n", answer)
        messages = []
        for pair in [*as_list(self.fields.pop("history", None), "'history'"), (request, answer)]:
            if not isinstance(pair, list | tuple) or len(pair) != 2:
                raise RowError(f"'history' holds {pair!r:.60}. Write it as pairs of [request, answer].")
            for role, content in zip(("user", "assistant"), pair, strict=True):
                messages.append({"role": role, "content": as_text(content, "a turn of 'history'")})
        return self.chat([], messages)

    def document(self, column: str) -> Plain:
        return Plain("", self.text(column))


class Layout(NamedTuple):
    name: str
    columns: tuple[str, ...]
    read: Callable[..., Plain | Chat]


#: The first that fits wins. `text` is late, since many sets add it as a rendering of their other columns.
LAYOUTS = (
    Layout("chat", ("messages",), Reading.conversation),
    Layout("ShareGPT", ("conversations",), Reading.conversation),
    Layout("ShareGPT", ("conversation",), Reading.conversation),
    Layout("prompt and completion", ("prompt", "completion"), Reading.completion),
    Layout("Alpaca", ("instruction", "output"), Reading.instruction),
    Layout("Alpaca", ("instruction", "response"), Reading.instruction),
    Layout("plain text", ("text",), Reading.document),
    Layout("prompt and completion", ("prompt", "response"), Reading.completion),
    Layout("Alpaca", ("question", "answer"), Reading.instruction),
    Layout("Alpaca", ("input", "output"), Reading.instruction),
)
KNOWN_COLUMNS = {"context", "history", "system", "tools", "functions"}.union(
    *(one.columns for one in LAYOUTS)
)
#: These can only drop or refuse a row.
DECIDING_COLUMNS = {*ROW_FLAGS, *other_jobs.COLUMNS}
EXPECTED = "Use the columns messages; conversations; prompt and completion; instruction and output; or text."


def layouts_of(columns: Collection[str]) -> list[Layout]:
    return [layout for layout in LAYOUTS if all(column in columns for column in layout.columns)]


def read_example(row: Row, notes: Notes, has_template: bool) -> Plain | Chat:
    if not isinstance(row.fields, dict):
        raise RowError(f'a row must be an object such as {{"text": ...}}, but this is {row.fields!r:.60}.')
    reading = Reading(row, notes, has_template)
    fields = reading.fields
    fitting = layouts_of(fields)
    # A table that mixes layouts has the columns of all of them in every row.
    filled = (one for one in fitting if not all(is_empty(fields[column]) for column in one.columns))
    layout = next(filled, fitting[0] if fitting else None)
    other_jobs.refuse(fields, layout.columns if layout else ())
    if layout is None:
        job = f" {other_jobs.PROMPT_ONLY}" * ("prompt" in fields)
        raise RowError(f"the row has {listed(list(map(repr, fields))) or 'no columns'}. {EXPECTED}{job}")
    notes.count(f"Rows read as {layout.name}, from {' and '.join(layout.columns)}", row.where)
    if flag := is_switched_off(fields):
        notes.count(f"Rows without loss, since their column {flag!r} says so", row.where)
        return Plain("", "")
    example = layout.read(reading, *layout.columns)
    unused = [name for name, value in fields.items() if name not in KNOWN_COLUMNS or not is_empty(value)]
    notes.ignore("Ignored columns", unused)
    for name in filter(KNOWN_COLUMNS.__contains__, unused):
        notes.count(f"Rows whose column {name!r} is left out, since they are read from others", row.where)
    return example
