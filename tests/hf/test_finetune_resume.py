"""A run that is killed, and goes on as if it had not been."""

import json
import os
import re
import shutil
import signal
import types
from pathlib import Path

import pytest
import torch

from hmc_hf._cli import main
from hmc_hf._finetune import folder, plot, resume
from hmc_hf._finetune.record import Record
from hmc_hf._finetune.trainer import FineTuner
from tests import ranks
from tests.finetuning import (
    assert_same_run,
    die_in,
    fail_in,
    finetune,
    flags,
    history,
    launch,
    run_command,
    save_chats,
    save_model,
    terminate_in_step,
)
from tests.tiny_tokenizer import tiny_tokenizer

pytestmark = [pytest.mark.usefixtures("fresh_accelerate", "no_plot"), pytest.mark.slow]

#: Three steps make an epoch, so the checkpoints fall inside one, at the end of one, and off the schedule.
RUN = {"max_steps": 7, "save_steps": 2, "save_total_limit": 1, "eval_fraction": 0.1}
RUN |= {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 3}
PLATEAU = {"lr_scheduler_type": "reduce_lr_on_plateau", "eval_steps": 1, "logging_strategy": "epoch"}
PLATEAU["lr_scheduler_kwargs"] = '{"patience": 0, "threshold": 0.9}'


def settings(home, model_type="qwen3_moe", dtype=torch.float32, **more):
    model = save_model(home / "model", model_type, dtype, attention_dropout=0.1)
    return {"model": model, "data": save_chats(home / "chats.jsonl"), **RUN, **more}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    home = tmp_path_factory.mktemp("unbroken")
    options = settings(home, method="full", logging_steps=3, eval_on_start=True)
    finetune(output_dir=home / "out", **options)
    return options, home / "out"


def die_within(outer, owner, name, call):
    """Counts the calls only once this function of `folder` has begun."""
    function = getattr(folder, outer)
    setattr(folder, outer, lambda *args: (die_in(owner, name, call), function(*args)))


@pytest.mark.parametrize(
    ("death", "resumes_from"),
    [
        pytest.param((die_in, FineTuner, "training_step", 2), [], id="before_any_checkpoint"),
        pytest.param((die_in, FineTuner, "training_step", 8), ["2"], id="in_a_step"),
        pytest.param((die_in, FineTuner, "_save_rng_state", 3), ["4"], id="while_writing"),
        pytest.param((die_within, "publish_checkpoint", Path, "replace", 2), ["2"], id="while_it_moves_in"),
        pytest.param((die_in, folder.__name__, "_removable", 2), ["6"], id="before_the_old_one_goes"),
        pytest.param((die_within, "rotate", "os", "unlink", 5), ["4"], id="while_the_old_one_goes"),
        pytest.param((die_in, plot.__name__, "draw", 1), ["7"], id="after_the_last_step"),
        pytest.param((die_within, "publish_result", Path, "replace", 4), [], id="while_the_result_moves_in"),
    ],
)
def test_a_killed_run_ends_as_an_unbroken_one(unbroken, tmp_path, capsys, death, resumes_from):
    options, want = unbroken
    torch.set_num_threads(1)  # as in the other processes
    assert launch(prepare=death, output_dir=tmp_path, **options).codes == [-signal.SIGKILL]
    assert main(flags(output_dir=tmp_path, **options)) == 0
    assert re.findall(r"Resuming from .*checkpoint-(\d+)", capsys.readouterr().err) == resumes_from
    assert_same_run(tmp_path, want)
    for key in ("train_loss", "aux_loss", "expert_load", "learning_rate", "total_flos"):
        assert history(tmp_path, key).tolist() == history(want, key).tolist() != []
    assert history(tmp_path, "train_steps_per_second") * history(tmp_path, "train_runtime") == pytest.approx(
        7
    )
    assert {path.name for path in tmp_path.iterdir()} == {path.name for path in want.iterdir()}


