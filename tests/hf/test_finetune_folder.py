"""What the command does with a folder that is not empty, with new settings on a resume, and on a failure."""

import dataclasses
import json
import math
import os
import resource
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import hmc_hf
from hmc_hf._cli import main
from hmc_hf._finetune import folder, hub, loss
from hmc_hf._finetune.record import Record
from hmc_hf._finetune.trainer import FineTuner
from tests.finetuning import (
    assert_same_run,
    contents,
    fail_in,
    finetune,
    flags,
    history,
    save_chats,
    save_model,
    weights,
)

pytestmark = pytest.mark.usefixtures("fresh_accelerate", "no_plot")

RUN = {"model": "model", "data": "chats.jsonl", "output_dir": "out", "max_steps": 4, "save_steps": 2}
RUN |= {"lora_r": 2, "threads": 1}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """`whole` has a finished run, and `out` the same one as it was before its second checkpoint."""
    home = tmp_path_factory.mktemp("home")
    save_model(home / "model", num_hidden_layers=1)
    save_chats(home / "chats.jsonl")
    finetune(prepare=(run_and_copy, home), **RUN)
    (home / "out").rename(home / "whole")
    (home / "half").rename(home / "out")
    return home


def run_and_copy(home):
    os.chdir(home)
    save = FineTuner._save_checkpoint

    def copying(self, *args):
        if self.state.global_step == 4:
            shutil.copytree("out", "half")
        save(self, *args)

    FineTuner._save_checkpoint = copying


@pytest.fixture
def run(original, tmp_path, monkeypatch, capsys):
    """Runs the command in a copy, and gives what it said. One that fails must leave every file as it was."""
    monkeypatch.chdir(shutil.copytree(original, tmp_path, dirs_exist_ok=True))

    def command(status=0, writes=False, **changes):
        before = contents(tmp_path)
        found = main(flags(**{name: value for name, value in (RUN | changes).items() if value is not None}))
        said = capsys.readouterr().err
        assert found == status, said
        assert not status or writes or contents(tmp_path) == before
        return said

    return command


OUT, WHOLE, HALF = Path("out"), Path("whole"), Path("out/checkpoint-2")


def names(path):
    return {entry.name for entry in path.iterdir()}


def test_a_finished_run_is_replaced_only_when_asked_and_only_by_a_finished_one(run, monkeypatch):
    assert "holds a finished run" in run(1, output_dir=WHOLE)
    again = {"output_dir": WHOLE, "overwrite_output_dir": True, "method": "full", "lora_r": None}
    again |= {"max_steps": 3, "save_steps": 1}
    run(1, **again | {"report_to": "wandb"})
    old = contents(WHOLE)
    with monkeypatch.context() as patch:
        fail_in(patch, FineTuner, "training_step", 1)
        run(130, **again)
        fail_in(patch, FineTuner, "training_step", 2)
        run(130, writes=True, **again)
    assert {name for name in old if old[name] != contents(WHOLE)[name]} == {"run.json"}
    assert "Resuming from whole/checkpoint-1" in run(**again)
    assert not {"adapter_config.json", "README.md", "checkpoint-4", "previous"} & names(WHOLE)
    assert {"config.json", "adapter_config.json"} & names(WHOLE / "checkpoint-2") == {"config.json"}


def test_files_that_are_not_ours_stay(run):
    theirs = ("README.md", "training.png", "checkpoint-best/a", "checkpoint-2/scores/a", "checkpoint-99/a")
    for name in theirs:
        (OUT / name).parent.mkdir(exist_ok=True)
        (OUT / name).write_text("mine")
    said = run(save_total_limit=1)
    assert "README.md is not of this command's making" in said and "scores was added" in said
    assert names(HALF) == {"scores"} and "plot in" not in said
    (OUT / "adapter_config.json").write_text("edited")
    assert "previous/adapter_config.json" in run(overwrite_output_dir=True)
    assert all((OUT / name).read_text() == "mine" for name in theirs)
    assert contents(OUT / "previous") == {"adapter_config.json": b"edited"}


