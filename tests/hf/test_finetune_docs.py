"""The examples and the estimate in the docs, on tiny models."""

import os
import re
import runpy
import shlex
import subprocess
import sys
from collections import Counter
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.checkpoint import FileSystemReader
from torch.distributed.fsdp._fully_shard import _fsdp_collectives as collectives
from transformers.distributed.utils import is_dtensor

import hmc_hf
from hmc_cli.parser import parse
from hmc_hf._finetune.trainer import FineTuner
from tests import ranks
from tests.finetuning import finetune, history, save_chats, save_model, weights
from tests.parity import assert_near

ROOT = Path(__file__).parents[2]
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
pytestmark = pytest.mark.slow


def example(page, language, containing):
    blocks = re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    (block,) = (block for block in blocks if containing in block)
    return block


@pytest.fixture
def home(tmp_path, monkeypatch):
    """A folder in which the docs' names lead to a tiny model and a few chats."""
    monkeypatch.chdir(tmp_path)
    save_model(tmp_path / GRANITE, "granitemoe")
    save_chats(tmp_path / "chats.jsonl")
    (tmp_path / "hmc_hf").mkdir()
    (tmp_path / "hmc_hf" / "configs").symlink_to(ROOT / "hmc_hf" / "configs")
    return tmp_path


def shell(line, *more):
    """Starts a command, with these flags for accelerate."""
    words = shlex.split(line.replace("\\\n", " "), comments=True)
    at = words.index("-m") if "-m" in words else 1
    words = [Path(sys.executable).with_name(words[0]), *words[1:at], *map(str, more), *words[at:]]
    environment = os.environ | {"PYTHONSAFEPATH": "1", "OMP_NUM_THREADS": "1"}
    return subprocess.Popen(
        words, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def wait(*processes):
    try:
        outputs = [process.communicate(timeout=200)[0] for process in processes]
    finally:
        for process in processes:
            process.terminate()
    assert not any(process.returncode for process in processes), "\n".join(outputs)
    return "\n".join(outputs)


def test_the_readmes_command_runs_under_accelerate_launch(home):
    road = example("README.md", "sh", "hmc-hf finetune").replace("$MODEL", GRANITE).split("\nhmc-hf ")[1:]
    assert [parse(shlex.split(line, comments=True)).command for line in road] == [
        *("inspect", "finetune", "generate", "merge", "run", "run")
    ]
    line = f"accelerate launch -m hmc_hf.{road[1]} --logging-steps 1"
    (home / "scripts").symlink_to(ROOT / "scripts")
    output = wait(shell(line, "--config_file", "hmc_hf/configs/one_device.yaml"))
    assert re.search(r"(\d+) of \1 modules patched", output)
    assert ("CPU threads in each: 1." in output) == (psutil.cpu_count(logical=False) == 1)
    losses = history(home / "tuned", "loss")
    assert len(losses) == 15 and losses[-1] < losses[0] - 0.1


def test_full_training_learns_the_demo_chats(home):
    options = {"model": GRANITE, "data": ROOT / "scripts" / "demo_chats.jsonl", "output_dir": "full"}
    options |= {"per_device_train_batch_size": 4, "max_steps": 12, "learning_rate": 1e-2, "logging_steps": 1}
    finetune(method="full", **options)
    losses = history(home / "full", "loss")
    assert len(losses) == 12 and losses[-1] < losses[0] - 0.5


def test_the_yaml_example(home):
    (home / "run.yaml").write_text(example("docs/finetuning.md", "yaml", "model:"))
    assert "are packed" in finetune(config="run.yaml")
    assert len(history(home / "granite-tuned", "eval_loss")) == 2


@pytest.mark.sweep
def test_the_configs_for_fsdp2_and_for_several_nodes(home):
    fsdp = example("docs/distributed.md", "sh", "fsdp2.yaml").replace("granite-tuned", "sharded")
    nodes = example("docs/distributed.md", "sh", "several_nodes.yaml").replace("parallel 8", "parallel 2")
    with ranks.reserved_port() as port:
        wait(shell(fsdp, "--num_processes", 2, "--main_process_port", port))
    with ranks.reserved_port() as port:
        place = ("--num_processes", 2, "--main_process_ip", "127.0.0.1", "--main_process_port", port)
        wait(*(shell(nodes, *place, "--machine_rank", rank) for rank in (0, 1)))
    # Only a sharded run has moments that are cut in two.
    for run in ("sharded", "granite-tuned"):
        index = FileSystemReader(home / run / "checkpoint-3" / "moments").read_metadata()
        assert any(len(entry.chunks) == 2 for entry in index.state_dict_metadata.values())
    torch.testing.assert_close(weights(home / "sharded"), weights(home / "granite-tuned"), rtol=0, atol=1e-4)


def execute(code, patched, result):
    if not patched:
        hmc_hf.patch_model = lambda model, **_: model
    transformers.set_seed(0)
    names = {}
    exec(code, names)
    model = names["model"]
    assert any(row.patched for row in hmc_hf.patch_report(model).rows) == patched
    torch.save({name: weight for name, weight in model.named_parameters() if weight.requires_grad}, result)


@pytest.mark.parametrize(
    ("containing", "change"),
    [
        ("SFTTrainer", ("bf16=False", "bf16=False, optim='sgd', learning_rate=0.5, router_aux_loss_coef=0")),
        ("SFTTrainer", ("bf16=False", "bf16=False, optim='sgd', learning_rate=0.5, router_aux_loss_coef=1")),
        ("Accelerator", ("AdamW(model.parameters(), lr=3e-5", "SGD(model.parameters(), lr=0.1")),
    ],
    ids=["trl", "trl_balancing", "accelerate"],
)
def test_others_trainers_learn_what_they_learn_on_stock(home, containing, change):
    """With plain SGD, so that a wrong gradient shows."""
    code = example("docs/finetuning.md", "python", containing)
    assert change[0] in code
    for patched in (False, True):
        arguments = (code.replace(*change), patched, home / f"{patched}.pt")
        ranks.run(1, execute, *arguments, environment={"HF_DATASETS_CACHE": str(home / "cache")})
    got, want = torch.load(home / "True.pt"), torch.load(home / "False.pt")
    assert got.keys() == want.keys()
    for name in want:
        assert want[name].any()
        assert_near(got[name], want[name], 1e-3, name)


def test_the_estimate_is_up_to_date():
    table = runpy.run_path(str(ROOT / "scripts" / "finetune_estimate.py"))["table"]()
    assert table in (ROOT / "docs" / "distributed.md").read_text(), "run scripts/finetune_estimate.py"


def count_bytes(result):
    """Notes what the first process holds after a step, and what it hands to collectives during one."""
    counts, stepping = Counter(), []

    def watch(owner, name, key, size):
        function = getattr(owner, name)

        def watched(*args, **kwargs):
            counts[key] += size(*args, **kwargs) if stepping else 0
            return function(*args, **kwargs)

        setattr(owner, name, watched)

    watch(
        dist,
        "all_to_all_single",
        "all-to-all",
        lambda out, rows, *_, **__: rows.nbytes * rows.is_floating_point(),
    )
    watch(dist, "all_reduce", "reduce", lambda values, *_, **__: values.nbytes)
    watch(
        collectives.DefaultAllGather,
        "__call__",
        "gather",
        lambda _, output_tensor, **__: output_tensor.nbytes,
    )
    watch(
        collectives.DefaultReduceScatter,
        "__call__",
        "reduce",
        lambda _, input_tensor, **__: input_tensor.nbytes,
    )
    step, finish = FineTuner.training_step, FineTuner.finish

    def training_step(self, model, inputs, *args):
        counts["tokens"] = inputs["input_ids"].numel()
        for layer in (module for module in model.modules() if type(module).__name__.endswith("DecoderLayer")):
            watch(
                layer, "_gradient_checkpointing_func", "kept", lambda _, streams, *__, **___: streams.nbytes
            )
        stepping.append(True)
        loss = step(self, model, inputs, *args)
        stepping.clear()
        grads = [weight.grad for weight in model.parameters() if weight.grad is not None]
        counts["state"] = sum(local(t).nbytes for t in (*model.parameters(), *grads))
        return loss

    def local(tensor):
        return tensor.to_local() if is_dtensor(tensor) else tensor

    def finishing(self):
        counts["state"] += sum(
            local(t).nbytes for moments in self.optimizer.state.values() for t in moments.values()
        )
        if self.args.process_index == 0:
            torch.save(dict(counts), result)
        finish(self)

    FineTuner.training_step, FineTuner.finish = training_step, finishing


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("devices", "group", "method"), [(2, 2, "full"), (2, 2, "lora"), (4, 2, "full"), (4, 2, "lora")]
)
@pytest.mark.sampled
def test_the_estimates_formulas_give_what_a_run_holds_and_sends(tmp_path, devices, group, method):
    model = save_model(tmp_path / "model", "deepseek_v4")
    options = {"model": model, "data": save_chats(tmp_path / "chats.jsonl"), "output_dir": tmp_path / "out"}
    options |= {"method": method, "expert_parallel": group, "activation_checkpointing": True, "max_steps": 1}
    options |= {"max_length": 48, "save_strategy": "no"} | (
        {"train_indexer": "sparse"} if method == "full" else {}
    )
    finetune(devices, prepare=(count_bytes, tmp_path / "counts.pt"), **options)
    counts, script = (
        torch.load(tmp_path / "counts.pt"),
        runpy.run_path(str(ROOT / "scripts/finetune_estimate.py")),
    )
    sizes = script["sizes_of"](transformers.AutoConfig.from_pretrained(model))
    want = script["estimate"](sizes, devices, group, counts.pop("tokens"), method == "lora", 4)
    # What a rank sends back depends on how many tokens chose its experts.
    assert counts.pop("all-to-all") == pytest.approx(want.pop("all-to-all"), rel=0.1)
    assert counts == pytest.approx(want, rel=0.02)
