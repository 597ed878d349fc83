"""Tools and their calls, brought to the form in which a server hands them to a chat template."""

from typing import Any

from hmc_hf._finetune.data.cells import as_list, decoded, folded, is_empty
from hmc_hf._finetune.data.rows import RowError, listed

#: The keys of OpenAI, Llama, LangChain and Anthropic.
ARGUMENTS = ("arguments", "parameters", "args", "input")
CALL_KEYS = {"name", "id", "call_id", "type", "index", *ARGUMENTS}


def as_object(value: object, what: str) -> dict[str, Any]:
    value = decoded(value, what) if isinstance(value, str) and value.lstrip()[:1] in ("{", '"') else value
    return value if isinstance(value, dict) else {}


def tool_call(call: object, what: str) -> dict[str, Any]:
    call = folded(as_object(call, f"a tool call in {what}"))
    outer, function = (call, call["function"]) if "function" in call else ({}, call)
    function = folded(as_object(function, f"a tool call in {what}"))
    if not isinstance(function.get("name"), str):
        raise RowError(f'{what} has a tool call with no name. Write {{"name": ..., "arguments": ...}}.')
    given = next(
        (one[key] for one in (function, outer) for key in ARGUMENTS if not is_empty(one.get(key))), None
    )
    if given is None and (others := [key for key in function if key not in CALL_KEYS and function[key]]):
        raise RowError(
            f'{what} has a tool call with {listed(list(map(repr, others)))}. Put them in "arguments".'
        )
    arguments = decoded(given, f"a tool call's arguments in {what}")
    if not isinstance(arguments, dict | list | None):
        raise RowError(f"a tool call's arguments in {what} are {arguments!r:.60}. Write them as an object.")
    identifier = {"id": call["id"]} if "id" in call else {}
    return {
        **outer,
        **identifier,
        "type": "function",
        "function": {"name": function["name"], "arguments": arguments or {}},
    }


def as_tool(raw: object, what: str) -> dict[str, Any]:
    tool = as_object(raw, what)
    if "function" not in tool and "name" not in tool and tool.get("type") not in (None, "function"):
        return tool  # one that is built into a server, such as {"type": "code_interpreter"}
    if "function" in tool:
        outer, function = tool, as_object(tool["function"], what)
    else:
        outer, function = {}, {key: value for key, value in tool.items() if key != "type"}
    if not isinstance(function.get("name"), str):
        raise RowError(f'{what} has no name: {raw!r:.60}. Write {{"name": ..., "parameters": ...}}.')
    if "parameters" not in function:  # the names of Anthropic and MCP
        function = {
            "parameters" if key in ("input_schema", "inputSchema") else key: value
            for key, value in function.items()
        }
    if isinstance(function.get("parameters"), str):
        function = function | {"parameters": decoded(function["parameters"], f"'parameters' of {what}") or {}}
    return (outer if "type" in outer else {"type": "function", **outer}) | {"function": function}


def as_tools(value: object, column: str) -> list[dict[str, Any]]:
    return [
        as_tool(raw, f"tool {number} of {column}") for number, raw in enumerate(as_list(value, column), 1)
    ]
