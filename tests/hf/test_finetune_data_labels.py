"""Fine-tuning data: columns, chat templates, and where the loss falls."""

import datetime
import functools
import json

import pytest
import tokenizers
import transformers
from hypothesis import given
from hypothesis import strategies as st

from hmc_hf._finetune.data import DataError
from tests.chats import CHAT, END, FOOTER, HEADER, SYSTEM, Loaded, assistant, each, user
from tests.tiny_tokenizer import CHAT_TEMPLATE, tiny_tokenizer

CALL = {"name": "add", "arguments": {"a": 1}}
TOOLS = [{"type": "function", "function": {"name": "add"}}]


@pytest.fixture
def load(tmp_path):
    return functools.partial(Loaded, tmp_path)


DROPS_REASONING = each(
    HEADER + "{% if m.role == 'assistant' and 'user' not in messages[loop.index:] | map(attribute='role') %}"
    "<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}" + FOOTER
)
#: Each has a habit of some real template, and the text that should have loss for `CHAT`.
TEMPLATES = {
    "chatml": (CHAT_TEMPLATE, ["A1" + END, "A2" + END]),
    "drops reasoning": (DROPS_REASONING, ["A1" + END, "<think></think>A2" + END]),
    "prompts to think": (
        each(HEADER + "{{ m.content }}" + FOOTER, "<|im_start|>assistant\n<think>"),
        ["A1" + END, "A2" + END],
    ),
    "never prompts": (each(HEADER + "{{ m.content }}" + FOOTER, ""), ["A1" + END, "A2" + END]),
    "ends with EOS": (each(HEADER + "{{ m.content }}" + FOOTER, last="</s>"), ["A1" + END, "A2" + END]),
    "closes twice": (each(HEADER + "{{ m.content }}</s>" + FOOTER), ["A1</s>" + END, "A2</s>" + END]),
    "closes the last turn otherwise": (
        each(HEADER + "{{ m.content + ('</s>' if loop.last and m.role == 'assistant' else '<|im_end|>') }}"),
        ["A1" + END, "A2</s>"],
    ),
    "never closes": (each(HEADER + "{{ m.content }}"), ["A1<|im_start|>", "A2<|im_start|>"]),
    "moves the system prompt": (
        "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}["
        "{{ messages[0].content if loop.revindex <= 2 }}{{ m.content | trim }}]"
        "{% else %}{{ m.content }}</s>{% endif %}{% endfor %}",
        ["A1</s>", "A2</s>"],
    ),
    "has marks": (
        each(
            HEADER + "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}{% endgeneration %}"
            "{% else %}{{ m.content }}{% endif %}" + FOOTER
        ),
        ["A1" + END, "A2" + END],
    ),
}


@pytest.mark.parametrize("name", TEMPLATES)
def test_loss_falls_on_the_assistants_turns(name, load):
    template, want = TEMPLATES[name]
    tokenizer = tiny_tokenizer(template)
    got = load({"messages": CHAT}, tokenizer=tokenizer)
    added = "<|im_start|>" * (name == "never closes")
    assert got.text == tokenizer.apply_chat_template(CHAT, tokenize=False) + added and got.learned == want
    assert ("no token that ends a last turn" in got.notes) == bool(added) and "cannot stop" not in got.notes
    assert got.stops == {turn[turn.rindex("<") :] for turn in want}
    split = load({"prompt": CHAT[:4], "completion": CHAT[4:]}, tokenizer=tokenizer)
    assert split.ids == got.ids and split.learned == want[1:]


@given(
    st.lists(
        st.tuples(
            st.sampled_from(["user", "assistant", "tool"]),
            st.lists(st.sampled_from(["a", " ", "\n", END, "<|im_start|>assistant\n"])).map("".join),
        ),
        max_size=6,
    ),
    st.sampled_from(["chatml", "prompts to think", "never prompts", "ends with EOS"]),
)
def test_any_order_of_turns_and_any_content(load, turns, name):
    messages = [{"role": role, "content": text} for role, text in [*turns, ("assistant", "<b>")]]
    answers = [one["content"] for one in messages if one["role"] == "assistant" and one["content"].strip()]
    got = load({"messages": messages}, tokenizer=tiny_tokenizer(TEMPLATES[name][0]))
    assert got.learned == [answer + END for answer in answers]


