"""The ways to write a conversation, brought to the one that chat templates take."""

import json
import re
from typing import Any

from hmc_hf._finetune.data.cells import as_list, as_text, decoded, folded, is_empty
from hmc_hf._finetune.data.loss_flags import take_flag
from hmc_hf._finetune.data.other_jobs import MEDIA, MEDIA_COLUMNS
from hmc_hf._finetune.data.rows import RowError
from hmc_hf._finetune.data.tools import tool_call

Message = dict[str, Any]

ROLES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bot": "assistant",
    "model": "assistant",
    "ai": "assistant",
    "function": "tool",
    "function_response": "tool",
    "observation": "tool",
    "tool_response": "tool",
}
KEYS = {"from": "role", "value": "content"}
TEXT_PARTS = ("text", "input_text", "output_text")
#: Where a part has its text: OpenAI's key, torchtune's and LLaMA-Factory's.
TEXT_KEYS = ("text", "content", "value")


def holds_messages(value: object) -> bool:
    if isinstance(value, str):
        return bool(
            re.match(r"""(?is)\s*\[\s*\{(?=.*["'](role|from)["'])\s*["'](role|from|content)["']""", value)
        )
    return isinstance(value, list) and bool(value)


def content_text(content: object, what: str) -> tuple[str, set[bool | None]]:
    """The text, and what its parts say about loss."""
    if not isinstance(content, list):
        return as_text(content, what), set()
    texts, flags = [], set()
    for part in content:
        fields = folded(part) if isinstance(part, dict) else {"text": part}
        kind = str(fields.get("type", "text")).lower()
        key = next(filter(fields.__contains__, TEXT_KEYS), None)
        if kind.removeprefix("input_") in MEDIA_COLUMNS:
            raise RowError(f"{what} has a part that is not text: {part!r:.60}. {MEDIA.advice}")
        if key is None or kind not in TEXT_PARTS:
            raise RowError(f"{what} has a part that is not text: {part!r:.60}. Remove the part.")
        texts.append(as_text(fields[key], what))
        flags.add(take_flag(fields, what))
    return "".join(texts), flags


def as_message(raw: object, what: str) -> Message:
    """Whatever the message says about its loss is under `loss`."""
    raw = decoded(raw, what) if isinstance(raw, str) and raw.startswith("{") else raw
    fields = folded(raw) if isinstance(raw, dict) else {}
    message = {KEYS.get(key, key): value for key, value in fields.items() if value is not None}
    if not is_empty(fields.get("content")) and fields.get("value") not in (None, fields["content"]):
        raise RowError(f'{what} has both "content" and "value". Remove one.')
    calls = as_list(message.pop("tool_calls", None) or message.pop("function_call", None), what)
    has_content = calls or "content" in fields or "value" in fields
    if not isinstance(message.get("role"), str) or not has_content:
        raise RowError(f'{what} is {raw!r:.80}. It needs "role" and "content", or "from" and "value".')
    for key in (key for key in MEDIA_COLUMNS if not is_empty(message.get(key))):
        raise RowError(f"{what} has {key!r}. {MEDIA.advice}")
    role, content = message["role"].strip().lower(), message.get("content")
    role = ROLES.get(role, role)
    if role in ("function_call", "tool_call"):
        role, content, calls = "assistant", "", [*calls, *as_list(content, what)]
    elif role == "tool" and isinstance(content, dict | list) and not is_parts(content):
        content = json.dumps(content, ensure_ascii=False, default=str)
    text, of_parts = content_text(content, f"the content of {what}")
    own = take_flag(message, what)
    flags = {own if flag is None else flag for flag in of_parts or [own]}
    if False in flags and len(flags) > 1:
        raise RowError(f"only some parts of {what} are to have loss. Give it to all of the message, or none.")
    message |= {"role": role, "content": text}
    if flags != {None}:
        message["loss"] = False not in flags
    if calls:
        message["tool_calls"] = [tool_call(call, what) for call in calls]
    return message


def is_parts(content: Any) -> bool:
    return bool(content) and all(
        isinstance(part, dict) and part.get("type") in TEXT_PARTS for part in content
    )


def as_messages(value: object, column: str) -> list[Message]:
    messages: list[Message] = []
    for number, raw in enumerate(as_list(value, repr(column)), 1):
        message = as_message(raw, f"message {number} of {column!r}")
        is_call = isinstance(raw, dict) and raw.get("role") == "tool_call"
        before = messages[-1] if messages else {}
        if is_call and before.get("role") == "assistant" and before.get("loss") == message.get("loss"):
            # ms-swift gives each call of one turn a message of its own.
            before.setdefault("tool_calls", []).extend(message.get("tool_calls", ()))
        else:
            messages.append(message)
    return messages
