import copy
import inspect
import math
import pickle

import pytest
import torch
import transformers

import hmc_hf
from tests import tiny_models
from tests.model_parity import TOLERANCE, assert_same, generate, made_once, patch, rows, tokens, train_step
from tests.parity import assert_near

both_modes = pytest.mark.parametrize("mode", ["dense", "sparse"])
main_families = pytest.mark.parametrize(
    "model_type", ["deepseek_v4", "glm5_next", "deepseek_v32", "glm_moe_dsa"]
)


def student(model_type, mode, backend="cpu", coefficient=1.0, **overrides):
    options = {"backend": backend, "train_indexer": mode, "indexer_loss_coef": coefficient}
    return made_once(
        lambda: patch(tiny_models.build(model_type, **overrides), **options), model_type, options, overrides
    )


def of_indexers(results):
    return {name: t for name, t in results.items() if ".indexer." in name}


@both_modes
@pytest.mark.parametrize(
    "model_type",
    ["deepseek_v4", "glm5_next", "deepseek_v32", "glm_moe_dsa", "hy_v4", "mistral_large4", "axk2"],
)
def test_it_adds_a_loss_that_reaches_the_indexers_alone(model_type, mode):
    model, want = student(model_type, mode, coefficient=0.5), train_step(tiny_models.build(model_type))
    got, reported = train_step(model), model(input_ids=tokens(), labels=tokens()).indexer_loss
    assert reported > 0
    assert_near(got.pop("loss") - 0.5 * reported, want.pop("loss"), 1e-6)
    learned = of_indexers(got)
    assert learned.keys() == of_indexers(dict(model.named_parameters())).keys()
    assert all(grad.any() and grad.isfinite().all() for grad in learned.values())
    assert_same({name: t for name, t in got.items() if name not in learned}, want)


def loss_from_stocks_own_tensors(model, mode, call, monkeypatch):
    """From its indexer's scores and its attention's weights. The model has one indexer, in its last layer."""
    source, seen = inspect.getmodule(model), {}
    top_k, attend = source.select_topk_indices, source.eager_attention_forward
    indexer = next(m for m in model.modules() if type(m).__name__.endswith("Indexer"))
    monkeypatch.setattr(type(indexer), "forward", inspect.unwrap(type(indexer).forward))  # with autograd
    monkeypatch.setattr(
        source, "select_topk_indices", lambda s, *a: seen.update(scores=s, k=a[0]) or top_k(s, *a)
    )
    monkeypatch.setattr(
        source, "eager_attention_forward", lambda *a, **k: seen.update(main=(a, k)) or attend(*a, **k)
    )
    model(input_ids=tokens(), use_cache=False, **call)
    scores, ((module, q, k, v, mask), options) = seen["scores"], seen["main"]
    chosen, entries = scores.isfinite(), scores.shape[-1]
    if mode == "sparse":
        chosen &= scores >= scores.topk(seen["k"]).values[..., -1:]
    v4 = model.config.model_type == "deepseek_v4"
    if mode == "dense":
        causal = (
            torch.ones(24, 24).tril().bool() & call.get("attention_mask", torch.ones(2, 24)).bool()[:, None]
        )
        visible = torch.where(chosen if v4 else causal, 0.0, -1e30)[:, None]
        mask = torch.cat((mask[..., :24], visible), -1) if v4 else visible
    weights = attend(module, q, k, v, mask, **options)[1].detach().sum(1)
    target = (weights[..., 24:] if v4 else weights.unflatten(-1, (entries, -1)).sum(-1)) * chosen
    target = target / target.sum(-1, keepdim=True).clamp(min=1e-30)
    log_shares = scores.masked_fill(~chosen, -1e30).log_softmax(-1).masked_fill(~chosen, 0)
    return (torch.xlogy(target, target) - target * log_shares).sum(), indexer


ONE_INDEXER = {
    "deepseek_v4": {
        "num_hidden_layers": 1,
        "layer_types": ["compressed_sparse_attention"],
        "mlp_layer_types": ["moe"],
    },
    "deepseek_v32": {"num_hidden_layers": 1},
    "glm5_next": {},
}


