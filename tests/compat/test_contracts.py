"""Each private name still does what we use it for."""

import accelerate
import peft
import pytest
import torch
import transformers
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.distributed.tensor import DTensor
from torch.nn.modules import module as shared
from transformers.core_model_loading import MergeModulelist, WeightConverter
from transformers.distributed import DistributedConfig

import hmc_hf
from hmc_hf._quantized.quantizer import Quantizer
from hmc_patches.compat import accelerate as of_accelerate
from hmc_patches.compat import peft as of_peft
from hmc_patches.compat import torch as of_torch
from hmc_patches.compat import transformers as of_transformers
from hmc_patches.compat.fsdp import is_fsdp, strided_shard
from tests import ranks, tiny_models
from tests.model_parity import tokens
from tests.quantized_models import load, logits, tensors_in

Auto = transformers.AutoModelForCausalLM


def build(**options):
    return tiny_models.build("qwen3_moe", num_hidden_layers=1, **options)


def spy(monkeypatch, owner, names):
    calls = []
    for name in names:
        stock = getattr(owner, name)
        monkeypatch.setattr(
            owner, name, lambda *a, name=name, stock=stock, **k: calls.append(name) or stock(*a, **k)
        )
    return calls


def test_a_modules_tables_are_what_it_reads():
    module, weight, child = nn.BatchNorm1d(2, affine=False), nn.Parameter(torch.ones(2)), nn.ReLU()
    assert of_torch.own_parameters(module) == {"weight": None, "bias": None}
    assert vars(module)[of_torch.BUFFERS]["running_mean"] is module.running_mean
    vars(module).update({of_torch.PARAMETERS: {"weight": weight}, of_torch.CHILDREN: {"child": child}})
    assert (
        module.weight is weight
        and module.child is child
        and of_torch.own_children(module) == {"child": child}
    )


def test_casts_and_compiled_calls_pass_through_a_module(monkeypatch):
    module, calls = nn.Linear(2, 2), spy(monkeypatch, nn.Linear, [of_torch.APPLY])
    module.half().compile(backend="eager")
    assert calls and of_torch.COMPILED_CALL in vars(module)


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_every_kind_of_hook_shows(kind, monkeypatch):
    monkeypatch.setattr(shared, "_global_is_full_backward_hook", None)  # which would stay set
    module = nn.ReLU()
    with getattr(module, f"register_{kind}_hook")(print):
        assert of_torch.has_hooks(module) and of_torch.hooks_of(module) == [print]
    with getattr(shared, f"register_module_{kind}_hook")(print):
        assert of_torch.has_global_hooks()
    assert not (of_torch.has_hooks(module) or of_torch.has_global_hooks())


def test_the_class_of_fake_tensors():
    with FakeTensorMode():
        assert (type(torch.ones(1)),) == of_torch.FAKE_TENSORS


def test_accelerate_keeps_its_hook_and_the_forward_on_the_instance():
    module = nn.Linear(2, 2)
    before = set(vars(module))
    add_hook_to_module(module, AlignDevicesHook("cpu", offload=True))
    assert set(vars(module)) - before == set(of_accelerate.WRAPPING)
    assert of_accelerate.hook_setting(module, "offload") is True
    assert of_accelerate.hook_setting(module, "execution_device") == "cpu"
    module = add_hook_to_module(nn.ReLU(), accelerate.hooks.ModelHook())
    vars(module)[of_accelerate.OLD_FORWARD] = lambda x: "ours"
    assert module(torch.ones(1)) == "ours"


@pytest.mark.parametrize("name", [of_transformers.ATTENTION, of_transformers.EXPERTS_IMPLEMENTATION])
def test_selecting_reaches_one_copy_of_a_config(name):
    config = tiny_models.tiny_config("qwen3_vl_moe")
    chosen = of_transformers.selecting(config, name, "other")
    assert getattr(chosen, name) == "other"
    assert "other" not in (getattr(config, name), getattr(chosen.text_config, name))


def test_a_config_says_what_was_asked_for_and_experts_call_their_gate(monkeypatch):
    model = Auto.from_config(build().config, attn_implementation="eager", experts_implementation="batched_mm")
    assert getattr(model.config, of_transformers.ATTENTION) == "eager"
    assert getattr(model.config, of_transformers.EXPERTS_IMPLEMENTATION) == "batched_mm"
    calls = spy(monkeypatch, type(model.model.layers[0].mlp.experts), [of_transformers.APPLY_GATE])
    logits(model)
    assert calls


def test_a_model_saves_by_the_conversions_that_it_was_loaded_with(tmp_path):
    build().save_pretrained(tmp_path)
    model = Auto.from_pretrained(tmp_path)
    saved = of_transformers.as_saved(model, vars(model)[of_transformers.CONVERSIONS], model.state_dict())
    assert saved.keys() == tensors_in(tmp_path).keys() != model.state_dict().keys()
    vars(model)[of_transformers.CONVERSIONS] = []
    model.save_pretrained(tmp_path)
    assert tensors_in(tmp_path).keys() == model.state_dict().keys()
    converter = WeightConverter("experts.*.w", "experts.w", [MergeModulelist(0)])
    assert of_transformers.patterns_of(converter) == (["experts.*.w"], ["experts.w"])


