"""`hmc-hf generate`. The oracle is stock's `generate`, one prompt at a time."""

import io
import json
import subprocess
import sys

import pyarrow.parquet
import pytest
import torch

from hmc_hf._generate import terminal
from hmc_hf._generate.answering import Answerer
from tests.adapters import run
from tests.finetuning import save_model
from tests.quantized_models import edit_json, in_stock
from tests.tiny_tokenizer import CHAT_TEMPLATE, tiny_tokenizer

TOKENIZER = tiny_tokenizer()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"), vocab_size=106, initializer_range=0.3)


def turn(content, role="user"):
    return {"role": role, "content": content}


def answer(folder, prompt, tokenizer=TOKENIZER, tools=None, **options):
    if not isinstance(prompt, str):
        prompt = tokenizer.apply_chat_template(prompt, tools, add_generation_prompt=True, tokenize=False)
    ids, model = tokenizer(prompt, return_tensors="pt").input_ids, in_stock(folder)
    torch.manual_seed(3)
    return tokenizer.decode(
        model.generate(ids, max_new_tokens=6, **options)[0, ids.shape[1] :], skip_special_tokens=True
    )


def generate(folder, *words):
    return run("generate", folder, "--max-new-tokens", 6, *words)


@pytest.mark.parametrize(
    "options",
    [{}, {"repetition_penalty": 9.0}, {"temperature": 3.0}, {"top_k": 3}, {"top_p": 0.7}, {"min_p": 0.3}],
    ids=str,
)
def test_system_and_sampling(options, folder, capsys):
    words = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    want = answer(
        folder,
        [turn("Be brief", "system"), turn("Hi")],
        do_sample=bool({*options} - {"repetition_penalty"}),
        **options,
    )
    assert generate(folder, "--system", "Be brief", "--prompt", "Hi", "--seed", 3, *words) == 0
    assert capsys.readouterr().out == want + "\n"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--top-p 0", "--top-p must be"),
        ("--temperature nan", "--temperature must be"),
        ("--temperature 0 --top-k 3", "leave out --top-k"),
        ("--raw --system a", "--raw skips"),
        ("--input a.jsonl", "go together"),
        ("--input a.jsonl --output b.jsonl --chat", "leave out --prompt and --chat"),
        ("--batch-size 2", "needs --input"),
    ],
)
def test_flags_that_do_not_fit(words, message, folder, capsys):
    assert generate(folder, *words.split()) == 1 and message in capsys.readouterr().err


FORGETS = CHAT_TEMPLATE.replace(
    "message.content }}", "('...' if message.role == 'assistant' else message.content) }}"
)


@pytest.mark.parametrize("model_type", ["qwen3_moe", "gpt_oss", "qwen3_next"])
@pytest.mark.parametrize("template", [CHAT_TEMPLATE, FORGETS], ids=["repeats", "forgets"])
def test_a_conversation_keeps_what_it_can_of_its_cache(model_type, template, tmp_path, capsys, monkeypatch):
    save_model(tmp_path, model_type, vocab_size=106, initializer_range=0.3)
    (tokenizer := tiny_tokenizer(template)).save_pretrained(tmp_path)
    edit_json(tmp_path / "generation_config.json", lambda own: own.update(suppress_tokens=list(range(6))))
    messages = []
    for question in ("one", "two", "six"):
        messages.append(turn(question))
        messages.append(turn(answer(tmp_path, messages, tokenizer), "assistant"))
    monkeypatch.setattr(sys, "stdin", io.StringIO("two\n\nsix\n"))
    assert generate(tmp_path, "--chat", "--prompt", "one") == 0
    out, err = capsys.readouterr()
    assert out == "".join(message["content"] + "\n" for message in messages[1::2])
    assert err.count("of them cached") == (2 if template is CHAT_TEMPLATE or model_type == "qwen3_moe" else 0)


def test_at_a_terminal_an_interrupt_ends_only_the_answer(folder, monkeypatch, capsys):
    typed, stream, calls = io.StringIO("one\ntwo\n"), terminal.stream, []
    typed.isatty = lambda: True

    def interrupted_once(*args):
        calls.append(args)
        if len(calls) == 1:
            raise KeyboardInterrupt
        return stream(*args)

    monkeypatch.setattr(sys, "stdin", typed)
    monkeypatch.setattr(terminal, "stream", interrupted_once)
    assert generate(folder, "--chat") == 0
    assert capsys.readouterr().out == f"> > {answer(folder, [turn('two')])}\n> "


ROWS = [
    ({"prompt": "a longer one than the rest", "id": 7}, [turn("a longer one than the rest")]),
    (
        {"messages": [turn("s", "system"), turn("one"), turn("gold", "assistant")]},
        [turn("s", "system"), turn("one")],
    ),
    ({"conversations": [{"from": "human", "value": "two"}]}, [turn("two")]),
    ({"instruction": "add", "input": "1 2", "output": "3"}, [turn("add\n\n1 2")]),
    ({"question": "why", "note": "é\ud800"}, [turn("why")]),
    ({"prompt": "1 2 3", "completion": " 4"}, "1 2 3"),
    ({"prompt": [turn("six")], "chosen": "a", "rejected": "b"}, [turn("six")]),
]


