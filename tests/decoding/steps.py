"""Decodes by hand, so that a test can act between two tokens."""

import torch

import hmc_hf
from tests.model_parity import TOLERANCE, tokens
from tests.parity import assert_near

#: Between them, every kind of attention and cache.
KINDS = ("granitemoe", "gpt_oss", "deepseek_v3", "deepseek_v32", "deepseek_v4")


class Session:
    def __init__(self, model, batch=1, prompt=11, **options):
        self.model, self.batch, self.seed = model.eval(), batch, 0
        with torch.no_grad():
            self.cache = model(input_ids=tokens(batch, prompt), use_cache=True, **options).cache

    @torch.no_grad()
    def step(self, count=1, **options):
        self.seed += 1
        return self.model(input_ids=tokens(self.batch, count, self.seed), cache=self.cache, **options).logits


def assert_in_step(got, want, steps=2, **options):
    for _ in range(steps):
        assert_near(got.step(**options), want.step(**options), TOLERANCE)


def assert_one_launch(session, launches, **options):
    launches.clear()
    logits = session.step(**options)
    assert launches == {"step": 1}, hmc_hf.patch_report(session.model).decoding
    return logits


def reasons(model):
    return {row.module: row.reason for row in hmc_hf.patch_report(model).decoding if row.reason}