def test_what_a_model_says_of_itself():
    model = tiny_models.build("deepseek_v3")
    assert "e_score_correction_bias" in of_transformers.kept_in_float32(model)
    assert any("layers" in pattern for pattern in of_transformers.ignored_on_load(model))
    assert any("experts" in rule for rule in getattr(model, of_transformers.EP_PLAN))
    assert of_transformers.has_model_for(Auto, model.config)
    assert not of_transformers.has_model_for(Auto, transformers.ViTConfig())
    assert not getattr(model, of_transformers.HAS_ADAPTERS)
    model.add_adapter(peft.LoraConfig(target_modules=["o_proj"]))
    assert getattr(model, of_transformers.HAS_ADAPTERS)


def test_a_marked_module_is_not_initialized():
    model = build()
    for module, marked in ((model.lm_head, True), (model.model.embed_tokens, False)):
        setattr(module, of_transformers.IS_INITIALIZED, marked)
        module.weight = nn.Parameter(torch.ones_like(module.weight))
    model.initialize_weights()
    assert model.lm_head.weight.eq(1).all() and not model.model.embed_tokens.weight.eq(1).any()


def test_transformers_calls_the_quantizers_methods_and_marks_its_config(monkeypatch, tmp_path):
    hmc_hf.quantize_model(build()).save_pretrained(tmp_path)
    calls = spy(monkeypatch, Quantizer, of_transformers.OVERRIDDEN)
    model = load(tmp_path)
    assert getattr(model.config, of_transformers.IS_QUANTIZED)
    model.dequantize()
    assert tuple(calls) == of_transformers.OVERRIDDEN


def test_an_absent_file_is_none(tmp_path):
    with pytest.raises(OSError, match="absent"):
        transformers.utils.cached_file(tmp_path, "absent")
    assert transformers.utils.cached_file(tmp_path, "absent", **of_transformers.none_if_absent()) is None


def test_the_arguments_of_a_mask():
    model = build().eval()
    cache = model(tokens(1, 5), use_cache=True).cache
    call = {"inputs_embeds": torch.zeros(1, 3, 1), "attention_mask": None, "layer_idx": 0}
    found = of_transformers.mask_arguments(model.config, **call, cache=cache, position_ids=None)
    assert found == (False, None, None, 3, 8, 5, 0)
    found = of_transformers.mask_arguments(
        model.config, **call, cache=None, position_ids=torch.tensor([[0, 1, 0]])
    )
    assert found[2].tolist() == [[0, 0, 1]]


def test_pefts_tuners_and_wrappers(monkeypatch):
    calls = spy(monkeypatch, peft.LoraModel, [of_peft.BEFORE_INJECTION, of_peft.BEFORE_MERGE])
    config = peft.LoraConfig(target_modules=[], target_parameters=["experts.down_proj", "gate.weight"])
    tuner = peft.get_peft_model(build(), config).base_model
    assert calls == [of_peft.BEFORE_INJECTION]
    block = tuner.model.model.layers[0].mlp
    assert of_peft.adapts_a_stack(block.experts) and not of_peft.adapts_a_stack(block.gate)
    with pytest.raises(ValueError, match="mixed adapter batches"):
        of_peft.check_forward_args(block.experts, torch.ones(1, 1), adapter_names=["default"])
    tuner.merge_adapter()
    assert calls[1:] == [of_peft.BEFORE_MERGE]
    resolved = of_peft.resolved_config(tuner, build(), peft.LoraConfig(target_modules="all-linear"))
    assert of_peft.is_target(tuner, resolved, "model.layers.0.self_attn.q_proj")
    assert not of_peft.is_target(tuner, resolved, "lm_head")


def shard(path):
    model = Auto.from_pretrained(path, distributed_config=DistributedConfig(fsdp_size=2, ep_size=2))
    block = model.model.layers[0].mlp
    assert vars(block.experts)[of_transformers.IS_EXPERT_PARALLEL] and is_fsdp(model) and not is_fsdp(block)
    mesh = of_transformers.implementation_of(block.experts).ep_mesh
    assert mesh.size() == 2 and of_transformers.implementation_of(block) is None
    own = torch.tensor([0.0, 2.0, 4.0]) + mesh.get_local_rank()
    whole = DTensor.from_local(own, mesh, [strided_shard(0, 3)], shape=(6,), stride=(1,)).full_tensor()
    assert whole.tolist() == list(range(6))


@pytest.mark.slow
def test_sharded_modules_and_tensors(tmp_path):
    build().save_pretrained(tmp_path)
    ranks.run(2, shard, tmp_path)
