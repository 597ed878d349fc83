"""`hmc-hf run`, with programs of our own and with the real tools."""

import json
import math
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM

import hmc_hf
from hmc_cli import launch
from hmc_cli.parser import parse
from tests import ranks, tiny_models
from tests.adapters import run, save_adapter
from tests.finetuning import save_model
from tests.quantized_models import SAMPLES, in_stock, load, logits, packed_names
from tests.tiny_tokenizer import tiny_tokenizer

COMMAND = [Path(sys.executable).with_name("hmc-hf"), "run"]
#: `scripts/setup-tools` puts lm_eval, the server's packages and its client there.
TOOLS = Path(sys.prefix, "tools/bin")


def start(*words, **options):
    ended = subprocess.run(
        [*COMMAND, *map(str, words)], capture_output=True, text=True, timeout=300, **options
    )
    return (
        ended.returncode,
        ended.stdout,
        [line for line in ended.stderr.splitlines() if "hmc-hf run" in line] or ended.stderr,
    )


@pytest.fixture
def int4(tmp_path):
    base = save_model(tmp_path / "base", "granitemoe", vocab_size=106, initializer_range=0.3)
    assert run("quantize", base, tmp_path / "int4", "--format=int4") == 0
    return tmp_path / "int4"


@pytest.fixture
def under_run(monkeypatch):
    def enter(*words):
        options = vars(parse(["run", *words, "a"]))
        for name in ("command", "program", "words"):
            del options[name]
        monkeypatch.setenv(launch.VARIABLE, json.dumps(options))

    return enter