def test_another_tools_model_and_checkpoints_are_set_aside_when_asked(run):
    other = shutil.copytree("model", Path("other"))
    for name in ("checkpoint-1", "checkpoint-5"):
        (other / name).mkdir()
        (other / name / "trainer_state.json").write_text("theirs")
    before = contents(other)
    assert "which is of no run of this command" in run(1, output_dir=other)
    run(output_dir=other, overwrite_output_dir=True, max_steps=1)
    kept = contents(other / "previous") | contents(other / "previous-2") | contents(other / "checkpoint-5")
    assert {name.removeprefix("checkpoint-5/"): text for name, text in before.items()} == kept
    assert hmc_hf.from_pretrained(other).active_peft_config.r == 2


def test_a_folder_in_use_or_from_a_later_version_is_refused(run):
    with folder.claimed(OUT):
        assert "another run is using" in run(1)
    record = json.loads((OUT / "run.json").read_text())
    for change, message in (
        ({"format_version": 3}, "has format 3, from a later hmc_hf"),
        ({"files": {"../chats.jsonl": None}}, "../chats.jsonl is no file in the folder"),
        ({"outdated": ["../model"]}, "must be checkpoint-N"),
        ({"batch": "two"}, "run.json is damaged"),
    ):
        (OUT / "run.json").write_text(json.dumps(record | change))
        assert message in run(1, overwrite_output_dir=True)


def test_the_same_run_in_other_words_resumes(run):
    shutil.move("chats.jsonl", "moved.jsonl")
    transformers.AutoModelForCausalLM.from_pretrained("model").save_pretrained(
        "moved", max_shard_size="100KB"
    )
    transformers.AutoTokenizer.from_pretrained("model").save_pretrained("moved")
    shutil.rmtree("model")
    run(model="moved", data="moved.jsonl", lora_alpha=4, seed=42, save_steps=3, hub_token="secret")
    assert_same_run(OUT, WHOLE)
    assert Record.read(OUT).checkpoints == ["checkpoint-2", "checkpoint-3", "checkpoint-4"]
    assert hmc_hf.from_pretrained(OUT) and not any(b"secret" in text for text in contents(OUT).values())


def test_another_command_does_not_resume_unasked(run):
    said = run(1, learning_rate=0.5, data=save_chats(Path("more.jsonl"), 10))
    assert "--learning-rate was 0.01; the training data was different" in said
    assert f"apply the changes with --resume-from-checkpoint {HALF}" in said
    assert "the global batch was 2 and would be 3" in run(1, per_device_train_batch_size=3)
    assert "--resume-from-checkpoint is false" in run(1, resume_from_checkpoint=False)


def test_changed_settings_apply(run):
    changes = {
        "learning_rate": 0.5,
        "weight_decay": 0.25,
        "adam_beta1": 0.5,
        "adam_epsilon": 1e-3,
        "max_steps": 6,
    }
    said = run(resume_from_checkpoint=HALF, lora_r=None, logging_steps=2, **changes)
    assert "--learning-rate was 0.01" in said
    want = [0.01, 0.0075, 0.5 * 3 / 6, 0.5 * 1 / 6]  # of steps 1, 2, 4 and 6
    assert history(OUT, "learning_rate").tolist() == pytest.approx(want)
    group = torch.load(OUT / "checkpoint-4/optimizer.pt")["param_groups"][0]
    assert (group["weight_decay"], group["betas"], group["eps"]) == (0.25, (0.5, 0.999), 1e-3)
    run(resume_from_checkpoint=HALF, output_dir="still", learning_rate=0)
    torch.testing.assert_close(weights(Path("still")), weights(HALF), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lora_r": 4}, "--lora-r was 2"),
        ({"lora_alpha": 1}, "--lora-alpha was 4"),
        ({"lora_target_modules": "q_proj"}, "--lora-target-modules was not given"),
        ({"method": "full", "lora_r": None}, "--method was lora"),
        ({"quantize": True}, "--quantize was False"),
        ({"optim": "sgd"}, "--optim was adamw_torch"),
        ({"lr_scheduler_type": "greedy", "eval_fraction": 0.2}, "--lr-scheduler-type was linear"),
        ({"max_steps": 1}, "past the 1 steps of this run: raise --max-steps"),
    ],
)
def test_changed_settings_that_cannot_apply_are_refused_by_name(run, changes, message):
    assert message in run(1, resume_from_checkpoint=HALF, output_dir="new", **changes)