def test_reasoning_that_a_later_request_drops(load):
    step = [assistant("call", reasoning_content="R1"), {"role": "tool", "content": "T"}, assistant("A1")]
    messages = [user("Q1"), *step, user("Q2"), assistant("A2", reasoning="R2")]
    got = load({"messages": messages}, tokenizer=tiny_tokenizer(DROPS_REASONING))
    assert got.learned == ["call" + END, "A1" + END, "<think>R2</think>A2" + END]
    assert "ignores" not in got.notes


@pytest.mark.parametrize("name", ["chatml", "has marks"])
def test_the_date_is_pinned(name, load):
    template, want = TEMPLATES[name]
    tokenizer = tiny_tokenizer("{{ strftime_now('%B %d, %Y') if strftime_now is defined }}" + template)
    got = load({"messages": CHAT}, tokenizer=tokenizer, today=datetime.date(2001, 2, 3))
    assert got.text.startswith("February 03, 2001<|im_start|>") and got.learned == want
    assert "date is 2001-02-03" in got.notes


def sharegpt(*turns):
    return [{"from": role, "value": value} for role, value in turns]


@pytest.mark.parametrize(
    "row",
    [
        {"Messages": [{"Role": one["role"].upper(), "CONTENT": one["content"]} for one in CHAT]},
        {"messages": json.dumps(CHAT)},
        {"messages": repr(CHAT)},
        {"messages": CHAT[1:], "system": "S", "text": "rendered", "tools": ""},
        {"messages": [SYSTEM | {"role": "developer"}, *CHAT[1:]]},
        {"messages": [*CHAT[:4], assistant([{"type": "text", "text": "A"}, "2"], tool_calls=None)]},
        {"conversations": sharegpt(("system", "S"), ("Human", "Q1"), ("GPT", "A1")) + CHAT[3:]},
        {"system": "S", "history": [["Q1", "A1"]], "instruction": "Q2", "input": None, "output": "A2"},
        {"messages": "", "conversations": CHAT},
        {"messages": CHAT, "functions": ["def f(): pass"]},
    ],
)
def test_every_way_to_write_a_conversation(row, load):
    assert load(row).fingerprint == load({"messages": CHAT}).fingerprint


@pytest.mark.parametrize(
    "row",
    [
        {"instruction": "Add", "input": "1 2", "output": 3},
        {"instruction": "Add", "context": "1 2", "response": "3"},
        {"question": "Add\n\n1 2", "answer": "3"},
        {"prompt": json.dumps([user("Add\n\n1 2")]), "completion": "3"},
    ],
)
def test_instructions_go_through_the_template(row, load):
    assert load(row).fingerprint == load({"messages": [user("Add\n\n1 2"), assistant("3")]}).fingerprint


def test_a_base_model_takes_instructions_but_no_conversation(load):
    got = load({"instruction": "Q", "output": "A"}, tokenizer=tiny_tokenizer(None))
    assert got.text == "### Instruction:\nQ\n\n### Response:\nA</s>" and got.learned == ["A</s>"]
    assert "no chat template" in got.notes
    with pytest.raises(DataError, match=r"line 1: .* no chat template .* --chat-template"):
        load({"messages": CHAT}, tokenizer=tiny_tokenizer(None))


@pytest.mark.parametrize(
    "flag",
    [
        {"weight": 0.0},
        {"loss": False},
        {"Loss": "false", "weight": 0},
        {"loss_scale": "0.00E+00"},
        {"loss_weight": 0.0},
        {"train": False},
        {"training": False, "train_detail": None},
        {"masked": True},
        {"step_loss_mask": 0},
        {"content": [{"type": "text", "content": "A1", "train": False}]},
    ],
    ids=str,
)
def test_every_way_to_take_loss_from_a_turn(flag, load):
    last = CHAT[4] | {"loss": True, "masked": False}
    got = load({"messages": [*CHAT[:2], CHAT[2] | flag, CHAT[3] | {"train": True}, last]})
    assert got.ids == load({"messages": CHAT}).ids and got.learned == ["A2" + END]
    assert "weight is 0: 1" in got.notes and "are no answer and have none: 1" in got.notes
    assert "ignores" not in got.notes


def test_a_column_takes_loss_from_a_row(load):
    got = load({"text": "bad", "weight": 0}, {"text": "good", "weight": 1})
    assert got.text == "good</s>" and "their column 'weight' says so: 1" in got.notes


ARGUMENTS = json.dumps(CALL["arguments"])
SCHEMA = {"name": "add", "parameters": {"type": "object"}}


