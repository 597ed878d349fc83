"""Calls of the norms, rotary embeddings, sigmoid gates and the loss at real sizes, for `compiling`."""

import os
from functools import partial
from unittest import mock

import torch

from hmc_kernels._ops.head_loss import CrossEntropy, Scored
from hmc_kernels._ops.rms_norm import RmsNorm, RmsNormBackward
from hmc_kernels._ops.rotary import PairRotary, Rotary
from hmc_kernels._ops.sigmoid_gate import SigmoidGate, SigmoidGateBackward
from hmc_kernels._options import Norm, Scoring
from tests.gpu.backend import with_liger
from tests.gpu.interpreter import EVERYTHING

BATCH, POSITIONS = 4, 2048
empty = partial(torch.empty, dtype=torch.bfloat16)


def norm(gpu, *shape):
    x, switches = empty(BATCH, POSITIONS, *shape), Norm(epsilon=1e-6, round_before_weight=True)
    out = gpu.run(call := RmsNorm(x=x, weight=empty(shape[-1]), norm=switches), needs=["x"])
    gpu.run(RmsNormBackward(**vars(call), inverse_rms=out.inverse_rms, grad_y=out.y))


def rotary(gpu, heads, key_heads, width, rotated):
    q, k = (empty(BATCH, POSITIONS, count, width).transpose(1, 2) for count in (heads, key_heads))
    for transposed in (False, True):
        table = empty(1, POSITIONS, rotated)
        gpu.run(Rotary(q=q, k=k, cos=table, sin=table, transposed=transposed))


def pair_rotary(gpu, heads, width, epsilon):
    x, table = empty(BATCH, POSITIONS, heads, width), empty(BATCH, POSITIONS, 64)
    gpu.run(PairRotary(x=x, cos=table, sin=table, epsilon=epsilon))
    gpu.run(PairRotary(x=x if epsilon else None, grad=x, cos=table, sin=table, epsilon=epsilon))


def gate(gpu, width, gate_width):
    out = gpu.run(
        call := SigmoidGate(x=empty(BATCH * POSITIONS, width), gate=empty(BATCH * POSITIONS, gate_width))
    )
    gpu.run(SigmoidGateBackward(**vars(call), grad_y=out.y))


def loss(gpu, vocabulary, again=False, **switches):
    logits, by_row = empty(2736, vocabulary), torch.empty(2736)
    call = CrossEntropy(
        logits=logits, labels=by_row.long(), scoring=Scoring(vocabulary=vocabulary, **switches)
    )
    gpu.run(call, Scored(losses=by_row, grad_logits=logits))
    if again:
        call.log_sums = call.weights = by_row
        gpu.run(call, Scored(grad_logits=logits))


def on_liger(gpu):
    with mock.patch.object(gpu, "kernels", with_liger()[0]):
        norm(gpu, 2048)
        loss(gpu, 151936)


CASES = {
    "Qwen3's norm": lambda gpu: norm(gpu, 2048),
    "Qwen3's norm of each head": lambda gpu: norm(gpu, 32, 128),
    "Qwen3's rotary": partial(rotary, heads=32, key_heads=4, width=128, rotated=128),
    "Qwen3's loss": partial(loss, vocabulary=151936),
    "Qwen3's norm and loss on Liger-Kernel": on_liger,
    "V4's query norm and rotary": partial(pair_rotary, heads=64, width=512, epsilon=1e-6),
    "Qwen3.5's shared expert": partial(gate, width=2048, gate_width=1),
}
if os.environ.get(EVERYTHING):
    CASES |= {
        "V3's norm": lambda gpu: norm(gpu, 7168),
        "V4's rotary of keys": partial(pair_rotary, heads=1, width=512, epsilon=None),
        "Qwen3.5's rotary": partial(rotary, heads=16, key_heads=2, width=256, rotated=64),
        "Qwen3.5's attention": partial(gate, width=4096, gate_width=4096),
        "Granite's loss": partial(loss, vocabulary=49155, again=True, scale=1 / 6),
        "a capped and smoothed loss": partial(loss, vocabulary=262144, cap=30.0, label_smoothing=0.1),
    }