@pytest.mark.parametrize("named", [None, HALF])
def test_another_base_is_refused(run, named):
    path = Path("model/config.json")
    config, tensors = path.read_text(), load_file("model/model.safetensors")
    path.write_text(json.dumps(json.loads(config) | {"rms_norm_eps": 0.1}))
    assert "other settings in its config.json than --model model" in run(1, resume_from_checkpoint=named)
    path.write_text(config)
    tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    tensors[sorted(tensors)[7]][3, 3] += 1e-3
    save_file(tensors, "model/model.safetensors", {"format": "pt"})
    assert "other weights than --model model" in run(1, resume_from_checkpoint=named)


def test_each_damaged_file_of_a_checkpoint_is_named(run):
    read = [
        name for name in contents(HALF) if not name.startswith(("README", "tokenizer", "chat", "generation"))
    ]
    assert len(read) == 11
    for number, name in enumerate(read):
        whole = (HALF / name).read_bytes()
        flipped = whole[:-20] + bytes([whole[-20] ^ 1]) + whole[-19:]
        has_checksum = name not in ("run.json", "adapter_config.json")
        for damaged in (whole[: len(whole) // 2], flipped if has_checksum and number % 2 else None):
            (HALF / name).write_bytes(damaged) if damaged else (HALF / name).unlink()
            assert name in run(1).partition("error:")[2]
        (HALF / name).write_bytes(whole)


def test_a_checkpoint_runs_no_code(run):
    (HALF / "moments/.metadata").write_bytes(b"cos\nmkdir\n(Vmade\ntR.")
    dataclasses.replace(Record.read(HALF), files={}).write(HALF)
    assert "it calls os.mkdir" in run(1) and not Path("made").exists()


@pytest.mark.parametrize(
    ("limit", "named"), [(9000, "out/checkpoint-4/adapter_model.safetensors"), (70_000, "__0_0.distcp")]
)
def test_a_full_disk_is_one_message_and_the_run_resumes(run, monkeypatch, limit, named):
    save, usual = FineTuner._save_checkpoint, resource.getrlimit(resource.RLIMIT_FSIZE)

    def cramped(*args):
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, usual[1]))
        try:
            save(*args)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, usual)

    with monkeypatch.context() as patch:
        patch.setattr("sys.dont_write_bytecode", True)  # Python would keep a truncated .pyc
        patch.setattr(FineTuner, "_save_checkpoint", cramped)
        assert named in run(1).partition("could not write")[2]
    run()
    assert_same_run(OUT, WHOLE)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda value: value * math.nan, "the loss is nan at step 4"),
        (lambda value: value + (value - value.detach()).sqrt(), "the gradient's norm is nan at step 4"),
    ],
)
def test_a_run_that_diverges_stops_and_keeps_its_last_good_checkpoint(run, monkeypatch, spoil, message):
    call, steps = loss.Loss.__call__, iter((lambda value: value, spoil))
    monkeypatch.setattr(loss.Loss, "__call__", lambda *a, **k: {"loss": next(steps)(call(*a, **k)["loss"])})
    said = run(1, writes=True, save_steps=1, save_total_limit=1, logging_steps=100)
    assert message in said and f"The last good checkpoint is {HALF}" in said
    assert names(OUT) == {"run.json", "checkpoint-2", "checkpoint-3"} and not Record.read(OUT).finished
    steps = iter([spoil])
    assert "checkpoint-3 has the weights that gave it. The last good checkpoint is out/checkpoint-2" in run(1)


