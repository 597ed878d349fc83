"""Every way of generating gives stock's tokens and logits, in one launch for each step."""

import copy

import peft
import pytest
import torch
from transformers import ContinuousBatchingConfig, DynamicCache, GenerationConfig

import hmc_hf
from hmc_kernels._backends.cpu import library
from tests import tiny_models
from tests.decoding.steps import KINDS, Session, assert_in_step, assert_one_launch, reasons
from tests.model_parity import TOLERANCE, assert_same, generate, padded, patch, tokens, twins
from tests.parity import assert_near, relative_error

NAMED = (*KINDS, "qwen2_moe", "qwen3_moe", "mixtral", "olmoe", "glm4_moe", "minimax_m2")
every_kind = pytest.mark.parametrize("model_type", KINDS)


@pytest.mark.parametrize("model_type", NAMED)
def test_a_step_is_one_launch_past_every_window_and_group(model_type, launches):
    stock, patched = twins(model_type)
    assert_same(
        generate(patched, **padded(7, (0, 5, 2)), steps=14), generate(stock, **padded(7, (0, 5, 2)), steps=14)
    )
    assert launches["step"] == 13
    got, want = Session(patched), Session(stock)
    assert_in_step(got, want, 1)
    assert_near(assert_one_launch(got, launches), want.step(), TOLERANCE)


@every_kind
def test_on_every_build_the_launch_gives_the_bits_of_the_recorded_step(model_type, cpu_build):
    stock, patched = twins(model_type)
    first = generate(patched, tokens(2, 9), steps=3)
    assert_same(first, generate(stock, tokens(2, 9), steps=3))
    assert torch.equal(generate(patched, tokens(2, 9), steps=3)["logits"], first["logits"])


def test_a_model_that_is_wide_enough_for_all_threads_gives_the_same_bits_on_any():
    sizes = {"hidden_size": 512, "intermediate_size": 256, "num_hidden_layers": 2, "vocab_size": 2048}
    patched, found = patch(tiny_models.build("granitemoe", **sizes)), []
    for threads in (1, 2, 5):
        torch.set_num_threads(threads)
        found.append(generate(patched, tokens(2, 9))["logits"])
    assert torch.equal(found[0], found[1]) and torch.equal(found[0], found[2])


@pytest.mark.parametrize(
    ("model_type", "dtype"), [*((name, torch.bfloat16) for name in KINDS), ("granitemoe", torch.float16)]
)
def test_sixteen_bits_round_no_worse_than_the_modules_do(model_type, dtype, launches):
    options = {
        "num_experts_per_tok": 8,
        "n_group": 1,
        "topk_group": 1,
        "index_topk": 64,
    }  # no choice can flip
    declared = vars(tiny_models.tiny_config(model_type))
    options = {name: value for name, value in options.items() if declared.get(name)}
    stock, patched = twins(model_type, dtype, **options)
    sessions = [
        Session(model) for model in (patched, patch(copy.deepcopy(stock), decoding=False), stock.float())
    ]
    got, by_module, exact = (torch.cat([session.step() for _ in range(6)]) for session in sessions)
    assert launches["step"] == 6 and got.dtype == by_module.dtype
    assert relative_error(got, exact) < 1.5 * relative_error(by_module, exact)


@every_kind
def test_beams(model_type, launches):
    stock, patched = twins(model_type)
    assert_same(generate(patched, **padded(9), num_beams=3), generate(stock, **padded(9), num_beams=3))
    assert launches["step"] == 4


@every_kind
@pytest.mark.parametrize("drafts", ["assistant", "lookup"])
def test_drafts_that_are_partly_rejected(model_type, drafts, launches):
    stock, patched = twins(model_type)
    prompt = generate(stock, tokens(1, 6), steps=8)["tokens"]
    prompt = torch.cat((prompt, prompt[:, :7]), 1)
    options = {"prompt_lookup_num_tokens": 3, "max_matching_ngram_size": 1}
    if drafts == "assistant":
        options = {"assistant_model": copy.deepcopy(patched).eval(), "num_assistant_tokens": 3}
        options["assistant_model"].generation_config.assistant_confidence_threshold = 0
        options["assistant_model"].model.norm.weight.data[::5] *= 3
    assert_same(generate(patched, prompt, steps=10, **options), generate(stock, prompt, steps=10))
    assert launches["step"] and not reasons(patched)


def test_sampling_draws_stocks_tokens():
    found = []
    for model in twins("qwen3_moe"):
        torch.manual_seed(0)
        found.append(
            model.eval().generate(
                tokens(2, 5), do_sample=True, top_k=5, max_new_tokens=6, num_return_sequences=2
            )
        )
    assert torch.equal(*found)


@every_kind
def test_a_second_turn_with_padding_in_the_middle(model_type):
    def converse(model):
        cache, first = DynamicCache(config=model.config), padded(9)
        answer = generate(model, **first, cache=cache)["tokens"]
        reply = padded(4, (2, 0))
        mask = torch.cat((first["attention_mask"], torch.ones(2, 5).long(), reply["attention_mask"]), 1)
        return generate(model, torch.cat((answer, reply["ids"]), 1), attention_mask=mask, cache=cache)

    stock, patched = twins(model_type)
    assert_same(converse(patched), converse(stock))
    sparse = model_type in ("deepseek_v32", "deepseek_v4")
    assert reasons(patched) == (
        {"": "it has sparse attention, and padding that is not all on the left"} if sparse else {}
    )


