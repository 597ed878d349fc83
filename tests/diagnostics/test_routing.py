"""The experts' load in a profile."""

import io

import pytest
import torch
from matplotlib import image

import hmc_hf
from hmc_hf._profiling import routing
from tests import tiny_models
from tests.model_parity import generate, patch, tokens, train_step


def picks(model, ids):
    """From the logits of stock's gates."""
    logits = model(ids, output_router_logits=True).router_logits
    chosen = (layer.topk(model.config.num_experts_per_tok).indices.flatten() for layer in logits)
    return [layer.bincount(minlength=logits[0].shape[1]).tolist() for layer in chosen]


@pytest.mark.parametrize("checkpointing", [False, True])
def test_the_load_is_what_the_gates_chose(checkpointing):
    model = tiny_models.build("qwen3_moe")
    want = picks(model, tokens())
    if checkpointing:
        model.activation_checkpointing_enable()
    with hmc_hf.profile(patch(model)) as found:
        train_step(model)
    assert [counts.tolist() for counts in found.expert_load.values()] == want
    assert all(model.get_submodule(name).num_experts == len(want[0]) for name in found.expert_load)


def test_decoding_counts_every_token(monkeypatch):
    monkeypatch.setattr(routing, "_MOST_PENDING", 3)
    model = patch(tiny_models.build("qwen3_moe"))
    with hmc_hf.profile(model) as found:
        text = generate(model, tokens(1, 4), 6)["tokens"]
    assert [counts.tolist() for counts in found.expert_load.values()] == picks(model, text[:, :-1])


def test_unused_slots_are_no_experts():
    model = patch(tiny_models.build("qwen3_moe"))
    block = model.model.layers[-1].mlp.experts
    with hmc_hf.profile(model) as found:
        block(torch.randn(2, block.hidden_dim), torch.tensor([[1, block.num_experts]] * 2), torch.rand(2, 2))
    (counts,) = found.expert_load.values()
    assert counts.tolist() == [0, 2] + [0] * (block.num_experts - 2)
    assert any("they did not run" in note for note in found._recorded.notes)


def test_idle_and_overloaded_experts_are_named():
    even, skewed = torch.full((8,), 100), torch.tensor([40, 0, 500, 60, 0, 70, 60, 70])
    text = routing.describe({"even": even, "skewed": skewed})
    assert text.splitlines()[1:] == ["  skewed: idle 1, 4; overloaded 2 (5.0x)"]
    assert routing.describe({"even": even}).startswith("No expert is idle or overloaded")
    few = routing.describe({"few": torch.tensor([2, 0, 0, 1, 0, 0, 0, 1])})
    assert "by chance" in few
    assert few.endswith("few: idle 1, 2, 4, 5, 6")


def test_the_picture_shows_each_experts_load():
    def colours(counts):
        """The shares of it that are dark red and dark blue."""
        routing.draw({"layers.0": counts, "layers.1": torch.full((4,), 9)}, file := io.BytesIO(), "test")
        red, _, blue, _ = image.imread(io.BytesIO(file.getvalue())).transpose(2, 0, 1)
        return (red > blue + 0.2).mean(), (blue > red + 0.2).mean()

    even, skewed = colours(torch.full((8,), 50)), colours(torch.tensor([0] * 7 + [400]))
    red, blue = (after - before for before, after in zip(even, skewed, strict=True))
    assert blue / red == pytest.approx(7, rel=0.1)
