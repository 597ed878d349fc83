"""The cache grows in place, and stays transformers' own to its users."""

import copy
import itertools
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import DynamicCache, StaticCache, cache_utils

from hmc_patches.decoding import storage
from tests.decoding.steps import KINDS, Session, assert_in_step, reasons
from tests.model_parity import TOLERANCE, assert_same, generate, tokens, twins
from tests.parity import assert_near


def sessions(model_type, batch=1):
    stock, patched = twins(model_type)
    return Session(patched, batch), Session(stock, batch)


def addresses(cache):
    return [layer.keys.untyped_storage().data_ptr() for layer in cache.layers]


@pytest.mark.parametrize("model_type", KINDS)
def test_it_has_stocks_classes_and_values_through_several_growths(model_type, monkeypatch):
    monkeypatch.setattr(storage, "_LEAST_SPARE", 2)
    got, want = sessions(model_type, 2)
    assert_in_step(got, want, 13)
    assert type(got.cache) is DynamicCache and got.cache.get_seq_length() == 24
    for ours, theirs in zip(got.cache.layers, want.cache.layers, strict=True):
        assert type(ours) is type(theirs) and vars(ours).keys() == vars(theirs).keys()
        assert_same(
            {"keys": ours.keys, "values": ours.values}, {"keys": theirs.keys, "values": theirs.values}
        )
        for name in ("compressed_states", "compression_tails"):
            assert_same(getattr(ours, name, {}), getattr(theirs, name, {}))


def test_neither_a_token_nor_a_crop_copies_it():
    got, want = sessions("granitemoe")
    assert_in_step(got, want)
    before = addresses(got.cache)
    for session in (got, want):
        session.step(), session.cache.crop(-2)
    assert_in_step(got, want)
    assert addresses(got.cache) == before


def test_copies_grow_rarely():
    got, _ = sessions("granitemoe")
    places = [(got.step(), addresses(got.cache)[0])[1] for _ in range(300)]
    assert sum(one != other for one, other in itertools.pairwise(places)) <= 4


def test_keys_that_a_user_holds_never_change():
    got, _ = sessions("granitemoe")
    got.step(), got.step()
    held = got.cache.layers[0].keys[:, :, -1]
    values = held.clone()
    got.cache.crop(-1)
    got.step()
    assert torch.equal(held, values) and not torch.equal(got.cache.layers[0].keys[:, :, -1], values)


def sharing_tensors(cache):
    twin = copy.copy(cache)
    twin.layers = [copy.copy(layer) for layer in cache.layers]
    return twin


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, sharing_tensors, lambda cache: pickle.loads(pickle.dumps(cache))]
)
def test_two_continuations_of_one_cache_do_not_meet(duplicate):
    got, want = sessions("gpt_oss")
    assert_in_step(got, want)
    forks = copy.copy(got), copy.copy(want)
    for fork in forks:
        fork.cache, fork.seed = duplicate(fork.cache), 100
    for pair in (forks, (got, want), forks, (got, want)):
        assert_in_step(*pair, 1)
    assert b"hmc" not in pickle.dumps(got.cache)


ACTIONS = {
    "token": lambda session: session.step(),
    "tokens": lambda session: session.step(3),
    "by module": lambda session: session.step(2, output_hidden_states=True),
    "crop": lambda session: (session.step(3), session.cache.crop(-2))[0],
    "reorder": lambda session: (
        session.cache.crop(0),
        session.cache.reorder_cache(torch.tensor([1, 1])),
        session.step(),
    )[2],
    "edit": lambda session: (session.cache.layers[0].keys.mul_(0.5), session.step())[1],
}


@pytest.mark.parametrize("model_type", ["gpt_oss", "deepseek_v4"])
def test_any_order_of_uses(model_type):
    stock, patched = twins(model_type)

    @given(st.lists(st.sampled_from(sorted(ACTIONS)), min_size=2, max_size=5))
    def check(names):
        got, want = Session(patched, 2), Session(stock, 2)
        got.cache.activate_past_recording(), want.cache.activate_past_recording()
        for name in names:
            assert_near(ACTIONS[name](got), ACTIONS[name](want), TOLERANCE)

    check()


def test_a_cache_that_we_do_not_know_runs_module_by_module():
    stock, patched = twins("granitemoe")
    got, want = (
        generate(model, tokens(1, 5), cache=StaticCache(model.config, 16)) for model in (patched, stock)
    )
    assert_same(got, want)
    assert reasons(patched) == {"": "its cache is a StaticCache that we do not know"}


def test_a_layer_of_the_cache_that_we_do_not_know_is_called():
    class Halving(cache_utils.DynamicLayer):
        def update(self, keys, values, *args, **kwargs):
            return super().update(keys, values / 2)

    got, want = sessions("granitemoe")
    assert_in_step(got, want)
    for session in (got, want):
        session.cache.layers[2].__class__ = Halving
    assert_in_step(got, want, 3)
    assert reasons(got.model) == {"model.layers.2": "its cache is a Halving that we do not know"}


def test_an_update_that_transformers_has_changed_is_noticed(monkeypatch):
    update = cache_utils.DynamicLayer.update
    monkeypatch.setattr(cache_utils.DynamicLayer, "update", lambda self, k, v, **_: update(self, k, v / 2))
    got, want = sessions("granitemoe")
    assert_in_step(got, want)
    assert "updated in another way" in reasons(got.model)[""]