@both_modes
@pytest.mark.parametrize("model_type", ONE_INDEXER)
@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("padded", [False, True])
def test_the_loss_and_its_gradients_are_the_kl_divergence(model_type, mode, backend, padded, monkeypatch):
    call = {"attention_mask": (torch.arange(24) < torch.tensor([[24], [17]])).long()} if padded else {}
    model = student(model_type, mode, backend, **ONE_INDEXER[model_type])
    got = model(input_ids=tokens(), labels=tokens(), **call).indexer_loss
    got.backward()
    stock = tiny_models.build(model_type, **ONE_INDEXER[model_type])
    stock.set_attn_implementation("eager")
    want, _ = loss_from_stocks_own_tensors(stock, mode, call, monkeypatch)
    (want / 46).backward()
    assert_near(got, want / 46, TOLERANCE)
    assert_same(*(of_indexers({name: p.grad for name, p in m.named_parameters()}) for m in (model, stock)))


@both_modes
@main_families
def test_left_padding_changes_nothing(model_type, mode):
    model, ids = student(model_type, mode), tokens(1, 21)
    mask, positions = (torch.arange(27) >= 6).long()[None], (torch.arange(27) - 6).clamp(min=0)[None]
    padded = torch.nn.functional.pad(ids, (6, 0))
    labels = padded.masked_fill(positions == 0, -100)
    got = train_step(model, padded, attention_mask=mask, labels=labels, position_ids=positions)
    assert_same(of_indexers(got), of_indexers(train_step(model, ids)))


@both_modes
@main_families
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.sampled
def test_gradient_checkpointing(model_type, mode, reentrant):
    model = student(model_type, mode, coefficient=0.3)
    want = train_step(model)
    model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": reentrant})
    assert_same(train_step(model), want)
    # Two forward passes before one backward, with weights of their own.
    model.zero_grad()
    first, second = (model(input_ids=tokens(), labels=tokens(), use_cache=False).loss for _ in range(2))
    (0.25 * first + 0.75 * second).backward()
    assert_same(of_indexers({name: p.grad for name, p in model.named_parameters()}), of_indexers(want))


@both_modes
@pytest.mark.parametrize("model_type", ["deepseek_v4", "deepseek_v32"])
def test_packed_examples_teach_what_they_teach_alone(model_type, mode):
    model, ids = student(model_type, mode), tokens(1, 40)
    positions = torch.cat((torch.arange(13), torch.arange(27)))[None]
    call = {"cu_seq_lens_q": torch.tensor([0, 13, 40]), "position_ids": positions}
    got = of_indexers(train_step(model, ids, num_items_in_batch=38, **call))
    first, second = (train_step(model, one, num_items_in_batch=38) for one in ids.split([13, 27], 1))
    assert_same(got, {name: first[name] + second[name] for name in got})


