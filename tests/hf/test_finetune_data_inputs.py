"""Fine-tuning data: the preview, template files, and the tokens on which the result stops."""

import datetime
import json
import types

import pytest
import tokenizers
import torch
import transformers

from hmc_hf._cli import main
from hmc_hf._finetune import inputs, preview
from hmc_hf._finetune.options import Options
from tests import tiny_models
from tests.chats import CHAT, END, TOKENIZER, assistant, user
from tests.tiny_tokenizer import CHAT_TEMPLATE

pytestmark = pytest.mark.usefixtures("fresh_accelerate")
END_ID, EOS_ID = TOKENIZER.convert_tokens_to_ids([END, "</s>"])


@pytest.fixture
def base(tmp_path):
    """It has no weights."""
    transformers.Qwen3MoeConfig(vocab_size=128, eos_token_id=1).save_pretrained(tmp_path / "base")
    TOKENIZER.save_pretrained(tmp_path / "base")
    return tmp_path / "base"


def read(base, *rows, **options):
    (data := base.with_name("a.json")).write_text(json.dumps(rows or [{"messages": CHAT}]))
    options = Options(model=str(base), data=[str(data)], **options)
    return inputs.read(options, transformers.AutoConfig.from_pretrained(base), 0, datetime.date.today())


@pytest.mark.parametrize(
    ("settings", "row", "want"),
    [
        (None, {"messages": CHAT}, [1, END_ID]),
        ({"eos_token_id": 9, "temperature": 0.5}, {"text": "ab"}, [9, EOS_ID]),
        ({"eos_token_id": [9, END_ID]}, {"messages": CHAT}, [9, END_ID]),
        ({"top_k": 3, "do_sample": True}, {"messages": CHAT}, [1, END_ID]),
    ],
)
def test_the_saved_generation_config_has_what_ends_the_examples(settings, row, want, base, tmp_path):
    if settings:
        (base / "generation_config.json").write_text(json.dumps(settings))
    read(base, row).save(tmp_path / "out")
    saved = transformers.GenerationConfig.from_pretrained(tmp_path / "out").to_dict()
    assert saved.items() >= ((settings or {}) | {"eos_token_id": want}).items()


def test_a_saved_model_stops_at_the_end_of_its_turn(base, tmp_path):
    model = tiny_models.build("qwen3_moe", torch.float32)
    model.save_pretrained(tmp_path / "out")
    read(base).save(tmp_path / "out")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    made = model.generate(torch.tensor([[7]]), max_new_tokens=3, sequence_bias=[[[END_ID], 1e4]])
    assert made.tolist() == [[7, END_ID]]


@pytest.mark.parametrize("content", ['{"eos', "[]", '{"eos_token_id": "</s>"}', '{"max_new_tokens": -1}'])
def test_a_damaged_generation_config_is_named(content, base):
    (base / "generation_config.json").write_text(content)
    with pytest.raises(ValueError, match=r"base/generation_config\.json"):
        read(base)


def test_a_token_without_an_embedding_is_refused(base):
    transformers.Qwen3MoeConfig(vocab_size=30).save_pretrained(base)
    with pytest.raises(ValueError, match=r"the token 'z', whose id is 41, but the model has 30"):
        read(base, {"text": "az"})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot be read"),
        (b"", "is no chat template"),
        (b"{{ messages }} caf\xe9", "is not UTF-8"),
        (b"{{ messages }}\n{% if %}", r"is not valid Jinja \(line 2"),
        (json.dumps({"chat_template": CHAT_TEMPLATE}).encode(), "is JSON"),
        (b"messages" * 40_000, "is over the limit"),
        (b"{{ messages[0].content }}", "leaves out user messages"),
        (b"{{ raise_exception('messages \x1b[2J') }}", r"fails on this row \(messages \\x1b"),
    ],
    ids=range(8),
)
def test_a_bad_template_file_is_named(content, message, base, tmp_path):
    if content is not None:
        (tmp_path / "t.jinja").write_bytes(content)
    with pytest.raises(ValueError, match=f"t.jinja {message}"):
        read(base, chat_template=str(tmp_path / "t.jinja"))


def test_a_template_as_windows_saves_it(base, tmp_path):
    (tmp_path / "t.jinja").write_text(CHAT_TEMPLATE + "\r\n", "utf-16")
    assert read(base, chat_template=str(tmp_path / "t.jinja")).fingerprint == read(base).fingerprint


def test_the_preview_needs_no_weights_and_writes_nothing(base, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    row = {"messages": [user("Q\r\nloss |\\n|"), assistant("A\t ")]}
    (tmp_path / "a.json").write_text(json.dumps([row, row]))
    before = set(tmp_path.rglob("*"))
    assert main(["finetune", "--model=base", "--data=a.json", "--output-dir=out", "--preview=1"]) == 0
    assert capsys.readouterr().out.splitlines() == [
        "Example 1 of 2: 36 tokens, 4 with loss",
        r"     |<|im_start|>user\n|",
        r"     |Q\r\n|",
        r"     |loss |\\n|<|im_end|>\n|",
        r"     |<|im_start|>assistant\n|",
        r"loss |A\t <|im_end|>|",
        r"     |\n|",
        "",
    ]
    assert set(tmp_path.rglob("*")) == before


def test_the_preview_keeps_leading_spaces_and_escapes_controls(capsys):
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({"\u2581a": 0, "\x1b[2J\x9b\u202e\u70bd": 1}))
    backend.decoder = tokenizers.decoders.Metaspace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
    rows = [{"input_ids": [0, 0, 1], "labels": [-100, 0, 1]}]
    preview.show(types.SimpleNamespace(tokenizer=tokenizer, rows=rows), 5)
    assert capsys.readouterr().out.splitlines()[1:3] == ["     |a|", "loss | a\\x1b[2J\\x9b\\u202e\u70bd|"]