def test_sigterm_saves_the_step_when_asked(unbroken, tmp_path):
    options = unbroken[0] | {"output_dir": tmp_path, "enable_jit_checkpoint": True}
    codes, output = launch(prepare=(terminate_in_step, 5), **options)
    assert codes == [128 + signal.SIGTERM] and "checkpoint-5 has it" in output
    assert output.index("A launcher may kill it first") < output.index("'loss'")
    assert "checkpoint-5" in finetune(**options)
    assert_same_run(tmp_path, unbroken[1])


@pytest.mark.parametrize(
    ("model_type", "dtype", "more"),
    [
        ("deepseek_v4", torch.bfloat16, {"method": "full", "train_indexer": "sparse"}),
        ("granitemoe", torch.bfloat16, {"quantize": True, "packing": True, "max_length": 70}),
        ("deepseek_v4", torch.float32, {"train_indexer": "dense"}),
        ("qwen3_moe", torch.float32, {"optim": "adafactor", "neftune_noise_alpha": 5, "warmup_steps": 3}),
        ("qwen3_moe", torch.float32, {"optim": "sgd", "optim_args": "momentum=0.9", "weight_decay": 0.1}),
        ("qwen3_moe", torch.float32, PLATEAU),
    ],
)
def test_other_families_and_methods_resume(tmp_path, model_type, dtype, more):
    options = settings(tmp_path, model_type, dtype, **more) | {"max_steps": 3, "save_total_limit": 9}
    assert main(flags(output_dir=tmp_path / "whole", **options)) == 0
    resumed = {"resume_from_checkpoint": tmp_path / "whole" / "checkpoint-2"}
    assert main(flags(output_dir=tmp_path / "resumed", **options, **resumed)) == 0
    assert_same_run(tmp_path / "resumed", tmp_path / "whole")


def test_a_template_keeps_the_date_on_which_its_run_began(unbroken, tmp_path, monkeypatch):
    template, out = tmp_path / "dated.jinja", tmp_path / "out"
    template.write_text(
        "{{ strftime_now('%Y') }}" + (unbroken[0]["model"] / "chat_template.jinja").read_text()
    )
    options = unbroken[0] | {"chat_template": template, "output_dir": out, "max_steps": 2, "save_steps": 1}
    with monkeypatch.context() as then:
        then.setattr(
            resume, "datetime", types.SimpleNamespace(date=types.SimpleNamespace(today=lambda: "1999-01-01"))
        )
        fail_in(then, FineTuner, "training_step", 4)
        assert main(flags(**options)) == 130
    assert main(flags(**options)) == 0
    old = Record.read(out)
    assert main(flags(**options, overwrite_output_dir=True)) == 0
    assert old.date == "1999-01-01" and old.data != Record.read(out).data


@pytest.mark.parametrize(
    "sample", sorted((Path(__file__).parents[1] / "runs").iterdir()), ids=lambda p: p.name
)
def test_a_checkpoint_of_each_format_resumes(sample, tmp_path, monkeypatch, capsys):
    """A sample was killed after two of its four steps. `losses.json` is from an unbroken run.

    Two processes saved `v1_experts` and `v2`, under expert parallelism. Format 1 needs them again.
    """
    monkeypatch.chdir(tmp_path)
    shutil.copytree(sample, tmp_path, dirs_exist_ok=True)
    tiny_tokenizer().save_pretrained("model")
    words = ["finetune", "--config", "run.yaml"]
    if sample.name == "v1_experts":
        assert main(words) == 1 and "it has format 1" in capsys.readouterr().err
        ranks.run(2, run_command, [*words, "--expert-parallel=2"], (os.chdir, tmp_path))
    else:
        assert main(words) == 0
    want = torch.tensor(json.loads(Path("losses.json").read_text()), dtype=torch.float64)
    torch.testing.assert_close(history(Path("out"), "loss"), want, rtol=1e-4, atol=0)
    assert history(Path("out"), "train_loss").item() == pytest.approx(want.mean().item(), 1e-4)
    assert [path.name for path in folder.checkpoints(Path("out"))] == ["checkpoint-2", "checkpoint-4"]
