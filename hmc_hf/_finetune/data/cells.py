"""The values in a row, as text, lists and objects, however its file spells them."""

import ast
import contextlib
import json
import math
import warnings
from typing import Any

from hmc_hf._finetune.data.rows import RowError

#: Python's parser takes a kilobyte for each value, so a cell with more of these must be JSON.
PUNCTUATION_LIMIT = 100_000


def is_empty(value: object) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value in (None, [], {}) or (isinstance(value, float) and math.isnan(value))  # NaN: pandas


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


def as_text(value: object, what: str) -> str:
    if isinstance(value, str):
        return value
    if is_empty(value):
        return ""
    if isinstance(value, int | float):
        return json.dumps(value)
    raise RowError(f"{what} must be text, but it is {value!r:.60}. Write it as a string.")


def parsed(text: str, what: str) -> Any:
    """A cell holds a structure as JSON or, if pandas wrote it, as Python."""
    try:
        return json.loads(text, strict=False)
    except ValueError as error:
        if sum(map(text.count, ",([{+-")) <= PUNCTUATION_LIMIT:
            failures = (ValueError, TypeError, SyntaxError, RecursionError, MemoryError)
            with contextlib.suppress(*failures), warnings.catch_warnings(action="ignore"):  # about escapes
                return ast.literal_eval(text.strip())
        raise RowError(f"{what} is not valid JSON ({error}): {text!r:.60}. Correct it.") from error


def decoded(value: object, what: str) -> Any:
    """Programs that pass data on often encode what was JSON already."""
    while isinstance(value, str):
        value = parsed(value, what) if value.strip() else None
    return value


def as_list(value: object, what: str) -> list[Any]:
    value = None if is_empty(value) else decoded(value, what)
    if not isinstance(value, list | tuple | dict | None):
        raise RowError(f"{what} must be a list, but it is {value!r:.60}. Correct it.")
    return [value] if isinstance(value, dict) else list(value or [])
