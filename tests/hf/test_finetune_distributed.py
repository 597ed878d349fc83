"""The command on several gloo processes, beside one process that accumulates the same batches."""

import atexit
import ctypes
import json
import os
import resource
import signal
import sys

import pytest
import torch
import transformers
from transformers.distributed.utils import is_dtensor

import hmc_hf
from hmc_hf._finetune import folder, optimizer_state
from hmc_hf._finetune.trainer import FineTuner
from hmc_patches.compat.trainer import gloo_threads
from hmc_patches.modules.expert_parallel import Transfer
from tests import ranks
from tests.finetuning import (
    FSDP,
    assert_same_run,
    die_in,
    finetune,
    flags,
    history,
    launch,
    run_command,
    save_chats,
    save_model,
    terminate_in_step,
    weights,
)
from tests.parity import assert_near
from tests.quantized_models import quietly
from tests.tiny_tokenizer import tiny_tokenizer

pytestmark = pytest.mark.slow

#: The processes, the environment, the flags, and the share of the experts' weights that each process holds.
MODES = {
    "ddp": (2, None, {}, 1),
    "fsdp": (2, FSDP, {}, 1 / 2),
    "experts": (2, None, {"expert_parallel": 2}, 1 / 2),
    "fsdp4": (4, FSDP, {}, 1 / 4),
    "experts4": (4, None, {"expert_parallel": 4}, 1 / 4),
    "experts2x2": (4, None, {"expert_parallel": 2}, 1 / 4),
}
#: With plain SGD a wrong gradient shows in the weights, which Adam would scale away. The clip is active.
SGD = {"optim": "sgd", "learning_rate": 0.5, "max_grad_norm": 0.1, "num_train_epochs": 2}


def check_shards(share):
    """Sharding that silently did not happen would pass every other check."""
    finish = FineTuner.finish

    def checking(self):
        finish(self)
        stacks = [t for name, t in self.model.named_parameters() if ".experts." in name and t.ndim == 3]
        assert stacks and all(
            (t.to_local() if is_dtensor(t) else t).numel() == share * t.numel() for t in stacks
        )

    FineTuner.finish = checking


def compare(tmp_path, mode, accumulates=1, **options):
    """Nine examples leave a last step with one short batch, and nothing for the other processes."""
    processes, environment, more, share = MODES[mode]
    options = (
        {"data": save_chats(tmp_path / "chats.jsonl"), "eval_data": save_chats(tmp_path / "held.jsonl", 5)}
        | SGD
        | options
    )
    finetune(output_dir=tmp_path / "one", gradient_accumulation_steps=accumulates * processes, **options)
    options["gradient_accumulation_steps"] = accumulates
    output = finetune(
        processes, environment, (check_shards, share), output_dir=tmp_path / "many", **options | more
    )
    assert "FallbackWarning" not in output, output
    assert_same_run(tmp_path / "many", tmp_path / "one", 2e-4)
    assert history(tmp_path / "one", "grad_norm").min() > SGD["max_grad_norm"]
    return tmp_path / "many"


@pytest.mark.parametrize("method", ["lora", "full"])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.sampled
def test_it_equals_one_process(tmp_path, mode, method):
    sizes = {"num_local_experts": 64, "tie_word_embeddings": True}
    model = save_model(tmp_path / "model", "granitemoe", **sizes)
    result = compare(tmp_path, mode, model=model, method=method, router_aux_loss_coef=0.1)
    assert history(result, "idle_experts").max() > 0.25
    if method == "full":
        configs = [json.loads((path / "config.json").read_text()) for path in (result, tmp_path / "one")]
        assert configs[0] == configs[1] and weights(result).keys() == weights(model).keys()


@pytest.mark.parametrize(
    ("mode", "method"), [("experts", "full"), ("experts", "indexer"), ("ddp", "indexer"), ("fsdp", "lora")]
)
@pytest.mark.sampled("experts-indexer", "fsdp-lora")
def test_deepseek_v4_with_its_indexers_packing_and_checkpointing(tmp_path, mode, method):
    options = {
        "train_indexer": "sparse",
        "packing": True,
        "max_length": 128,
        "activation_checkpointing": True,
    }
    model = save_model(tmp_path / "model", "deepseek_v4")
    compare(tmp_path, mode, model=model, method=method, num_train_epochs=1, **options)


