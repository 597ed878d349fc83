"""A tokenizer's chat template, and whether it can say what a conversation holds."""

import datetime
import json
import re
from typing import Any

from transformers.utils.chat_template_utils import render_jinja_template

from hmc_hf._finetune.data.layouts import Chat
from hmc_hf._finetune.data.messages import Message
from hmc_hf._finetune.data.rows import Notes, RowError

Span = tuple[int, int]

ROLES = ("system", "user", "assistant", "tool")
#: transformers fills the first two from any of them.
REASONING = ("reasoning_content", "thinking", "reasoning")
OTHER_TEMPLATE = "give another template with --chat-template"


def with_date(source: str, today: datetime.date) -> str:
    """Hides `strftime_now` behind a macro, since transformers lets no function into a template."""
    directives = sorted(set(re.findall(r"%-?[aAbBcdDeFHIjmMpSTuwxXyYzZ]", source)))
    filled = "".join(f".replace('{one}', {json.dumps(today.strftime(one))})" for one in directives)
    return "{% macro strftime_now(format) %}{{ format" + filled + " }}{% endmacro %}\n" + source


class Template:
    def __init__(self, tokenizer: Any, source: str, today: datetime.date, notes: Notes) -> None:
        self.source, self.notes = source, notes
        self.variables = tokenizer.special_tokens_map
        self.has_marks = bool(re.search(r"\{%[-+]?\s*generation\s*[-+]?%\}", source))
        self.checked: set[str] = set()
        if "strftime_now" in source:
            self.source = with_date(source, today)
            notes.say(f"The chat template's date is {today}")
        self.keys = {"role", "content", *re.findall(r"\w+", source)}
        if not self.keys.isdisjoint(REASONING[:2]):
            self.keys.update(REASONING)

    def run(
        self, messages: list[Message], tools: list[Any] | None, **options: bool
    ) -> tuple[str, list[Span]]:
        """What `apply_chat_template` calls. It also gives the places of the marks, in characters."""
        try:
            texts, spans = render_jinja_template(
                [messages], tools=tools, chat_template=self.source, **options, **self.variables
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise RowError(
                f"the chat template fails on this row ({error}). Correct it, or {OTHER_TEMPLATE}."
            ) from error
        return texts[0], spans[0] if spans else []

    def render(self, messages: list[Message], tools: list[Any] | None = None, *, prompt: bool = False) -> str:
        return self.run(messages, tools, add_generation_prompt=prompt)[0]

    def names(self, word: str) -> bool:
        return f"'{word}'" in self.source or f'"{word}"' in self.source

    def adapt(self, chat: Chat) -> None:
        """Puts the messages in this template's terms, and refuses or reports what it would leave out."""
        for message in chat.messages:
            role = message["role"]
            if role == "developer" and not self.names(role):
                self.notes.say("Took the role 'developer' for 'system', since the chat template lacks it")
                message["role"] = "system"
            elif role not in ROLES and not self.names(role):
                raise RowError(f"the role {role!r:.40} is unknown. Use one of {', '.join(ROLES)}.")
            self.notes.ignore("Keys of messages that the chat template ignores", message.keys() - self.keys)
        self.adapt_arguments(chat)
        for index, message in enumerate(chat.messages):
            self.require(chat, index, f"{message['role']} messages", {"content": message["content"] + "?"})
            if calls := message.get("tool_calls"):
                renamed = [call | {"function": call["function"] | {"name": "?"}} for call in calls]
                self.require(chat, index, "tool calls", {"tool_calls": renamed})
        if chat.tools and "tools" not in self.keys:
            self.notes.say("The chat template ignores the column 'tools'")

    def adapt_arguments(self, chat: Chat) -> None:
        """Most templates take a call's arguments as an object, but DeepSeek's add them to a string."""
        functions = [call["function"] for message in chat.messages for call in message.get("tool_calls", ())]
        if not functions:
            return
        try:
            self.render(chat.messages, chat.tools)
        except RowError as error:
            if not isinstance(error.__cause__, TypeError):
                raise
            for function in functions:
                function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False, default=str)

    def require(self, chat: Chat, index: int, what: str, change: Message) -> None:
        """Shows, once for each kind of thing, that the text depends on it."""
        if what in self.checked or ("content" in change and "tool_calls" in chat.messages[index]):
            return
        changed = [*chat.messages[:index], chat.messages[index] | change, *chat.messages[index + 1 :]]
        if self.render(changed, chat.tools) == self.render(chat.messages, chat.tools):
            raise RowError(
                f"the chat template leaves out {what}. Write them as the text of a user's or an assistant's "
                f"message, or {OTHER_TEMPLATE}."
            )
        self.checked.add(what)