@pytest.mark.parametrize("checkpointing", [False, True])
def test_the_trainer_accumulates_to_one_large_batch(checkpointing, tmp_path):
    def collate(examples):
        ids = torch.nn.utils.rnn.pad_sequence([one["input_ids"] for one in examples], batch_first=True)
        return {
            "input_ids": ids,
            "attention_mask": (ids > 0).long(),
            "labels": ids.masked_fill(ids == 0, -100),
        }

    def train(batch):
        model = student("deepseek_v4", "sparse")
        before = copy.deepcopy(model.state_dict())
        sizes = {"per_device_train_batch_size": batch, "gradient_accumulation_steps": 4 // batch}
        plain = {
            "optim": "sgd",
            "learning_rate": 1.0,
            "max_grad_norm": 0,
            "use_cpu": True,
            "disable_tqdm": True,
        }
        settings = transformers.TrainingArguments(
            tmp_path, max_steps=1, save_strategy="no", gradient_checkpointing=checkpointing, **sizes, **plain
        )
        data = [{"input_ids": tokens(1, length)[0]} for length in (9, 30, 17, 24)]
        transformers.Trainer(model, settings, collate, data).train()
        return of_indexers({name: t - before[name] for name, t in model.state_dict().items()})

    want = train(4)
    assert all(step.any() for step in want.values())
    assert_same(train(1), want, tolerance=2e-3)


@pytest.mark.filterwarnings("ignore::hmc_kernels.FallbackWarning")
@both_modes
@pytest.mark.parametrize("model_type", ["deepseek_v4", "deepseek_v32"])
def test_a_call_that_falls_back_teaches_the_same(model_type, mode):
    model = student(model_type, mode, attn_implementation="eager")
    assert_same(train_step(model, output_attentions=True), train_step(model))


def test_evaluation_and_generation_are_stocks():
    stock, model = tiny_models.build("deepseek_v4"), student("deepseek_v4", "sparse")
    assert inspect.signature(model.forward) == inspect.signature(stock.forward)
    assert_same(generate(model, tokens()), generate(stock, tokens()))
    assert_same(train_step(model), train_step(stock))


def test_the_output_is_a_model_output_like_any_other():
    model = pickle.loads(pickle.dumps(student("deepseek_v4", "dense")))
    assert [row.module for row in rows(model, "loss")] == [""]
    output = model(tokens(), labels=tokens(), use_cache=False)
    assert isinstance(output, transformers.modeling_outputs.MoeCausalLMOutputWithPast)
    detached = pickle.loads(pickle.dumps(torch.utils._pytree.tree_map(torch.Tensor.detach, output)))
    assert list(detached) == ["loss", "logits", "indexer_loss"]
    assert model(tokens(), labels=tokens(), use_cache=False, return_dict=False)[-1] == output.indexer_loss
    assert not rows(patch(model), "loss")
    assert "indexer_loss" not in model(tokens(), labels=tokens())


def test_it_says_when_the_loss_would_be_lost():
    model = student("deepseek_v4", "sparse")
    with pytest.warns(hmc_hf.FallbackWarning, match="without labels"):
        assert model(tokens()).indexer_loss.requires_grad
    for parameter in of_indexers(dict(model.named_parameters())).values():
        parameter.requires_grad_(False)
    with pytest.warns(hmc_hf.FallbackWarning, match="frozen"):
        train_step(model)


@pytest.mark.parametrize(
    ("model_type", "options", "message"),
    [
        ("deepseek_v4", {"train_indexer": True}, "train_indexer must be None or one of"),
        ("deepseek_v4", {"train_indexer": "dense", "indexer_loss_coef": math.nan}, "finite number"),
        ("deepseek_v4", {"indexer_loss_coef": 0.1}, "no effect by itself"),
        ("deepseek_v4", {"train_indexer": "dense", "attention": False}, "attention=False"),
        ("granitemoe", {"train_indexer": "dense"}, "needs a model with indexers"),
        ("qwen4_exp_text", {"train_indexer": "sparse"}, "keys and values differ"),
    ],
)
def test_what_cannot_be_trained_is_refused(model_type, options, message):
    model = tiny_models.build(model_type)
    with pytest.raises(ValueError, match=message):
        patch(model, **options)
    assert not any(row.patched for row in hmc_hf.patch_report(model).rows)


@pytest.mark.parametrize("patch_first", [False, True])
@pytest.mark.parametrize("model_type", ["deepseek_v4", "deepseek_v32"])
def test_peft_can_train_the_indexers_beside_adapters(model_type, patch_first):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["q_a_proj"], modules_to_save=["indexer"])
    if patch_first:
        model = peft.get_peft_model(student(model_type, "sparse"), config)
    else:
        model = patch(peft.get_peft_model(tiny_models.build(model_type), config), train_indexer="sparse")
    got = {
        name.removeprefix("base_model.model.").replace("modules_to_save.default.", ""): t
        for name, t in train_step(model).items()
    }
    assert_same(of_indexers(got), of_indexers(train_step(student(model_type, "sparse"))))


@pytest.mark.sweep
@pytest.mark.slow
def test_it_compiles():
    torch.compiler.reset()
    model = student("deepseek_v4", "sparse", **ONE_INDEXER["deepseek_v4"])
    call = {"cu_seq_lens_q": torch.tensor([0, 13, 40])}
    want = train_step(model, tokens(1, 40), **call)
    model.compile(backend="aot_eager", fullgraph=True)
    assert_same(train_step(model, tokens(1, 40), **call), want)


def test_the_mode_can_change_after_accelerate_has_wrapped_the_model(monkeypatch):
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState, PartialState

    def prepare(model):
        return Accelerator(cpu=True, mixed_precision="bf16").prepare(model)

    def indexer_loss(model):
        return model(input_ids=tokens(), labels=tokens()).get("indexer_loss")

    for state in (AcceleratorState, PartialState):  # they are shared by the whole process
        monkeypatch.setattr(state, "_shared_state", {})
    model, want = (
        prepare(student("deepseek_v4", "dense")),
        indexer_loss(prepare(student("deepseek_v4", "sparse"))),
    )
    assert indexer_loss(model) != want
    assert indexer_loss(patch(model, backend="cpu", train_indexer="sparse")) == want
    assert rows(model, "loss")[0].patched
    assert indexer_loss(patch(model)) is None
    with pytest.raises(ValueError, match=r"before accelerator\.prepare"):
        patch(prepare(tiny_models.build("deepseek_v4")), train_indexer="dense")
