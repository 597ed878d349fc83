"""The terms of the command's loss in every combination, beside their sum over examples that are run alone."""

import copy
import functools
import itertools
import json

import pytest
import torch

import hmc_hf
from hmc_hf._cli import main
from hmc_hf._finetune.data import load_examples, pack
from hmc_hf._from_pretrained import load_unpatched
from tests.finetuning import flags, history, save_chats, save_model
from tests.parity import assert_near
from tests.tiny_tokenizer import tiny_tokenizer

pytestmark = pytest.mark.usefixtures("fresh_accelerate", "no_plot")

LENGTH, BALANCING, INDEXING = 128, 0.7, 0.3
#: Whether the family has a balancing loss, and whether it has indexers.
FAMILIES = {
    "qwen3_moe": (True, False),
    "deepseek_v4": (True, True),
    "deepseek_v32": (False, True),
    "qwen3_vl_moe": (True, False),
    "jetmoe": (True, False),
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def save(model_type):
        home = tmp_path_factory.mktemp(model_type)
        return save_model(home / "model", model_type), save_chats(home / "c.jsonl", 6)

    return save


def rows_of(data, packing):
    """Each row as a list of its examples' ids and labels."""
    rows = load_examples([str(data)], tiny_tokenizer(), max_length=LENGTH).dataset
    for row in pack(rows, LENGTH) if packing else rows:
        starts = [at for at, position in enumerate(row.get("position_ids", [0])) if position == 0]
        cut = (torch.tensor(row[column]).tensor_split(starts[1:]) for column in ("input_ids", "labels"))
        yield list(zip(*cut, strict=True))


def balancing_loss(router_logits, top_k):
    """The experts' shares of the choices, times their mean probabilities."""
    probabilities = torch.cat(router_logits).softmax(-1)
    experts = probabilities.shape[1]
    choices = probabilities.topk(top_k).indices.flatten().bincount(minlength=experts)
    return experts * (choices / len(probabilities) * probabilities.mean(0)).sum()


def written_out(stock, batches, smoothing, balances, teacher):
    """Stock has no indexers' loss. That of one example comes from `teacher`, which shares its weights."""
    total, targets = 0, 0
    for batch in batches:
        router_logits, count = [], 0
        for ids, labels in itertools.chain(*batch):
            output = stock(ids[None], use_cache=False, **{"output_router_logits": True} if balances else {})
            scores, wanted = output.logits[0, :-1].log_softmax(-1), labels[1:]
            scores, wanted = scores[wanted != -100], wanted[wanted != -100]
            total -= (1 - smoothing) * scores.gather(1, wanted[:, None]).sum() + smoothing * scores.mean(
                1
            ).sum()
            router_logits += output.router_logits if balances else ()
            count += len(wanted)
            if teacher:
                total += INDEXING * len(wanted) * teacher(ids[None], labels=labels[None]).indexer_loss
        if balances:
            top_k = stock.config.get_text_config().num_experts_per_tok
            total += BALANCING * count * balancing_loss(router_logits, top_k)
        targets += count
    return total / targets


@functools.lru_cache(1)
def expected_step(model, data, model_type, smoothing, packing, size):
    """Stock with its gradients, and its loss."""
    stock, teacher, (balances, indexes) = load_unpatched(model)[0].train(), None, FAMILIES[model_type]
    if indexes:
        twin = copy.deepcopy(stock, {id(weight): weight for weight in stock.parameters()})
        teacher = hmc_hf.patch_model(twin, train_indexer="sparse")
    rows = list(rows_of(data, packing))
    batches = [rows[start : start + size] for start in range(0, len(rows), size)]
    loss = written_out(stock, batches, smoothing, balances, teacher)
    loss.backward()
    return stock, loss


EVERY = list(itertools.product((0, 0.2), (False, True), (1, 2), (False, True)))


@pytest.mark.parametrize(
    ("model_type", "smoothing", "packing", "accumulates", "fused"),
    [
        *((name, *one) for name in ("qwen3_moe", "deepseek_v4") for one in EVERY),
        ("deepseek_v32", 0.2, True, 1, True),
        ("deepseek_v32", 0, False, 2, False),
        ("qwen3_vl_moe", 0.2, False, 2, True),
        ("qwen3_vl_moe", 0.2, True, 1, False),
        ("jetmoe", 0.2, True, 1, True),
    ],
)
@pytest.mark.sampled
def test_a_step_is_the_sum_written_out(
    saved, tmp_path, launches, model_type, smoothing, packing, accumulates, fused
):
    (model, data), (balances, indexes) = saved(model_type), FAMILIES[model_type]
    rows = list(rows_of(data, packing))
    size = -(-len(rows) // accumulates)
    assert len({sum(len(ids) for ids, _ in row) for row in rows[:size]}) > 1  # or nothing would be padded
    options = {"model": model, "data": data, "output_dir": tmp_path, "method": "full", "max_length": LENGTH}
    options |= {"optim": "sgd", "learning_rate": 1, "max_grad_norm": 0, "max_steps": 1, "save_strategy": "no"}
    options |= {"per_device_train_batch_size": size, "train_sampling_strategy": "sequential"}
    options |= {"label_smoothing_factor": smoothing, "packing": packing, "fused_loss": fused}
    options |= {"gradient_accumulation_steps": accumulates, "router_aux_loss_coef": BALANCING * balances}
    options |= {"train_indexer": "sparse", "indexer_loss_coef": INDEXING} if indexes else {}
    assert main(flags(**options)) == 0
    assert bool(launches["cross_entropy"]) == fused

    stock, loss = expected_step(model, data, model_type, smoothing, packing, size)
    assert_near(history(tmp_path, "loss")[0], loss, 1e-5)
    after = load_unpatched(tmp_path)[0].state_dict()
    for name, weight in stock.named_parameters():
        want = torch.zeros_like(weight) if weight.grad is None else weight.grad
        torch.testing.assert_close(
            weight - after[name], want, rtol=0, atol=1e-3 * want.abs().max() + 1e-6, msg=name
        )


def test_the_held_out_loss_is_the_plain_cross_entropy(saved, tmp_path):
    model, data = saved("qwen3_moe")
    options = {"model": model, "data": data, "eval_data": data, "output_dir": tmp_path, "packing": True}
    options |= {"label_smoothing_factor": 0.5, "router_aux_loss_coef": 1, "learning_rate": 0, "max_steps": 1}
    assert main(flags(**options, max_length=LENGTH, include_num_input_tokens_seen="non_padding")) == 0
    want = written_out(load_unpatched(model)[0], [list(rows_of(data, False))], 0, False, None)
    assert_near(history(tmp_path, "eval_loss")[0], want, 1e-5)
    load = torch.tensor(json.loads((tmp_path / "expert_load.json").read_text()))
    assert 2 * history(tmp_path, "num_input_tokens_seen")[0] == load[0].sum()
