"""Models that users shard themselves, on two real processes, beside one stock model on both their batches."""

import warnings

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from accelerate import Accelerator, DistributedType, PartialState
from transformers.distributed import DistributedConfig
from transformers.distributed.utils import is_dtensor

import hmc_hf
from hmc_hf._finetune.ranks import shard_on_cpus_too
from hmc_kernels._backends.cpu import library
from hmc_patches.modules.expert_parallel import Transfer
from tests import ranks, tiny_models
from tests.finetuning import FSDP, save_model
from tests.model_parity import assert_same, rows, tokens, train_step

pytestmark = pytest.mark.slow
Auto = transformers.AutoModelForCausalLM


def adapt(model):
    torch.manual_seed(0)
    stacks = ["experts.gate_up_proj", "experts.down_proj"]
    config = peft.LoraConfig(r=3, target_modules=[], target_parameters=stacks, init_lora_weights=False)
    return peft.get_peft_model(model, config)


def whole(results):
    return {name: t.full_tensor() if is_dtensor(t) else t for name, t in results.items()}


def batches():
    """The second process has one token to learn from, so most experts are idle there."""
    return tokens(), tokens(1, 2, seed=1)


def steps_of(stock):
    return [train_step(stock.train(), ids) for ids in batches()]


def compare(model, wants):
    with warnings.catch_warnings():
        warnings.simplefilter("error", hmc_hf.FallbackWarning)
        got = whole(train_step(model.train(), batches()[dist.get_rank()]))
    own = wants[dist.get_rank()]
    want = {
        name: own[name] if name in ("loss", "logits") else (wants[0][name] + wants[1][name]) / 2
        for name in own
    }
    assert_same({"logits": own["logits"]} | got, want)
    assert all(row.patched for row in rows(model, "gate", "experts", "hyper_connection", "attention"))


def load_expert_parallel(path):
    stock = Auto.from_pretrained(path)
    with torch.no_grad():
        logits = stock(tokens()).logits
    plain, adapted = steps_of(stock), steps_of(adapt(stock))
    for implementation in ("auto", "hmc_hf"):
        sharding = DistributedConfig(fsdp_size=2, ep_size=2, ep_implementation=implementation)
        model = hmc_hf.patch_model(Auto.from_pretrained(path, distributed_config=sharding), strict=True)
        compare(model, plain)
        for patch_first in (False, True):
            model = Auto.from_pretrained(path, distributed_config=sharding)
            model = adapt(hmc_hf.patch_model(model)) if patch_first else hmc_hf.patch_model(adapt(model))
            compare(model, adapted)
            factors = [weight for weight in model.parameters() if weight.requires_grad]
            assert all(2 * factor.to_local().numel() == factor.numel() for factor in factors)
    model = hmc_hf.unpatch_model(hmc_hf.from_pretrained(path, distributed_config=sharding))
    with pytest.warns(hmc_hf.FallbackWarning, match="do not overlap its products: they are not patched"):
        got = model.eval()(tokens()).logits
    assert_same({"logits": got}, {"logits": logits})


@pytest.mark.parametrize("model_type", ["gpt_oss", "deepseek_v4"])
@pytest.mark.sampled("deepseek_v4")
def test_a_model_loaded_with_expert_parallelism_patches(model_type, tmp_path):
    ranks.run(2, load_expert_parallel, save_model(tmp_path, model_type))


def exchange(path):
    sharding = DistributedConfig(fsdp_size=2, ep_size=2, ep_implementation="hmc_hf")
    model, stock = hmc_hf.from_pretrained(path, distributed_config=sharding), Auto.from_pretrained(path)
    with torch.no_grad():
        model(tokens())  # FSDP's first call must be its root's
    block, whole_block = model.model.layers[0].mlp.experts, stock.model.layers[0].mlp.experts
    events = []
    for name in ("launch", "wait"):
        setattr(Transfer, name, noting(events, name[0], getattr(Transfer, name)))
    library.launch = noting(events, "P", library.launch)
    count = 0 if dist.get_rank() else 9
    indices = torch.randint(3, (count, 2))  # the second process has no tokens, and none come to its experts
    leaves = (
        torch.randn(count, stock.config.hidden_size).requires_grad_(),
        torch.rand(count, 2).requires_grad_(),
    )
    y = block(leaves[0], indices, leaves[1])
    y.square().sum().backward()
    # Every transfer of a pass is under way before its first product, or begins before its next one.
    assert "".join(events) == 2 * ("llll" + "wPl" * 4 + "wwww")
    results = {"y": y, "x": leaves[0].grad.clone(), "weights": leaves[1].grad.clone()}
    if count:
        want = whole_block(leaves[0], indices, leaves[1])
        grads = torch.autograd.grad(want.square().sum(), leaves)
        assert_same(results, {"y": want, "x": grads[0], "weights": grads[1]})
    assert bool(block.down_proj.grad.to_local().any()) == bool(count)


def noting(events, letter, function):
    def noted(*args, **kwargs):
        events.append(letter)
        return function(*args, **kwargs)

    return noted


def test_transfers_overlap_products_even_with_a_process_that_has_no_tokens(tmp_path):
    tiny_models.build("qwen3_moe").save_pretrained(tmp_path)
    ranks.run(2, exchange, tmp_path)


def prepare_with_accelerate(path, sharded):
    PartialState(cpu=True)
    model = hmc_hf.patch_model(Auto.from_pretrained(path), fused_loss=True)
    accelerator = Accelerator(cpu=True)
    if sharded:
        shard_on_cpus_too(
            transformers.TrainingArguments(use_cpu=True, accelerator_config={"use_configured_state": True})
        )
        assert accelerator.distributed_type == DistributedType.FSDP
    model, _ = accelerator.prepare(model, torch.optim.SGD(model.parameters()))
    assert all(map(is_dtensor, model.parameters())) == sharded
    stock = tiny_models.build("deepseek_v3")
    torch.testing.assert_close(
        dict(accelerator.unwrap_model(model).named_buffers()), dict(stock.named_buffers())
    )
    compare(model, steps_of(stock if sharded else Wrapped(stock)))


class Wrapped(torch.nn.Module):
    """It has DDP's names for the parameters."""

    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, **inputs):
        return self.module(**inputs)


@pytest.mark.parametrize("sharded", [False, True], ids=["ddp", "fsdp2"])
def test_patched_before_prepare_every_process_gets_the_first_ones_buffers(sharded, tmp_path):
    tiny_models.build("deepseek_v3").save_pretrained(tmp_path)
    ranks.run(2, prepare_with_accelerate, tmp_path, sharded, environment=FSDP if sharded else None)