@pytest.mark.parametrize(("mode", "method"), [("fsdp", "lora"), ("experts", "lora"), ("experts", "full")])
def test_accumulated_batches(tmp_path, mode, method):
    model = save_model(tmp_path / "model", num_hidden_layers=1)
    compare(tmp_path, mode, accumulates=2, model=model, method=method, per_device_train_batch_size=1)


@pytest.mark.parametrize(
    ("mode", "format"),
    [("ddp", "nvfp4"), ("fsdp", "mxfp8"), ("fsdp", "int4"), ("experts", "mxfp8"), ("experts", "int4")],
)
@pytest.mark.sampled("nvfp4", "fsdp-int4", "experts-mxfp8")
def test_lora_on_a_quantized_checkpoint(tmp_path, mode, format):
    plain = save_model(tmp_path / "plain", tie_word_embeddings=format != "mxfp8")
    model = transformers.AutoModelForCausalLM.from_pretrained(plain)
    quietly(hmc_hf.quantize_model, model, format=format).save_pretrained(tmp_path / "model")
    tiny_tokenizer().save_pretrained(tmp_path / "model")
    compare(tmp_path, mode, model=tmp_path / "model")


@pytest.mark.parametrize(
    ("mode", "method"),
    [("ddp", "lora"), ("fsdp", "full"), ("fsdp", "lora"), ("experts", "full"), ("experts2x2", "lora")],
)
@pytest.mark.sampled("ddp-lora", "fsdp-full", "experts-full")
def test_when_one_process_dies_the_others_fail_and_the_run_resumes(tmp_path, mode, method):
    processes, environment, more, _ = MODES[mode]
    model = save_model(tmp_path / "model", attention_dropout=0.1)
    options = {"model": model, "data": save_chats(tmp_path / "chats.jsonl"), "method": method, **more}
    options |= {"max_steps": 6, "save_steps": 2, "per_device_train_batch_size": 1}
    finetune(processes, environment, output_dir=tmp_path / "whole", **options)
    death = (die_in, FineTuner, "_save_rng_state", 3, 1)  # while the others write the third checkpoint
    codes, _ = launch(processes, environment, death, output_dir=tmp_path / "broken", **options)
    assert codes[1] == -signal.SIGKILL and all(codes)
    assert [path.name for path in folder.checkpoints(tmp_path / "broken")] == ["checkpoint-2", "checkpoint-4"]
    assert "checkpoint-4" in finetune(processes, environment, output_dir=tmp_path / "broken", **options)
    assert_same_run(tmp_path / "broken", tmp_path / "whole")


@pytest.mark.parametrize(
    ("method", "modes"),
    [("lora", ("experts", "one", "experts2x2", "fsdp")), ("full", ("fsdp", "experts2x2", "one", "experts"))],
)
def test_a_run_goes_on_under_any_sharding_with_the_same_command(tmp_path, method, modes):
    """Each takes two steps, so each reads the moments that another wrote. Adam would show wrong ones."""
    options = {"model": save_model(tmp_path / "model", num_hidden_layers=1), "method": method, "max_steps": 8}
    options |= {"data": save_chats(tmp_path / "chats.jsonl"), "save_steps": 0, "adam_epsilon": 1e-4}
    options |= {"router_aux_loss_coef": 0, "enable_jit_checkpoint": True, "logging_steps": 3}
    finetune(output_dir=tmp_path / "whole", **options, gradient_accumulation_steps=2)
    for number, mode in enumerate(modes, 1):
        processes, environment, more, _ = MODES.get(mode, (1, None, {}, 1))
        stop = (terminate_in_step, 2 * number)
        codes, output = launch(processes, environment, stop, output_dir=tmp_path / "out", **options | more)
        assert codes == [0 if mode == modes[-1] else 128 + signal.SIGTERM] * processes, output
        assert ("To keep the global batch of 4" in output) == (processes != 2)
    assert_same_run(tmp_path / "out", tmp_path / "whole", 1e-3)


