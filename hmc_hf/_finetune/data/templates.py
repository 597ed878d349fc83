"""A chat template, and a conversation in its terms."""

import datetime
import json
import re
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

from hmc_hf._finetune.data.layouts import Chat
from hmc_hf._finetune.data.messages import Message
from hmc_hf._finetune.data.rows import DataError, Notes, RowError, printable, size_of
from hmc_hf._finetune.data.sandbox import Overrun, Program, Span
from hmc_hf._finetune.data.text_files import open_text

ROLES = ("system", "user", "assistant", "tool")
#: What a role stands for in a template that does not name it.
OTHER_ROLES = {"developer": "system", "ipython": "tool"}
#: transformers fills the first two from any of them.
REASONING = ("reasoning_content", "thinking", "reasoning")
OTHER_TEMPLATE = "give another template with --chat-template"
#: In characters. The longest in use have a tenth of it.
TEMPLATE_LIMIT = 250_000


def compiled(source: str, name: str, today: datetime.date) -> Program:
    if len(source) > TEMPLATE_LIMIT:
        raise DataError(f"{name} is over the limit of {TEMPLATE_LIMIT:,} characters: {OTHER_TEMPLATE}.")
    try:
        return Program(source, today)
    except Exception as error:  # Jinja's parser, and Python's for the code that it makes
        line = f"line {error.lineno}: " if hasattr(error, "source") and hasattr(error, "lineno") else ""
        raise DataError(
            f"{name} is not valid Jinja ({line}{printable(str(error)[:200])}). "
            f"Correct it, or {OTHER_TEMPLATE}."
        ) from error


def read_template(path: Path) -> str:
    with open_text(path) as file:
        source = file.read(TEMPLATE_LIMIT + 1)
    if re.search("[\0\udc80-\udcff]", source):
        raise DataError(f"{path} is not UTF-8 text. Save the chat template as UTF-8.")
    if re.match(r'\s*\{\s*"', source):
        raise DataError(f"{path} is JSON. Save the text of its chat template as a file of its own.")
    compiled(source, f"the chat template {path}", datetime.date.today())
    if "messages" not in source:
        raise DataError(f"{path} is no chat template, since it never reads `messages`. Name a Jinja file.")
    return source


def with_reasoning(message: Message) -> Message:
    reasoning = next((message[key] for key in REASONING if key in message), None)
    return message if reasoning is None else {"thinking": reasoning, **message, REASONING[0]: reasoning}


class Template:
    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, source: str, name: str, today: datetime.date, notes: Notes
    ) -> None:
        self.name, self.notes = name, notes
        self.program = compiled(source, name, today)
        self.variables = {**tokenizer.special_tokens_map, "documents": None}
        self.words = set(re.findall(r"\w+", source))
        self.quoted = {word for _, word in re.findall(r"""(['"])(?=([^'"]*)\1)""", source)}
        #: Of the row at hand. It sets how much the template may do, also on pieces of the row.
        self.row_size = 0
        if "strftime_now" in source:
            notes.say(f"The chat template's date is {today}")

    def run(
        self, messages: list[Message], tools: list[Any] | None, prompt: bool = False
    ) -> tuple[str, list[Span]]:
        """The text of `apply_chat_template`, and the places of the marks in it."""
        messages = list(map(with_reasoning, messages))
        variables = self.variables | {"messages": messages, "tools": tools, "add_generation_prompt": prompt}
        try:
            return self.program.run(variables, self.row_size)
        except Overrun as error:
            raise RowError(
                f"{self.name} {error} for this row, which is out of step with the row's size. "
                f"Split a very long conversation, or {OTHER_TEMPLATE}."
            ) from error
        except Exception as error:  # a template is a program, and may raise anything
            cause = printable(str(error)[:400]) or type(error).__name__
            raise RowError(
                f"{self.name} fails on this row ({cause}). Correct it, or {OTHER_TEMPLATE}."
            ) from error

    def render(self, messages: list[Message], tools: list[Any] | None = None, *, prompt: bool = False) -> str:
        return self.run(messages, tools, prompt)[0]

    def adapt_roles(self, chat: Chat) -> None:
        for message in chat.messages:
            if (role := message["role"]) in ROLES or role in self.quoted:
                continue
            if role not in OTHER_ROLES:
                raise RowError(f"the role {role!r:.40} is unknown. Use one of {', '.join(ROLES)}.")
            message["role"] = OTHER_ROLES[role]
            self.notes.say(
                f"Took the role {role!r} for {message['role']!r}, since the chat template lacks it"
            )

    def adapt(self, chat: Chat) -> tuple[str, list[Span]]:
        """Puts the messages in this template's terms, and runs it on them."""
        self.row_size = size_of([chat.messages, chat.tools])
        self.adapt_roles(chat)
        functions = [call["function"] for message in chat.messages for call in message.get("tool_calls", ())]
        try:
            return self.run(chat.messages, chat.tools)
        except RowError as error:
            if not functions or not isinstance(error.__cause__, TypeError):
                raise
        # Most templates take a call's arguments as an object, but DeepSeek's add them to a string.
        for function in functions:
            if not isinstance(function["arguments"], str):
                function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False, default=str)
        return self.run(chat.messages, chat.tools)
