"""Compares a patched model with its stock twin."""

import copy
import warnings

import torch

import hmc_hf
from tests import tiny_models
from tests.parity import assert_near, relative_error

#: For float32 models. Rounding differences grow from layer to layer; a wrong formula is far above this.
TOLERANCE = 2e-4


def patch(model, **options):
    """`patch_model`, for tests that are not about its warnings."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", hmc_hf.FallbackWarning)
        return hmc_hf.patch_model(model, **options)


_made = {}


def made_once(make, *key):
    """Building and probing a model take ten times as long as copying it."""
    if repr(key) not in _made:
        if len(_made) >= 32:
            del _made[next(iter(_made))]
        _made[repr(key)] = make()
    return copy.deepcopy(_made[repr(key)])


def twins(model_type, dtype=torch.float32, backend="cpu", fresh=False, **overrides):
    """A test that changes what patching sees needs a `fresh` pair."""

    def make():
        stock = tiny_models.build(model_type, dtype, **overrides)
        return stock, patch(copy.deepcopy(stock), backend=backend)

    return make() if fresh else made_once(make, model_type, dtype, backend, overrides)


def tokens(batch=2, length=24, seed=0):
    """SwiGLU's gradient jumps at its clamp. Where a seed puts an activation within about 1e-6 of the limit,
    the processor's rounding picks the side: the logits agree, and one expert's gradient does not.
    """
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(
        tiny_models.FIRST_TEXT_TOKEN, tiny_models.VOCAB_SIZE, (batch, length), generator=generator
    )


def padded(length, padding=(0, 3)):
    """For `generate`: a batch with this much on the left of each row."""
    mask = (torch.arange(length) >= torch.tensor(padding)[:, None]).long()
    return {"ids": tokens(len(padding), length), "attention_mask": mask}


def train_step(model, ids=None, **kwargs):
    """The loss, the logits if there are any, and every gradient, by name."""
    ids = tokens() if ids is None else ids
    model.zero_grad(set_to_none=True)
    torch.manual_seed(0)  # some families add noise in training
    out = model(input_ids=ids, **{"labels": ids, "use_cache": False} | kwargs)
    out.loss.backward()
    grads = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return {name: out[name].detach() for name in ("loss", "logits") if name in out} | grads


def assert_same(got, want, tolerance=TOLERANCE):
    assert got.keys() == want.keys()
    for name in want:
        assert got[name].dtype == want[name].dtype, name
        assert_near(got[name], want[name], tolerance, name, floor=1e-4)


def assert_rounds_as_stock(model, stock):
    """Under autocast. Each token must take all experts, or rounding would pick others."""
    exact = train_step(stock)
    with torch.autocast("cpu", torch.bfloat16):
        got, stocks = train_step(model), train_step(stock)
    assert got.keys() | {"logits"} == exact.keys()
    assert_near(got.pop("loss"), exact["loss"], 2e-3)
    for name in got:
        assert relative_error(got[name], exact[name]) < 2 * relative_error(stocks[name], exact[name]), name


def generate(model, ids, steps=5, **kwargs):
    out = model.eval().generate(
        input_ids=ids,
        min_new_tokens=steps,
        max_new_tokens=steps,
        do_sample=False,
        suppress_tokens=[0],  # the padding token is all zeros, so all its scores tie
        return_dict_in_generate=True,
        output_logits=True,
        **kwargs,
    )
    return {"tokens": out.sequences, "logits": torch.stack(out.logits)}


def rows(model, *kinds):
    return [row for row in hmc_hf.patch_report(model).rows if row.kind in kinds]
