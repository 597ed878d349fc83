"""Fine-tuning data: what comes out of a chat template, on real ones and on those with one habit."""

import functools
import importlib.util
import re
from pathlib import Path

import pytest
import tokenizers
import transformers

from hmc_hf._finetune.data import DataError, turns
from tests.chats import CHAT, END, FOOTER, HEADER, SYSTEM, Loaded, assistant, each, learned, user
from tests.tiny_tokenizer import CHAT_TEMPLATE, tiny_tokenizer

SCHEMA = {"type": "object", "properties": {"x": {"type": "string", "description": "P"}}, "required": ["x"]}
TOOLS = [
    {"type": "function", "function": {"name": one, "description": "D", "parameters": SCHEMA}} for one in "fg"
]
RESULT = {"role": "tool", "content": "T0", "tool_call_id": "call00001"}


def calls(*names, content="", **arguments):
    functions = ({"name": name, "arguments": arguments or {"x": "X0"}} for name in names)
    made = [{"id": "call00001", "type": "function", "function": function} for function in functions]
    return assistant(content, tool_calls=made)


@pytest.fixture
def load(tmp_path):
    return functools.partial(Loaded, tmp_path)


@functools.cache
def real_tokenizer(name):
    """Of bytes, and of the markers in one of TRL's templates."""
    if not (trl := importlib.util.find_spec("trl")):
        pytest.skip("needs TRL")
    if not (path := Path(trl.origin).parent / "chat_templates" / f"{name}.jinja").exists():
        pytest.skip(f"this TRL has no {path.name}")
    source, level = path.read_text(encoding="utf-8"), tokenizers.pre_tokenizers.ByteLevel
    alphabet = {one: number for number, one in enumerate(sorted(level.alphabet()))}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(alphabet, []))
    backend.pre_tokenizer, backend.decoder = level(add_prefix_space=False), tokenizers.decoders.ByteLevel()
    markers = (
        r"<[|\uff5c][\w\u2581]+[|\uff5c]?>|<\w+\|>|<\w+_of_turn>|</?think>|</?tool_call>|\[/?[A-Z_]{4,}\]"
    )
    backend.add_special_tokens(sorted(set(re.findall(markers, source))))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=source
    )


DEEPSEEK = "<\uff5cend\u2581of\u2581sentence\uff5c>"
#: What ends an earlier answer, a last answer and a call, if the template writes calls.
REAL = {
    "qwen3": (END, END, END),
    "qwen3_training": (END, END, END),
    "glm4moe": ("<|user|>", "<|user|>", "<|observation|>"),
    "glm4moe_training": ("<|user|>", "<|user|>", "<|observation|>"),
    "deepseekv3": (DEEPSEEK,) * 3,
    "gptoss": ("<|end|>", "<|return|>", "<|call|>"),
    "gemma3": ("<end_of_turn>", "<end_of_turn>", None),
    "gemma4": ("<turn|>", "<turn|>", "<|tool_response>"),
    "llama3_1": ("<|eot_id|>",) * 3,
    "olmo3_instruct": (END, "</s>", END),
    "cohere2": ("<|END_OF_TURN_TOKEN|>", "<|END_OF_TURN_TOKEN|>", None),
    "phi3": ("<|end|>", "<|end|>", None),
}


@pytest.mark.parametrize("name", REAL)
def test_real_templates(name, load, monkeypatch):
    tokenizer, (earlier, last, call) = real_tokenizer(name), REAL[name]
    steps = [calls("f"), RESULT] * 2 if call else []
    messages = [
        SYSTEM,
        user("Q0"),
        *steps,
        assistant("A1", reasoning="R"),
        user("Q0"),
        *steps,
        assistant("A2"),
    ]
    row = {"messages": messages, "tools": TOOLS if call else None}
    got = load(row, tokenizer=tokenizer)
    monkeypatch.setattr(turns, "EARLY_TURNS", 0)
    assert load(row, tokenizer=tokenizer).fingerprint == got.fingerprint
    if name == "deepseekv3":  # it takes arguments only as text
        steps[0]["tool_calls"][0]["function"]["arguments"] = '{"x": "X0"}'
    added = last * (name == "glm4moe")
    assert got.text == tokenizer.apply_chat_template(messages, row["tools"], tokenize=False) + added
    of_calls = [("X0", call)] * 2 if call else []
    for turn, (text, end) in zip(
        got.learned, [*of_calls, ("A1", earlier), *of_calls, ("A2", last)], strict=True
    ):
        assert text in turn and turn.rstrip().endswith(end) and "Q0" not in turn and "T0" not in turn
    # GPT-OSS also ends its reasoning with <|end|>, and must go on to the answer.
    assert got.stops == {earlier, last, call} - {None, "<|end|>" * (name == "gptoss")}
    assert ("cannot stop" in got.notes) == (name == "gptoss")
    assert ("leaves out reasoning: 1" in got.notes) == (name != "qwen3_training")


@pytest.mark.parametrize(
    ("messages", "lost"),
    [
        ([user("Q"), calls("f", "g")], "tool calls, here in message 2"),
        ([*CHAT[:3], SYSTEM, *CHAT[3:]], "system messages, here in message 4"),
    ],
)
def test_gpt_oss_writes_only_the_first(messages, lost, load):
    with pytest.raises(DataError, match=f"line 2: .* leaves out {lost}"):
        load(
            {"messages": [SYSTEM, user("Q"), calls("f")]},
            {"messages": messages},
            tokenizer=real_tokenizer("gptoss"),
        )