@pytest.mark.parametrize("batch_size", [1, 3])
def test_a_file_of_prompts(batch_size, folder, tmp_path, capsys):
    (tmp_path / "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row, _ in ROWS))
    words = "--input", tmp_path / "in.jsonl", "--output", tmp_path / "out.jsonl", "--batch-size", batch_size
    assert generate(folder, *words) == 0 and "7/7" in capsys.readouterr().err
    got = [json.loads(line) for line in (tmp_path / "out.jsonl").read_bytes().splitlines()]
    assert {row.pop("finish_reason") for row in got} <= {"stop", "length"}
    assert got == [row | {"generated_text": answer(folder, prompt)} for row, prompt in ROWS]
    assert generate(folder, *words) == 1 and "never overwritten" in capsys.readouterr().err


def test_a_tables_unread_columns_are_named(folder, tmp_path, capsys):
    pyarrow.parquet.write_table(pyarrow.table({"prompt": ["one"], "id": [1]}), tmp_path / "in.parquet")
    assert generate(folder, "--input", tmp_path / "in.parquet", "--output", tmp_path / "o") == 0
    assert "not copied to the output: 'id'" in capsys.readouterr().err
    assert list(json.loads((tmp_path / "o").read_text())) == ["prompt", "generated_text", "finish_reason"]


def test_a_row_that_ends_early_gets_no_padding(folder):
    model, prompts = in_stock(folder), [[7, 8, 9], [20]]
    answerer = Answerer(model, TOKENIZER, "", {"max_new_tokens": 5})
    whole = answerer.generate(prompts)[0]
    model.generation_config.eos_token_id = stop = next(one for one in whole[0] if one not in whole[1])
    assert answerer.generate(prompts)[0] == [whole[0][: whole[0].index(stop) + 1], whole[1]]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("in.csv", "\ufeffPrompt;id\r\none;1\r\n".encode()),
        ("in.txt", "one\n".encode("utf-16")),
        ("in.json", b'[{"prompt": "one"}]'),
    ],
)
def test_files_as_people_save_them(name, content, folder, tmp_path):
    (tmp_path / name).write_bytes(content)
    assert generate(folder, "--input", tmp_path / name, "--output", tmp_path / "o", "--system", "s") == 0
    assert json.loads((tmp_path / "o").read_text())["generated_text"] == answer(
        folder, [turn("s", "system"), turn("one")]
    )


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"title": "a"}, "Use the column prompt"),
        ({"prompt": "a" * 40_000}, "model takes"),
        ({"prompt": "a", "generated_text": "b"}, "Rename it"),
        ({"prompt": "a", "image": "cat.png"}, "vision or audio"),
        ({"messages": [turn("a", "assistant")]}, "nothing to answer"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_row_is_named_before_the_model_loads(row, message, folder, tmp_path, capsys):
    (tmp_path / "in.jsonl").write_text(f'{{"prompt": "a"}}\n{json.dumps(row)}\n')
    assert generate(folder, "--input", tmp_path / "in.jsonl", "--output", tmp_path / "out.jsonl") == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "line 2" in line and message in line and not list(tmp_path.glob("out*"))


def test_an_interrupt_keeps_the_answers_so_far(folder, tmp_path, monkeypatch, capsys):
    (tmp_path / "in.jsonl").write_text('{"prompt": "a"}\n' * 9)
    calls, stock = iter(range(8)), Answerer.generate

    def interrupted(*args):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        return stock(*args)

    monkeypatch.setattr(Answerer, "generate", interrupted)
    assert (
        generate(folder, "--input", tmp_path / "in.jsonl", "--output", tmp_path / "o", "--batch-size=1")
        == 130
    )
    assert "first 8 answers" in capsys.readouterr().err and not (tmp_path / "o").exists()
    assert len((tmp_path / "o.partial").read_text().splitlines()) == 8


def test_an_ordinary_run_prints_no_librarys_warning(tmp_path):
    save_model(tmp_path)
    edit_json(tmp_path / "tokenizer_config.json", lambda own: own.update(clean_up_tokenization_spaces=True))
    published = {"do_sample": True, "temperature": 0.6, "top_p": 0.9, "max_length": 99, "pad_token_id": None}
    edit_json(tmp_path / "generation_config.json", lambda own: own.update(published))
    code = "import sys, hmc_cli; sys.exit(hmc_cli.main())"
    ended = subprocess.run(
        [sys.executable, "-c", code, "generate", tmp_path, "--max-new-tokens=3"],
        capture_output=True,
        text=True,
    )
    lines = [line for line in ended.stderr.splitlines() if line and not line.startswith("Loading weights")]
    assert len(lines) == 1 and "tokens per second" in lines[0], lines
