"""A run that is killed, and what the command does with a folder that is not empty."""

import json
import os
import re
import shutil
import signal
from pathlib import Path

import pytest
import torch

from hmc_hf._cli import main
from hmc_hf._finetune import folder, plot
from hmc_hf._finetune.trainer import FineTuner
from tests.finetuning import assert_same_run, die_in, finetune, flags, history, launch, save_chats, save_model
from tests.tiny_tokenizer import tiny_tokenizer

pytestmark = [pytest.mark.usefixtures("fresh_accelerate"), pytest.mark.slow]

#: Three steps make an epoch, so the checkpoints fall inside one, at the end of one, and off the schedule.
RUN = {"max_steps": 7, "save_steps": 2, "save_total_limit": 1, "eval_fraction": 0.1}
RUN |= {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 3}


def settings(home, model_type="qwen3_moe", dtype=torch.float32, **more):
    model = save_model(home / "model", model_type, dtype, attention_dropout=0.1)
    return {"model": model, "data": save_chats(home / "chats.jsonl"), **RUN, **more}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    home = tmp_path_factory.mktemp("unbroken")
    options = settings(home, method="full")
    finetune(output_dir=home / "out", **options)
    return options, home / "out"


@pytest.mark.parametrize(
    ("death", "resumes_from"),
    [
        pytest.param((FineTuner, "training_step", 2), None, id="before_any_checkpoint"),
        pytest.param((FineTuner, "training_step", 8), 2, id="in_a_step"),
        pytest.param((FineTuner, "_save_optimizer_and_scheduler", 3), 4, id="while_writing"),
        pytest.param((Path, "rename", 5), 6, id="before_the_old_one_goes"),
        pytest.param((os, "unlink", 15), 6, id="while_the_old_one_goes"),
        pytest.param((plot, "draw", 1), 7, id="after_the_last_step"),
        pytest.param((Path, "replace", 9), 7, id="while_the_result_moves_in"),
    ],
)
def test_a_killed_run_ends_as_an_unbroken_one(unbroken, tmp_path, death, resumes_from):
    (options, want), (owner, *call) = unbroken, death
    owner = owner if isinstance(owner, type) else owner.__name__  # modules do not pickle
    assert launch(prepare=(die_in, owner, *call), output_dir=tmp_path, **options).codes == [-signal.SIGKILL]
    output = finetune(output_dir=tmp_path, **options)
    assert re.findall(r"Resuming from .*checkpoint-(\d+)", output) == (
        [str(resumes_from)] if resumes_from else []
    )
    assert_same_run(tmp_path, want)
    assert {path.name for path in tmp_path.iterdir()} == {path.name for path in want.iterdir()}


@pytest.mark.parametrize(
    ("model_type", "dtype", "more"),
    [
        ("deepseek_v4", torch.bfloat16, {"method": "full", "train_indexer": "sparse"}),
        ("granitemoe", torch.bfloat16, {"quantize": True, "packing": True, "max_length": 70}),
        ("deepseek_v4", torch.float32, {"train_indexer": "dense"}),
    ],
)
def test_other_families_and_methods_resume(tmp_path, model_type, dtype, more):
    options = settings(tmp_path, model_type, dtype, **more) | {"max_steps": 3, "save_total_limit": 9}
    assert main(flags(output_dir=tmp_path / "whole", **options)) == 0
    resumed = {"resume_from_checkpoint": tmp_path / "whole" / "checkpoint-2"}
    assert main(flags(output_dir=tmp_path / "resumed", **options, **resumed)) == 0
    assert_same_run(tmp_path / "resumed", tmp_path / "whole")


def contents(path):
    return {file: file.read_bytes() for file in path.rglob("*") if file.is_file()}


def test_a_finished_run_is_replaced_only_when_asked(unbroken, tmp_path, capsys):
    options, out = (
        unbroken[0] | {"method": "lora", "max_steps": 1},
        shutil.copytree(unbroken[1], tmp_path / "out"),
    )
    (out / "notes.txt").write_text("mine")
    before = contents(out)
    assert main(flags(output_dir=out, **options)) == 1
    assert "holds a finished run" in capsys.readouterr().err
    assert main(flags(output_dir=out, overwrite_output_dir=True, lora_target_modules="typo", **options)) == 1
    assert contents(out) == before
    assert main(flags(output_dir=out, overwrite_output_dir=True, **options)) == 0
    left = {path.name for path in out.iterdir()}
    assert {"notes.txt", "adapter_config.json"} <= left and not {"config.json", "checkpoint-7"} & left


def unfinished(unbroken, path, **changes):
    shutil.copytree(unbroken[1], path)
    record = json.loads((path / "run.json").read_text()) | {"finished": False} | changes
    (path / "run.json").write_text(json.dumps(record))
    return path


def test_another_command_does_not_resume_a_run(unbroken, tmp_path, capsys):
    out = unfinished(unbroken, tmp_path / "out")
    before, changed = contents(out), {"learning_rate": 0.5, "data": save_chats(tmp_path / "more.jsonl", 10)}
    assert main(flags(output_dir=out, **unbroken[0] | changed)) == 1
    assert "--learning-rate was 0.01; the training data was different" in capsys.readouterr().err
    assert contents(out) == before
    moved = {"data": shutil.copy(unbroken[0]["data"], tmp_path / "moved.jsonl"), "logging_steps": 5}
    assert main(flags(output_dir=out, **unbroken[0] | moved)) == 0


def test_a_template_keeps_the_date_on_which_its_run_began(unbroken, tmp_path, capsys):
    template = tmp_path / "dated.jinja"
    template.write_text(
        "{{ strftime_now('%Y') }}" + (unbroken[0]["model"] / "chat_template.jinja").read_text()
    )
    options = unbroken[0] | {"chat_template": template, "output_dir": tmp_path / "out", "max_steps": 1}
    (tmp_path / "out").mkdir()
    folder.Record({}, 1, "1999-01-01").write(tmp_path / "out")
    assert main(flags(**options)) == 0
    old = folder.Record.read(tmp_path / "out")
    assert main(flags(**options, overwrite_output_dir=True)) == 0
    assert old.date == "1999-01-01" and old.data != folder.Record.read(tmp_path / "out").data


def test_a_folder_in_use_or_from_a_later_version_is_refused(unbroken, tmp_path, capsys):
    held = folder.lock(tmp_path / "busy")
    assert main(flags(output_dir=tmp_path / "busy", **unbroken[0])) == 1
    os.close(held)
    assert (
        main(flags(output_dir=unfinished(unbroken, tmp_path / "later", format_version=2), **unbroken[0])) == 1
    )
    errors = capsys.readouterr().err
    assert "another run is using" in errors and "has format 2, from a later hmc_hf" in errors


@pytest.mark.parametrize(
    "sample", sorted((Path(__file__).parents[1] / "runs").iterdir()), ids=lambda p: p.name
)
def test_a_checkpoint_of_each_format_resumes(sample, tmp_path, monkeypatch):
    """A sample was killed after two of its four steps. `losses.json` is from an unbroken run."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(sample, tmp_path, dirs_exist_ok=True)
    tiny_tokenizer().save_pretrained("model")
    assert main(["finetune", "--config", "run.yaml"]) == 0
    want = torch.tensor(json.loads(Path("losses.json").read_text()), dtype=torch.float64)
    torch.testing.assert_close(history(Path("out"), "loss"), want, rtol=1e-4, atol=0)