def test_weights_that_the_last_step_ruins_are_not_saved(run):
    said = run(
        1, output_dir=WHOLE, overwrite_output_dir=True, max_steps=1, learning_rate=1e30, weight_decay=1e30
    )
    assert "weights are no longer finite at step 1" in said


def test_the_best_checkpoint_is_found_after_a_move(run, monkeypatch):
    best = {"eval_fraction": 0.3, "eval_steps": 1, "save_steps": 1, "max_steps": 3, "save_total_limit": 1}
    best |= {"load_best_model_at_end": True, "greater_is_better": True, "learning_rate": 1e-3}
    with monkeypatch.context() as patch:
        fail_in(patch, FineTuner, "training_step", 3)
        run(130, writes=True, output_dir="here", **best)
    there = Path("here").rename("there")
    assert "those of there/checkpoint-1" in run(output_dir=there, **best)
    torch.testing.assert_close(weights(there), weights(there / "checkpoint-1"), rtol=0, atol=0)


def test_draft_layers_are_carried_into_the_result_and_its_checkpoints(run):
    drafts = {"mtp.fc.weight": torch.randn(8, 8).bfloat16()}
    tensors = {name: tensor.clone() for name, tensor in load_file("model/model.safetensors").items()}
    save_file(tensors | drafts, "model/model.safetensors", {"format": "pt"})
    full = {"method": "full", "lora_r": None, "output_dir": "full", "max_steps": 2, "save_steps": 1}
    assert "1 tensor that the model does not load (mtp)" in run(**full)
    run(**full | {"output_dir": "again", "resume_from_checkpoint": "full/checkpoint-1"})
    for path in map(Path, ("full", "full/checkpoint-1", "again")):
        index = json.loads((path / "model.safetensors.index.json").read_text())["weight_map"]
        assert index.keys() == (tensors | drafts).keys()
        assert torch.equal(load_file(path / index["mtp.fc.weight"])["mtp.fc.weight"], drafts["mtp.fc.weight"])


def test_a_generation_config_that_transformers_would_not_save_is_kept(run):
    Path("model/generation_config.json").write_text('{"temperature": 0.5, "eos_token_id": 5}')
    run(method="full", lora_r=None, output_dir="full", max_steps=1)
    saved = json.loads(Path("full/generation_config.json").read_text())
    assert saved["temperature"] == 0.5 and sorted(saved["eos_token_id"]) == [4, 5]


def test_only_our_files_go_to_the_hub(run, monkeypatch):
    uploads = []

    def upload_folder(folder_path, path_in_repo, allow_patterns, **_):
        uploads.append((str(folder_path), path_in_repo, set(allow_patterns)))
        if len(uploads) == 1:
            raise RuntimeError("no network")

    monkeypatch.setattr(hub, "HfApi", lambda token: SimpleNamespace(upload_folder=upload_folder))
    monkeypatch.setattr(FineTuner, "init_hf_repo", lambda self: setattr(self, "hub_model_id", "me/out"))
    (OUT / "diary.txt").write_text("mine")
    assert "--push-to-hub failed (no network)" in run(
        push_to_hub=True, hub_strategy="checkpoint", save_steps=1
    )
    places = [("out/checkpoint-3", ""), ("out/checkpoint-4", ""), ("out/checkpoint-4", "last-checkpoint")]
    assert [upload[:2] for upload in uploads] == [*places, ("out", "")]
    assert ["optimizer.pt" in upload[2] for upload in uploads] == [False, False, True, False]
    assert uploads[-1][2] == {path.name for path in OUT.iterdir() if path.is_file()} - {"diary.txt"}