def test_the_status_and_the_arguments_are_the_programs(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import builtins; builtins.OWN = 'own'")
    (tmp_path / "a.py").write_text(
        "import sys; print(OWN, sys.argv[1:], 'torch' in sys.modules); sys.exit(7)"
    )
    ended = start(tmp_path / "a.py", "--help", "a b", env=os.environ | {"PYTHONPATH": str(tmp_path)})
    assert ended == (7, "own ['--help', 'a b'] False\n", "")
    assert start("no-such-program")[::2] == (
        127,
        ["hmc-hf run: error: there is no program or .py file no-such-program: install it, or give its path"],
    )
    (tmp_path / "text").touch()
    assert start(tmp_path / "text")[0] == 126


def test_a_signal_reaches_the_program():
    code = "import signal, sys; signal.signal(15, lambda *_: sys.exit(42)); print(flush=True); signal.pause()"
    with subprocess.Popen([*COMMAND, "python", "-c", code], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGTERM)
        assert process.wait(30) == 42


def test_each_moe_model_is_patched_with_the_options(under_run, tmp_path, capsys):
    under_run("--no-gates", "--fused-loss")
    model = AutoModelForCausalLM.from_pretrained(save_model(tmp_path / "moe"))
    kinds = {row.kind for row in hmc_hf.patch_report(model).rows if row.patched}
    assert {"experts", "loss"} <= kinds and "gate" not in kinds
    transformers.LlamaForCausalLM(tiny_models.tiny_config("llama")).save_pretrained(tmp_path / "dense")
    dense = AutoModelForCausalLM.from_pretrained(tmp_path / "dense")
    assert not any(row.patched for row in hmc_hf.patch_report(dense).rows)
    own = hmc_hf.from_pretrained(tmp_path / "moe")
    assert any(row.kind == "gate" and row.patched for row in hmc_hf.patch_report(own).rows)
    patched, left = (line for line in capsys.readouterr().err.splitlines() if "hmc-hf run" in line)
    assert "2 experts" in patched and "has no experts" in left


@pytest.mark.parametrize("words", [[], ["--max-resident=1GB"]], ids=str)
def test_others_checkpoints_and_adapters_load_packed(words, under_run, tmp_path):
    sample, ids = SAMPLES / "awq_qwen3_moe", torch.arange(3, 20)[None]
    want = logits(load(sample), ids), logits(save_adapter(load(sample), sample, tmp_path), ids)
    under_run(*words)
    for folder, expected in zip((sample, tmp_path), want, strict=True):
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        assert packed_names(model) and torch.equal(logits(model, ids), expected)
        assert any(row.on_disk for row in hmc_hf.patch_report(model).rows) == bool(words)


@pytest.mark.parametrize("sample", ["awq_qwen3_moe", "hmc_hf_v1_granitemoe"])
def test_a_tool_may_pass_a_checkpoints_own_settings_back(sample, under_run):
    if "hmc_hf" not in sample:
        under_run()
    settings = transformers.AutoConfig.from_pretrained(SAMPLES / sample).quantization_config
    own = transformers.quantizers.AutoQuantizationConfig.from_dict(settings)
    assert packed_names(AutoModelForCausalLM.from_pretrained(SAMPLES / sample, quantization_config=own))


def test_an_adapter_gets_the_base_that_it_was_trained_on(under_run, tmp_path):
    base = save_model(tmp_path / "base")
    model = hmc_hf.patch_model(hmc_hf.quantize_model(in_stock(base)))
    want = logits(save_adapter(model, base, tmp_path / "adapter", trained_on={"quantize": True}))
    under_run()
    assert torch.equal(logits(AutoModelForCausalLM.from_pretrained(tmp_path / "adapter")), want)


@pytest.mark.sweep
def test_it_reaches_the_workers_of_accelerate(int4, tmp_path):
    (tmp_path / "train.py").write_text(
        "import os, sys, transformers\n"
        "model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])\n"
        "rows = sys.modules['hmc_hf'].patch_report(model).rows\n"
        "os.write(1, f\"{os.environ['RANK']} {any(row.activations for row in rows)}\\n\".encode())\n"
    )
    config = Path(hmc_hf.__file__).parent / "configs/ddp.yaml"
    with ranks.reserved_port() as port:
        words = (
            "--config_file",
            config,
            "--num_processes=2",
            f"--main_process_port={port}",
            tmp_path / "train.py",
        )
        status, out, said = start("--activations=int8", "accelerate", "launch", *words, int4)
    assert (status, sorted(out.splitlines()), len(said)) == (0, ["0 True", "1 True"], 1), said


@pytest.fixture
def tools():
    if not (TOOLS / "lm_eval").exists():
        (pytest.fail if os.environ.get("HMC_REQUIRE_TOOLS") else pytest.skip)("run scripts/setup-tools first")
    return TOOLS


@pytest.mark.sweep
def test_lm_eval(tools, int4, tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"text": "one two six"}\n')
    task = {
        "task": "own",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": str(tmp_path / "rows.jsonl"), "cache_dir": str(tmp_path / "cache")},
        "test_split": "train",
        "output_type": "loglikelihood",
        "doc_to_text": "say ",
        "doc_to_target": "text",
        "metric_list": [{"metric": "perplexity", "aggregation": "perplexity", "higher_is_better": False}],
    }
    (tmp_path / "own.yaml").write_text(json.dumps(task))
    words = (
        f"--model_args=pretrained={int4}",
        "--tasks",
        tmp_path / "own.yaml",
        "--output_path",
        tmp_path / "out",
    )
    status, _, said = start(
        tools / "lm_eval", *words, "--device=cpu", env=os.environ | {"HF_HUB_OFFLINE": "1"}
    )
    assert status == 0 and "patched" in said[0], said
    (result,) = (json.loads(path.read_text()) for path in tmp_path.glob("out/**/results*.json"))
    ids = tiny_tokenizer()("say one two six", return_tensors="pt").input_ids
    want = torch.nn.functional.cross_entropy(logits(load(int4), ids)[0, 2:-1], ids[0, 3:], reduction="sum")
    assert math.log(result["results"]["own"]["perplexity,none"]) == pytest.approx(want.item(), rel=1e-3)


CLIENT = """
import openai, sys, time
client = openai.OpenAI(base_url=sys.argv[1], api_key="none", max_retries=0)
for _ in range(400):
    try:
        asked = {"messages": [{"role": "user", "content": "one"}], "max_tokens": 6, "temperature": 0}
        print(client.chat.completions.create(model=sys.argv[2], **asked).choices[0].message.content, end="")
        break
    except openai.APIConnectionError:
        time.sleep(0.1)
"""


@pytest.mark.sweep
def test_the_server(tools, int4, tmp_path):
    with ranks.reserved_port() as port, (tmp_path / "log").open("w") as log:
        words = "-m", "transformers.cli.transformers", "serve", int4, "--host=127.0.0.1", f"--port={port}"
        environment = os.environ | {"HF_HUB_OFFLINE": "1", "NO_PROXY": "127.0.0.1"}
        with subprocess.Popen([*COMMAND, tools / "python", *words], stderr=log, env=environment) as server:
            try:
                client = [tools / "python", "-c", CLIENT, f"http://127.0.0.1:{port}/v1", int4]
                got = subprocess.run(client, capture_output=True, timeout=200, env=environment)
            finally:
                server.terminate()
    said, tokenizer = (tmp_path / "log").read_text(), tiny_tokenizer()
    assert got.returncode == 0 and "hmc-hf run: patched" in said, (got.stderr, said)
    inputs = tokenizer.apply_chat_template(
        [{"role": "user", "content": "one"}], add_generation_prompt=True, return_tensors="pt"
    )
    want = load(int4).generate(**inputs, max_new_tokens=6)[0, inputs.input_ids.shape[1] :]
    assert got.stdout.decode() == tokenizer.decode(want, skip_special_tokens=True) != ""


@pytest.mark.sweep
def test_trl(int4, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/train.jsonl").write_text(
        '{"prompt": "one", "chosen": " two", "rejected": " six"}\n' * 2
    )
    status, out, said = start(
        *("trl", "dpo", "--model_name_or_path", int4, "--dataset_name", tmp_path / "data", "--use_peft"),
        *(
            "--lora_target_modules",
            "q_proj",
            "--lora_target_parameters",
            "experts.down_proj",
            "--lora_dropout=0",
        ),
        *("--max_steps=3", "--learning_rate=0.01", "--logging_steps=1", "--use_cpu", "--bf16=false"),
        *("--output_dir", tmp_path / "out"),
        env=os.environ | {"HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(tmp_path / "cache")},
    )
    assert status == 0 and "patched" in said[0], (out, said)
    log = json.loads((tmp_path / "out/checkpoint-3/trainer_state.json").read_text())["log_history"]
    assert log[0]["loss"] == pytest.approx(0.693, abs=1e-2) and log[2]["loss"] < 0.6
    assert run("merge", tmp_path / "out", tmp_path / "merged") == 0