def fill_the_disk(rank):
    if int(os.environ["RANK"]) == rank:
        save, sys.dont_write_bytecode = optimizer_state.save, True  # Python would keep a truncated .pyc
        limit = (resource.RLIMIT_FSIZE, (20_000, 20_000))  # the log is shorter
        optimizer_state.save = lambda *args: (resource.setrlimit(*limit), save(*args))


def test_a_write_that_fails_in_one_process_is_a_message_in_all(tmp_path):
    options = {"model": save_model(tmp_path / "model", num_hidden_layers=1), "max_steps": 1}
    options |= {"data": save_chats(tmp_path / "chats.jsonl"), "output_dir": tmp_path / "out"}
    codes, output = launch(2, FSDP, (fill_the_disk, 1), **options)
    assert codes == [1, 1] and output.count("error: could not write") == 2 and "Traceback" not in output, (
        output
    )


def test_a_death_in_the_middle_of_a_transfer_ends_the_others(tmp_path):
    options = {"model": save_model(tmp_path / "model"), "data": save_chats(tmp_path / "chats.jsonl")}
    death = (die_in, Transfer, "launch", 23, 1)
    codes, _ = launch(2, None, death, output_dir=tmp_path / "out", expert_parallel=2, **options)
    assert codes == [1, -signal.SIGKILL]


@pytest.mark.sweep
def test_deepseek_v4_in_bfloat16_stays_fused_where_its_float32_modules_are_sharded_apart(tmp_path):
    options = {"model": save_model(tmp_path / "model", "deepseek_v4", torch.bfloat16), "max_steps": 2}
    options["data"] = save_chats(tmp_path / "chats.jsonl")
    finetune(output_dir=tmp_path / "one", gradient_accumulation_steps=2, **options)
    assert "FallbackWarning" not in finetune(2, output_dir=tmp_path / "two", expert_parallel=2, **options)
    assert_near(history(tmp_path / "two", "loss"), history(tmp_path / "one", "loss"), 0.01)
    for environment, more in ((FSDP, {}), (None, {"expert_parallel": 2})):
        codes, output = launch(2, environment, output_dir=tmp_path / "full", method="full", **options | more)
        assert codes == [1, 1] and "which FSDP cannot: add --" in output


def test_every_process_hears_a_refusal(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    codes, output = launch(2, model="m", data="d", output_dir=tmp_path)
    assert codes == [1, 1] and output.count("holds config.json") == 2


def exit_before_gloo_is_idle(words):
    """Gloo's threads run only while the main one sleeps, and get the GIL only when that gives it up."""
    finish = FineTuner.finish

    def starving(self):
        finish(self)
        cores = sorted(os.sched_getaffinity(0))
        for thread in gloo_threads():
            os.sched_setscheduler(thread, os.SCHED_IDLE, os.sched_param(0))
            for one in (thread, 0):
                os.sched_setaffinity(one, {cores[self.args.process_index % len(cores)]})
        sys.setswitchinterval(60)

    FineTuner.finish = starving
    atexit._clear()
    atexit.register(ctypes.PyDLL(None).usleep, 500_000)  # it keeps the GIL
    ctypes.pythonapi.Py_Exit(run_command(words, ()))  # a forked process would not finalize


@pytest.mark.skipif(sys.platform != "linux", reason="it needs Linux's scheduler")
def test_a_finished_run_does_not_abort_as_python_exits(tmp_path):
    options = {"model": save_model(tmp_path / "model", num_hidden_layers=1), "max_steps": 1}
    options |= {"data": save_chats(tmp_path / "chats.jsonl"), "output_dir": tmp_path / "out"}
    ranks.run(2, exit_before_gloo_is_idle, flags(**options, expert_parallel=2, save_strategy="no"))