def changed(old, new):
    assert old in CHAT_TEMPLATE
    return tiny_tokenizer(CHAT_TEMPLATE.replace(old, new))


@pytest.mark.parametrize(
    ("old", "new", "lost"),
    [
        ("in messages", "in messages[-3:]", "system messages, here in message 1"),
        ("or []", "or [] if call.function.name == 'f'", "tool calls, here in message 6"),
        (
            "call.function | tojson",
            "call.function.name ~ call.function.arguments.x",
            "arguments of tool calls",
        ),
    ],
)
def test_a_lost_message_or_call_is_refused(old, new, lost, load):
    with pytest.raises(DataError, match=f"leaves out {lost}"):
        load({"messages": [*CHAT, calls("f", "g", x=1, y=[True])]}, tokenizer=changed(old, new))


@pytest.mark.parametrize(
    ("old", "new", "remark"),
    [
        ("(tools | tojson)", "(tools[0] | tojson)", "leaves out tools"),
        (
            "(tools | tojson)",
            "tools | map(attribute='function.name') | join",
            "leaves out parameters of tools",
        ),
        ("message.content", "message.content.split('</think>')[-1]", "leaves out reasoning"),
        ("message.content", "message.content[:40]", "shortens user messages"),
        ("message.content", "message.content.replace('QQ', 'Q')", "shortens user messages"),
        (
            "message.content",
            "('' if message.tool_calls else message.content)",
            "leaves out text beside tool calls",
        ),
    ],
)
def test_whatever_else_is_lost_is_counted(old, new, remark, load):
    messages = [user("Q" * 50), calls("f", content="C"), RESULT, assistant("<think>R</think>A")]
    rows = {"messages": CHAT}, *[{"messages": messages, "tools": TOOLS}] * 2
    assert re.search(f"{remark}: 2 .*line 2", load(*rows, tokenizer=changed(old, new)).notes)
    assert "Rows where" not in load(*rows).notes


def test_other_losses_are_counted(load):
    messages = [SYSTEM, user("caf\u00e9") | {"name": "Al"}, assistant(f"A{END}B")]
    tokenizer = changed("call.function | tojson", "call.function.name")
    got = load({"messages": messages, "system": "S2"}, {"messages": CHAT, "system": "S"}, tokenizer=tokenizer)
    for remark in ("from others: 1", "ignores: 'name'", "has no token for: 1", "generation stops: 1"):
        assert remark in got.notes


CALLS = "{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}"
MARKED = (
    "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}{% endgeneration %}"
    "{% else %}{{ m.content }}{% endif %}"
)


@pytest.mark.parametrize(
    ("template", "remark"),
    [
        (each(HEADER + MARKED + CALLS + FOOTER), "goes on past the marks"),
        (each(HEADER + CALLS + MARKED + FOOTER), "goes on past the marks"),
        (
            each(HEADER + "{% if m.content %}" + MARKED + "{% endif %}" + CALLS + FOOTER),
            "goes on past the marks",
        ),
        (
            "{% macro say(m) %}" + HEADER + MARKED + CALLS + FOOTER + "{% endmacro %}" + each("{{ say(m) }}"),
            "are unused",
        ),
    ],
    ids=["calls after", "calls before", "no mark", "in a macro"],
)
def test_marks_that_miss_the_end_of_a_turn(template, remark, load):
    got = load(
        {"messages": [user("Q"), calls("f"), RESULT, assistant("A")]}, tokenizer=tiny_tokenizer(template)
    )
    assert got.learned == ['{"name": "f", "arguments": {"x": "X0"}}' + END, "A" + END]
    assert remark in got.notes and got.stops == {END}


def test_marks_serve_where_turns_cannot_be_found(load):
    tokenizer = tiny_tokenizer(each(HEADER + "{{ loop.length }}" + MARKED + FOOTER))
    assert load({"messages": CHAT}, tokenizer=tokenizer).learned == ["A1" + END, "A2" + END]


def test_marks_that_skip_or_take_in_a_part_are_counted(load):
    body = "{{ m.reasoning_content }}{% generation %}{{ m.content }}" + FOOTER + "{% endgeneration %}"
    got = load(
        {"messages": [user("Q"), assistant("A", reasoning="R")]},
        tokenizer=tiny_tokenizer(each(HEADER + body)),
    )
    assert "user messages inside the" in got.notes and "reasoning before the" in got.notes
    tokenizer = tiny_tokenizer(each(HEADER + CALLS + body))
    assert "tool calls before the" in load({"messages": [user("Q"), calls("f")]}, tokenizer=tokenizer).notes


def test_an_end_of_turn_that_is_not_one_token(load):
    tokenizer = tiny_tokenizer(each("[{{ m.role }}]{{ m.content }}<|eot|>", "[assistant]"))
    got = load({"messages": CHAT}, {"messages": [user("Q"), assistant("A")]}, tokenizer=tokenizer)
    assert got.learned == ["A1<|eot|>", "A2<|eot|></s>"] and got.stops == {"</s>"}
    assert learned(tokenizer, got.rows[1]["labels"]) == ["A<|eot|></s>"]
    assert "'<|eot|>' is not one token of this tokenizer: 2" in got.notes
    assert "end in ordinary text, on which generation cannot stop: 1" in got.notes


def test_an_answer_that_brings_its_own_end_gets_no_other(load):
    tokenizer, messages = tiny_tokenizer(each(HEADER + "{{ m.content }}")), [user("Q"), assistant("A" + END)]
    got = load({"messages": messages}, tokenizer=tokenizer, stop_ids=[tokenizer.convert_tokens_to_ids(END)])
    assert got.learned == ["A" + END] and END in got.stops
