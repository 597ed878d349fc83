"""Tiny models and data for the fine-tuning command, and ways to run it."""

import importlib
import itertools
import json
import os
import random
import signal

import torch
from safetensors.torch import load_file

from hmc_hf._cli import main
from hmc_hf._finetune import plot
from hmc_hf._finetune.trainer import FineTuner
from tests import ranks, tiny_models
from tests.tiny_tokenizer import tiny_tokenizer

FSDP = {
    "ACCELERATE_USE_FSDP": "true",
    "FSDP_VERSION": "2",
    "FSDP_AUTO_WRAP_POLICY": "TRANSFORMER_BASED_WRAP",
    "FSDP_RESHARD_AFTER_FORWARD": "true",
    "FSDP_CPU_RAM_EFFICIENT_LOADING": "true",
    "FSDP_STATE_DICT_TYPE": "FULL_STATE_DICT",
}
#: A run's time grows with the layers. These keep one of each kind of attention and of gate.
FEW_LAYERS = {
    name: {"num_hidden_layers": 2}
    for name in ("qwen3_moe", "granitemoe", "gpt_oss", "deepseek_v32", "jamba", "jetmoe")
}
FEW_LAYERS["deepseek_v4"] = {
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"],
    "mlp_layer_types": ["hash_moe", "moe", "moe"],
}


def save_model(folder, model_type="qwen3_moe", dtype=torch.float32, **overrides):
    tiny_models.build(model_type, dtype, **FEW_LAYERS.get(model_type, {}) | overrides).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


def save_chats(path, count=9):
    """Of uneven lengths."""
    draw = random.Random(0)

    def turn(role):
        return {"role": role, "content": " ".join(draw.choices(["one", "two", "six"], k=draw.randint(1, 6)))}

    path.write_text(
        "".join(json.dumps({"messages": [turn("user"), turn("assistant")]}) + "\n" for _ in range(count))
    )
    return path


def flags(**options):
    usual = {
        "per_device_train_batch_size": 2,
        "logging_steps": 1,
        "learning_rate": 0.01,
        "disable_tqdm": True,
    }
    return ["finetune", *(f"--{name}={value}" for name, value in (usual | options).items())]


def skip_plot(history, load, path):
    """Drawing takes a third of a tiny run."""
    path.touch()


def run_command(words, prepare):
    plot.draw = skip_plot
    if prepare:
        prepare[0](*prepare[1:])
    return main(words)


def launch(processes=1, environment=None, prepare=(), **options):
    """In new processes, each of which first calls `prepare[0]` with the rest."""
    return ranks.start(processes, run_command, flags(**options), prepare, environment=environment)


def finetune(processes=1, environment=None, prepare=(), **options):
    codes, output = launch(processes, environment, prepare, **options)
    assert not any(codes), output
    return output


def die_in(owner, name, call=1, rank=0):
    """Kills one process as it makes this call of a function."""
    owner = importlib.import_module(owner) if isinstance(owner, str) else owner
    function, calls = getattr(owner, name), iter(range(1, 10**6))

    def dying(*args, **kwargs):
        if next(calls) == call and int(os.environ.get("RANK", 0)) == rank:
            os.kill(os.getpid(), signal.SIGKILL)
        return function(*args, **kwargs)

    setattr(owner, name, dying)


def weights(folder):
    (path,) = folder.glob("*.safetensors")
    return load_file(path)


def history(folder, key):
    entries = json.loads((folder / "trainer_state.json").read_text())["log_history"]
    return torch.tensor([entry[key] for entry in entries if key in entry], dtype=torch.float64)


def assert_same_run(got, want, tolerance=0.0):
    """Weights, losses, gradient norms and expert load."""
    close = {"rtol": tolerance, "atol": tolerance / 10}
    torch.testing.assert_close(weights(got), weights(want), **close)
    for key in ("loss", "grad_norm", "eval_loss"):
        torch.testing.assert_close(history(got, key), history(want, key), **close)
    assert (got / "expert_load.json").read_text() == (want / "expert_load.json").read_text()


def contents(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def fail_in(monkeypatch, owner, name, call):
    """Ends a run in this process, as Ctrl-C does, when it makes this call of a function."""
    function, calls = getattr(owner, name), itertools.count(1)

    def failing(*args, **kwargs):
        if next(calls) == call:
            raise KeyboardInterrupt
        return function(*args, **kwargs)

    monkeypatch.setattr(owner, name, failing)


def terminate_in_step(number):
    step = FineTuner.training_step

    def signalling(self, *args):
        if self.state.global_step + 1 == number and self.args.process_index == self.args.world_size - 1:
            os.kill(os.getpid(), signal.SIGTERM)
        return step(self, *args)

    FineTuner.training_step = signalling
