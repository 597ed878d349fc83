"""Which columns make an example, and how."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from hmc_hf._finetune.data.messages import (
    Message,
    as_list,
    as_messages,
    as_text,
    folded,
    holds_messages,
    is_empty,
)
from hmc_hf._finetune.data.rows import Notes, Row, RowError, listed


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
        has_system = any(message["role"] == "system" for message in context + rest)
        if not has_system and (system := self.text("system")).strip():
            context = [{"role": "system", "content": system}, *context]
        messages, trained = context + rest, []
        for index, message in enumerate(messages):
            weight = message.pop("weight", 1)
            if weight not in (0, 1):
                raise RowError(f"a message has the weight {weight!r:.20}. Use 1 for loss and 0 for none.")
            if message["role"] != "assistant" or index < len(context):
                continue
            if not weight:
                self.notes.count("Assistant turns without loss, since their weight is 0", self.where)
            elif is_empty(message["content"]) and "tool_calls" not in message:
                self.notes.count("Assistant turns without loss, since they are empty", self.where)
            else:
                trained.append(index)
        return Chat(messages, trained, as_list(self.fields.pop("tools", None), "'tools'") or None)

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
KNOWN_COLUMNS = {"context", "history", "system", "tools"}.union(*(layout.columns for layout in LAYOUTS))
EXPECTED = "Use the columns messages; conversations; prompt and completion; instruction and output; or text."


def layouts_of(columns: Collection[str]) -> list[Layout]:
    return [layout for layout in LAYOUTS if all(column in columns for column in layout.columns)]


def read_example(row: Row, notes: Notes, has_template: bool) -> Plain | Chat:
    if not isinstance(row.fields, dict):
        raise RowError(f'a row must be an object such as {{"text": ...}}, but this is {row.fields!r:.60}.')
    reading = Reading(row, notes, has_template)
    fields = reading.fields
    if not (fitting := layouts_of(fields)):
        raise RowError(f"the row has {listed(list(map(repr, fields))) or 'no columns'}. {EXPECTED}")
    # A table that mixes layouts has the columns of all of them in every row.
    filled = (one for one in fitting if not all(is_empty(fields[column]) for column in one.columns))
    layout = next(filled, fitting[0])
    notes.count(f"Rows read as {layout.name}, from {' and '.join(layout.columns)}", row.where)
    example = layout.read(reading, *layout.columns)
    unused = [name for name, value in fields.items() if name not in KNOWN_COLUMNS or not is_empty(value)]
    notes.ignore("Ignored columns", unused)
    return example
