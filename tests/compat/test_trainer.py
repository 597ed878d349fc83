"""Each private name that fine-tuning uses still does what it is used for."""

import ast
import inspect
import pkgutil
import re
import sys
import types

import pytest
import torch
import torch.distributed as dist
import transformers
from accelerate import Accelerator, DistributedType, PartialState
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import fully_shard
from torch.optim.lr_scheduler import LambdaLR, ReduceLROnPlateau
from transformers import Trainer
from transformers.distributed.utils import is_dtensor

from hmc_hf._cli import main
from hmc_hf._finetune.trainer import FineTuner
from hmc_patches.compat import trainer as compat
from tests import ranks
from tests.finetuning import finetune, flags, save_chats, save_model

pytestmark = pytest.mark.usefixtures("fresh_accelerate")

OURS = FineTuner.__mro__[: FineTuner.__mro__.index(Trainer)]


def test_the_tables_have_every_private_method_of_trainer_that_the_command_touches():
    private = {name for name in vars(Trainer) if re.match("_[a-z]", name)}
    defined = {name for cls in OURS for name in vars(cls)}
    nodes = (node for cls in OURS for node in ast.walk(ast.parse(inspect.getsource(cls))))
    used = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    assert private & defined == set(compat.OVERRIDDEN)
    assert private & used - defined == set(compat.CALLED)


def note_calls(path):
    """Of our overrides, when it is `Trainer` that makes them."""

    def noting(method):
        def call(*args, **kwargs):
            if inspect.currentframe().f_back.f_globals["__name__"] == Trainer.__module__:
                with path.open("a") as file:
                    print(method.__name__, file=file)
            return method(*args, **kwargs)

        return call

    for name in compat.OVERRIDDEN:
        setattr(FineTuner, name, noting(getattr(FineTuner, name)))


def test_trainer_calls_each_method_that_the_command_overrides(tmp_path):
    options = {"model": save_model(tmp_path / "model", num_hidden_layers=1), "max_steps": 2, "save_steps": 1}
    options |= {"data": save_chats(tmp_path / "chats.jsonl"), "eval_fraction": 0.2, "eval_steps": 1}
    options |= {"load_best_model_at_end": True, "include_num_input_tokens_seen": "all"}
    options["prepare"] = (note_calls, tmp_path / "calls")
    finetune(2, output_dir=tmp_path / "a", expert_parallel=2, **options)
    resumed = {"resume_from_checkpoint": tmp_path / "a/checkpoint-1", "gradient_accumulation_steps": 2}
    finetune(output_dir=tmp_path / "b", **options, **resumed)
    assert set((tmp_path / "calls").read_text().split()) == set(compat.OVERRIDDEN)


@pytest.mark.parametrize("path", compat.REQUIRED)
def test_without_a_name_the_command_says_what_to_install(path, monkeypatch, capsys):
    owner, name = re.fullmatch(r"(.*)[.:](\w+)", path).groups()
    owner = pkgutil.resolve_name(owner)
    with monkeypatch.context() as without:
        for holder in (one for one in getattr(owner, "__mro__", [owner]) if name in vars(one)):
            without.delattr(holder, name)
        assert main(flags(model="m", data="d", output_dir="o")) == 1
    package = re.match(r"\w+", path)[0]
    assert re.search(f"needs .*{name}, .* pip install '{package}==", capsys.readouterr().err)


def test_an_auto_class_tells_the_class_that_it_would_build():
    found = compat.model_class(transformers.AutoModelForCausalLM, transformers.Qwen3MoeConfig())
    assert found is transformers.Qwen3MoeForCausalLM


def test_the_environment_is_that_of_chat_templates():
    template = compat.chat_template_environment().from_string(
        "{% generation %}{{ '<é' | tojson }}{% endgeneration %}"
    )
    assert template.render() == '"<é"'  # Jinja's own filter would escape both


def test_one_device_of_several_trains(tmp_path):
    training = transformers.TrainingArguments(tmp_path, use_cpu=True, per_device_train_batch_size=3)
    training._n_gpu = 4
    assert training.train_batch_size == 12
    compat.use_one_device(training)
    assert training.train_batch_size == 3
    with pytest.raises(ImportError, match="pip install 'transformers=="):
        compat.use_one_device(types.SimpleNamespace(n_gpu=4))


def test_wrappers_add_only_their_names():
    model = torch.compile(checkpoint_wrapper(nn.Linear(1, 1, bias=False)), backend="eager")
    ((name, _),) = model.named_parameters()
    assert set(name.split(".")) == {"weight", *compat.WRAPPERS}


def optimizer_of(groups):
    return torch.optim.SGD([{"params": [nn.Parameter(torch.ones(1))]} for _ in range(groups)], lr=1.0)


@pytest.mark.filterwarnings("error")
def test_a_schedule_resumes_with_new_flags_and_other_groups():
    schedule = LambdaLR(optimizer_of(1), lambda step: 1 / (1 + step))
    compat.resume_schedule(schedule, {"last_epoch": 3})
    assert schedule.get_last_lr() == [1 / 4]
    saved = ReduceLROnPlateau(optimizer_of(2), patience=0)
    saved.step(1.0)
    schedule = ReduceLROnPlateau(optimizer_of(3), patience=0)
    compat.resume_schedule(schedule, saved.state_dict())
    assert {len(value) for value in schedule.state_dict().values() if isinstance(value, list)} == {3}
    schedule.step(2.0)
    assert schedule.get_last_lr() == [0.1] * 3


def use_the_distributed_names():
    accelerator = Accelerator(cpu=True)
    layer = nn.Linear(2, 2)
    for weight in layer.parameters():
        nn.init.constant_(weight, dist.get_rank())
    compat.hide_from_ddp(layer, ["bias"])
    nn.parallel.DistributedDataParallel(layer)
    assert (layer.weight == 0).all() and (layer.bias == dist.get_rank()).all()
    assert bool(compat.gloo_threads()) == (sys.platform == "linux")

    class Probe(nn.Linear):
        def forward(self, x):
            return x * is_dtensor(self.weight)

    sharded = [fully_shard(Probe(2, 2)) for _ in range(2)]
    assert compat.remove_fsdp_hooks(sharded[1]) and not compat.remove_fsdp_hooks(layer)
    assert [probe(torch.ones(1)).item() for probe in sharded] == [0, 1]

    compat.declare_fsdp()
    assert accelerator.distributed_type == PartialState().distributed_type == DistributedType.FSDP


def test_the_names_for_several_processes():
    ranks.run(2, use_the_distributed_names)
