"""The ways to write a conversation, brought to the one that chat templates take."""

import ast
import json
import math
import re
import warnings
from typing import Any

from hmc_hf._finetune.data.rows import RowError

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
}
KEYS = {"from": "role", "value": "content"}
TEXT_PARTS = ("text", "input_text", "output_text")


def is_empty(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or value == [] or (isinstance(value, float) and math.isnan(value))  # NaN: pandas


def column_name(name: str) -> str:
    return name.strip().lower()


def folded(fields: dict[str, Any]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in fields.items():
        name = column_name(str(key))
        if name in result and not is_empty(result[name]) and not is_empty(value):
            raise RowError(f"{name!r} comes twice, in different letter case or spacing. Remove one.")
        if is_empty(result.get(name)):
            result[name] = value
    return result


def as_text(value: Any, what: str) -> str:
    if isinstance(value, str):
        return value
    if is_empty(value):
        return ""
    if isinstance(value, int | float):
        return json.dumps(value)
    raise RowError(f"{what} must be text, but it is {value!r:.60}. Write it as a string.")


def decoded(value: Any, what: str) -> Any:
    """A cell holds a structure as JSON or, if pandas wrote it, as Python."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value, strict=False)
    except (ValueError, RecursionError) as error:
        try:
            with warnings.catch_warnings(action="ignore"):  # about escapes
                return ast.literal_eval(value.strip())
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            raise RowError(f"{what} is not valid JSON ({error}): {value!r:.60}. Correct it.") from error


def as_list(value: Any, what: str) -> list[Any]:
    value = None if is_empty(value) else decoded(value, what)
    if not isinstance(value, list | tuple | dict | None):
        raise RowError(f"{what} must be a list, but it is {value!r:.60}. Correct it.")
    return [value] if isinstance(value, dict) else list(value or [])


def holds_messages(value: Any) -> bool:
    if isinstance(value, str):
        return bool(
            re.match(r"""(?is)\s*\[\s*\{(?=.*["'](role|from)["'])\s*["'](role|from|content)["']""", value)
        )
    return isinstance(value, list) and bool(value)


def content_text(content: Any, what: str) -> str:
    if not isinstance(content, list):
        return as_text(content, what)
    texts = []
    for part in content:
        fields = folded(part) if isinstance(part, dict) else {"text": part}
        if "text" not in fields or str(fields.get("type", "text")).lower() not in TEXT_PARTS:
            raise RowError(f"{what} has a part that is not text: {part!r:.60}. Remove the part.")
        texts.append(as_text(fields["text"], what))
    return "".join(texts)


def tool_call(call: Any, what: str) -> dict[str, Any]:
    call = folded(call) if isinstance(call, dict) else {}
    outer, function = (call, call["function"]) if "function" in call else ({}, call)
    function = folded(function) if isinstance(function, dict) else {}
    if not isinstance(function.get("name"), str):
        raise RowError(f'{what} has a tool call with no name. Write {{"name": ..., "arguments": ...}}.')
    arguments = function.get("arguments", function.get("parameters"))
    arguments = {} if is_empty(arguments) else decoded(arguments, f"a tool call's arguments in {what}")
    identifier = {"id": call["id"]} if "id" in call else {}
    return {
        **outer,
        **identifier,
        "type": "function",
        "function": {"name": function["name"], "arguments": arguments},
    }


def as_message(raw: Any, what: str) -> Message:
    raw = decoded(raw, what) if isinstance(raw, str) and raw.startswith("{") else raw
    fields = folded(raw) if isinstance(raw, dict) else {}
    message = {KEYS.get(key, key): value for key, value in fields.items() if value is not None}
    calls = as_list(message.pop("tool_calls", None) or message.pop("function_call", None), what)
    has_content = calls or "content" in fields or "value" in fields
    if not isinstance(message.get("role"), str) or not has_content:
        raise RowError(f'{what} is {raw!r:.80}. It needs "role" and "content", or "from" and "value".')
    role, content = message["role"].strip().lower(), message.get("content")
    role = ROLES.get(role, role)
    if role == "function_call":
        role, content, calls = "assistant", "", as_list(content, what)
    elif role == "tool" and isinstance(content, dict | list) and not is_parts(content):
        content = json.dumps(content, ensure_ascii=False, default=str)
    message |= {"role": role, "content": content_text(content, f"the content of {what}")}
    if calls:
        message["tool_calls"] = [tool_call(call, what) for call in calls]
    return message


def is_parts(content: Any) -> bool:
    return bool(content) and all(
        isinstance(part, dict) and part.get("type") in TEXT_PARTS for part in content
    )


def as_messages(value: Any, column: str) -> list[Message]:
    raws = as_list(value, repr(column))
    return [as_message(raw, f"message {number} of {column!r}") for number, raw in enumerate(raws, 1)]