@pytest.mark.parametrize(
    ("call", "tools"),
    [
        (CALL | {"arguments": json.dumps(ARGUMENTS)}, {"tools": json.dumps([SCHEMA])}),
        (json.dumps({"function": json.dumps(CALL)}), {"tools": json.dumps(json.dumps([SCHEMA]))}),
        ({"name": "add", "args": {"a": 1}}, {"tools": [json.dumps({"type": "function", **SCHEMA})]}),
        (
            {"name": "add", "input": {"a": 1}},
            {"tools": [{"name": "add", "input_schema": {"type": "object"}}]},
        ),
        ({"function": {"name": "add"}, "arguments": ARGUMENTS}, {"functions": [SCHEMA]}),
        (CALL, {"tools": [{"function": SCHEMA | {"parameters": json.dumps(SCHEMA["parameters"])}}]}),
    ],
)
def test_every_way_to_write_tools_gives_what_a_server_sends(call, tools, load):
    sent = [user("Q"), assistant("", tool_calls=[{"type": "function", "function": CALL}])]
    want = tiny_tokenizer().apply_chat_template(sent, [{"type": "function", "function": SCHEMA}])
    assert (
        load({"messages": [user("Q"), assistant(None, tool_calls=[call])], **tools}).ids == want["input_ids"]
    )


def test_calls_in_messages_of_their_own_make_one_turn(load):
    call = {"role": "tool_call", "content": json.dumps(CALL)}
    got = load(
        {"messages": [user("Q"), assistant("A"), call, call, {"role": "tool_response", "content": "T"}]}
    )
    assert got.learned == ["A" + 2 * json.dumps(CALL) + END] and got.text.endswith(f"tool\nT{END}\n")


def test_tool_calls(load):
    call = assistant(None, tool_calls=[{"type": "function", "function": CALL | {"arguments": '{"a":1}'}}])
    row = {
        "messages": [user("Q"), call, {"role": "tool", "content": {"b": 2}}, assistant("A")],
        "tools": TOOLS,
    }
    got = load(row)
    assert got.learned == [json.dumps(CALL) + END, "A" + END] and json.dumps(TOOLS) in got.text
    turns = ("human", "Q"), ("function_call", json.dumps(CALL)), ("observation", '{"b": 2}'), ("gpt", "A")
    assert load({"conversations": sharegpt(*turns), "tools": json.dumps(TOOLS)}).ids == got.ids
    adds_strings = CHAT_TEMPLATE.replace(
        "call.function | tojson", "call.function.name + call.function.arguments"
    )
    assert load(row, tokenizer=tiny_tokenizer(adds_strings)).learned[0] == 'add{"a": 1}' + END


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (TEMPLATES["never prompts"][0], "leaves out tool calls"),
        (
            CHAT_TEMPLATE.replace("in messages", "in messages if message.role != 'system'"),
            "leaves out system",
        ),
        ("{{ raise_exception('roles must alternate') }}", r"fails on this row \(roles must alternate"),
        (
            CHAT_TEMPLATE.replace("message.content", "message.content ~ loop.length"),
            "message 3 cannot be found",
        ),
    ],
    ids=["calls", "system", "raises", "unstable"],
)
def test_a_template_that_cannot_serve_is_refused(template, message, load):
    row = {"messages": [*CHAT, assistant("", tool_calls=[CALL])]}
    with pytest.raises(DataError, match=f"line 1: .*{message}.*--chat-template"):
        load(row, tokenizer=tiny_tokenizer(template))


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        ([user("Q"), {"role": "asistant", "content": "A"}], "the role 'asistant' is unknown"),
        ([user("Q"), {"role": "assistant"}], "message 2 of 'messages' is .* It needs"),
        (["Q", "A"], "message 1 of 'messages' is 'Q'"),
        ([user([{"type": "image"}])], "the content of message 1 .* not text"),
        ([assistant("A", weight=0.5)], "a message has the weight 0.5"),
        ([assistant("A", weight=1, loss=False)], "'weight' and 'loss' disagree"),
        ([assistant("A", mask=True)], "message 1 .* has 'mask'. Some trainers"),
        ([assistant("A", train_detail=[{"train": False}])], "message 1 .* loss is for a whole message"),
        ([assistant([{"text": "A", "train": False}, "B"])], "only some parts of message 1"),
        ([assistant("A", value="B")], 'message 1 .* both "content" and "value"'),
        ([user("Q") | {"images": ["a.png"]}], "message 1 .* vision or audio"),
        ([assistant("", tool_calls=[{"name": "f", "params": {"a": 1}}])], "message 1 .* call with 'params'"),
        ([assistant("", tool_calls=[CALL | {"arguments": "7"}])], "a tool call's arguments .* are 7"),
        ([assistant("A", more=json.loads("[" * 200 + "]" * 200))], "lists and objects are nested"),
        ([assistant("", tool_calls=[{}])], "message 1 .* tool call with no name"),
        ('[{"role": ', "'messages' is not valid JSON"),
        (7, "'messages' must be a list"),
    ],
)
def test_a_bad_conversation_is_named(messages, message, load):
    with pytest.raises(DataError, match=f"a.jsonl, line 2: {message}"):
        load({"messages": CHAT}, {"messages": messages})