@every_kind
def test_several_tokens_embeddings_and_a_tuple(model_type, launches):
    stock, patched = twins(model_type)
    got, want = Session(patched, 2), Session(stock, 2)
    for count in (5, 1, 5, 13):
        assert_in_step(got, want, 1, count=count)
    assert launches["step"] == 4
    with torch.inference_mode():
        for embeddings in torch.randn(2, 2, 1, stock.config.hidden_size)[: 2 * (model_type != "deepseek_v4")]:
            ours, theirs = (
                s.model(inputs_embeds=embeddings, cache=s.cache, return_dict=False) for s in (got, want)
            )
            assert type(ours) is tuple and ours[1] is got.cache and len(ours) == len(theirs)
            assert_near(ours[0], theirs[0], TOLERANCE)


def test_a_window_in_the_mask_alone():
    """A cache that was made without the config keeps every key."""
    stock, patched = twins("gpt_oss")
    assert_same(*(generate(model, **padded(20), cache=DynamicCache()) for model in (patched, stock)))
    assert not reasons(patched)


def test_clipped_queries_and_keys():
    stock, patched = twins("olmoe", clip_qkv=0.3)
    assert_in_step(Session(patched), Session(stock))
    assert not reasons(patched)


def by_module_twin(model):
    twin = copy.deepcopy(model)
    activations = any(row.activations for row in hmc_hf.patch_report(model).rows)
    return patch(twin, decoding=False, activations="int8" if activations else None)


@pytest.mark.parametrize(
    ("model_type", "format", "activations"),
    [
        *(("granitemoe", format, None) for format in ("mxfp8", "mxfp4", "nvfp4", "int8", "int4")),
        *(("granitemoe", format, "int8") for format in ("mxfp4", "nvfp4", "int8", "int4")),
        *((name, format, None) for name in KINDS[1:] for format in ("mxfp8", "int4")),
    ],
)
def test_packed_weights(model_type, format, activations, launches):
    model = tiny_models.build(model_type, **({"kv_lora_rank": 32} if "v3" in model_type else {}))
    patch(hmc_hf.quantize_model(model, format=format), activations=activations)
    got, want = Session(model, 2), Session(by_module_twin(model), 2)
    got.step(), want.step()
    assert_near(assert_one_launch(got, launches), want.step(), 0.05 if activations else TOLERANCE)


def with_lora(model, **options):
    torch.manual_seed(1)
    stacks = ["experts.gate_up_proj", "experts.down_proj"]
    linears = {
        name.rpartition(".")[2]
        for name, module in model.named_modules()
        if "_proj" in name and isinstance(module, torch.nn.Linear)
    }
    config = peft.LoraConfig(
        r=3,
        lora_alpha=2,
        target_modules=sorted(linears - {"o_a_proj"}),
        target_parameters=stacks,
        init_lora_weights=False,
        **options,
    )
    return peft.get_peft_model(model, config)


@every_kind
def test_unmerged_lora(model_type, launches):
    stock, patched = twins(model_type)
    got, want = Session(with_lora(patched), 2), Session(with_lora(stock), 2)
    assert_in_step(got, want)
    assert_near(assert_one_launch(got, launches), want.step(), TOLERANCE)


def test_lora_on_packed_weights(launches):
    model = with_lora(patch(hmc_hf.quantize_model(tiny_models.build("granitemoe"), format="int4")))
    got, want = Session(model), Session(by_module_twin(model))
    assert_in_step(got, want)
    assert_near(assert_one_launch(got, launches), want.step(), TOLERANCE)


@pytest.mark.parametrize("model_type", ["granitemoe", "deepseek_v3"])
def test_continuous_batching_runs_on_our_kernels(model_type, launches):
    prompts = [tokens(1, length, length)[0].tolist() for length in (5, 9, 14)]
    found = []
    for model in twins(model_type):
        config = GenerationConfig(max_new_tokens=5, do_sample=False, eos_token_id=-1)
        limits = ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=64)
        results = model.eval().generate_batch(prompts, config, limits, progress_bar=False, warmup=False)
        found.append([result.generated_tokens for result in results.values()])
    assert found[0] == found[1] and [len(answer) for answer in found[0]] == [5] * 3
    assert launches["attention"] >= 5 * model.config.num_hidden_layers and launches["moe"]


def test_an_interrupt_ends_the_step_and_leaves_the_cache_whole(monkeypatch):
    stock, patched = twins("granitemoe")
    got, want, launch = Session(patched), Session(stock), library.launch
    assert_in_step(got, want)

    def interrupted(*args):
        launch(*args)
        raise KeyboardInterrupt

    with monkeypatch.context() as context, pytest.raises(KeyboardInterrupt):
        context.setattr(library, "launch", interrupted)
        got.step()
    got.seed -= 1
    assert_in_step(got, want)


@pytest.mark.parametrize("steps_before", [0, 2])
def test_an_id_out_of_range_raises_stocks_error(steps_before):
    stock, patched = twins("granitemoe")
    got, want = Session(patched), Session(stock)
    assert_in_step(got, want, steps_before)
    with torch.no_grad(), pytest.raises(IndexError):
        patched(input_ids=torch.tensor([[10**6]]), cache=got.cache)
    assert_in_step(got, want)
    assert not reasons(patched)