def test_what_is_ignored_is_reported(load):
    messages = [
        user("Q") | {"name": "Al"},
        assistant("A1", weight=0),
        assistant(" "),
        user("Q"),
        assistant("A2"),
    ]
    got = load({"messages": messages, "ID": 1, "text": "rendered"})
    assert got.learned == ["A2" + END]
    for remark in ("columns: 'id', 'text'", "ignores: 'name'", "weight is 0: 1", "they are empty: 1"):
        assert remark in got.notes


@pytest.mark.parametrize("adds", ["$A", "<s> $A", "<s> $A </s>"])
def test_plain_text_has_one_bos_and_one_eos(adds, load):
    tokenizer = tiny_tokenizer()
    special = [(token, tokenizer.convert_tokens_to_ids(token)) for token in ("<s>", "</s>")]
    tokenizer.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(adds, None, special)
    bos = "<s>" * ("<s>" in adds)
    got = load({"prompt": "ab", "completion": " c"}, tokenizer=tokenizer)
    assert got.text == bos + "ab c</s>" and got.learned == [" c</s>"]
    got = load({"text": "<s>ab</s>"}, tokenizer=tokenizer)
    assert got.text == "<s>ab</s>" and got.learned == ["ab</s>"]
    assert load({"text": "ab"}, tokenizer=tokenizer).learned == ["ab</s>" if bos else "b</s>"]
    assert load({"messages": CHAT}, tokenizer=tokenizer).text.startswith("<|im_start|>")


def test_a_token_across_the_prompts_end_has_loss(load):
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens([" Paris"])
    assert load({"prompt": "It is ", "completion": "Paris"}, tokenizer=tokenizer).learned == [" Paris</s>"]


def test_truncated_and_dropped_examples_are_counted(load):
    rows = [
        {"messages": CHAT},
        {"prompt": "p" * 33, "completion": "late"},
        {"text": "t" * 32},
        {"text": " "},
        {"instruction": "Q", "output": None},
        {"messages": [user("Q")]},
    ]
    got = load(*rows, max_length=33)
    assert len(got.ids) == 33 and got.learned == ["A"]
    for remark in (
        "Examples: 2, with 66 tokens, of which 33 have loss",
        "Truncated: 1, by 28 tokens. Dropped: 4",
        "Truncated to --max-length 33: 1",
        "Turns that --max-length cuts before the token that ends them: 1",
        "Dropped, with no loss within --max-length 33: 1",
        "Dropped, with no answer or text to learn: 3",
    ):
        assert remark in got.notes
    with pytest.raises(DataError, match=r"(?s)Nothing is left.*within --max-length 33: 1 \(first: .*line 1"):
        load(rows[1], max_length=33)


def test_the_fingerprint_sees_labels_and_boundaries(load):
    splits = [{"text": "abc"}], [{"prompt": "ab", "completion": "c"}], [{"text": "abc"}] * 2
    assert len({load(*rows).fingerprint for rows in splits}) == 3


def test_rows_that_were_right_keep_their_fingerprint(load):
    """Stopped runs have it on disk."""
    call = assistant("", tool_calls=[CALL])
    rows = {"messages": CHAT}, {"messages": [user("Q"), call], "tools": TOOLS}, {"text": "a b"}
    assert load(*rows).fingerprint.startswith("8b0b9362652d7d82")


def test_unusable_arguments(load):
    with pytest.raises(DataError, match="--max-length is 1"):
        load({"text": "a"}, max_length=1)
    with pytest.raises(DataError, match="ByT5Tokenizer cannot tell which characters"):
        load({"text": "a"}, tokenizer=transformers.ByT5Tokenizer())
