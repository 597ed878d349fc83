"""The cases for what lies around the experts and attention: norms, rotary embeddings, gates and the loss."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from hmc_hf._verify.case import Case, Sizes, draw
from hmc_kernels._ops.head_loss import head_loss
from hmc_kernels._ops.rms_norm import RmsNorm
from hmc_kernels._ops.rotary import PairRotary, Rotary
from hmc_kernels._ops.sigmoid_gate import SigmoidGate
from hmc_kernels._options import Norm, Scoring

_NORM = Norm(epsilon=1e-6, round_before_weight=True)


def _norm(norm: Norm, backend: str, x: Tensor, weight: Tensor) -> list[Tensor]:
    return [RmsNorm(x=x, weight=weight, norm=norm).apply(backend).y]


def _rotary(backend: str, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> list[Tensor]:
    out = Rotary(q=q.transpose(1, 2), k=k.transpose(1, 2), cos=cos, sin=sin).apply(backend)
    return [out.q_out, out.k_out]


def _pair_rotary(backend: str, x: Tensor, cos: Tensor, sin: Tensor) -> list[Tensor]:
    return [PairRotary(x=x, cos=cos, sin=sin, epsilon=1e-6).apply(backend).out]


def _gate(backend: str, x: Tensor, gate: Tensor) -> list[Tensor]:
    return [SigmoidGate(x=x, gate=gate).apply(backend).y]


def _loss(scale: float, backend: str, x: Tensor, weight: Tensor, labels: Tensor) -> list[Tensor]:
    return [head_loss(x, weight, None, labels, Scoring(scale=scale), summed=True, backend=backend)]


def cases(tokens: int, sizes: Sizes) -> list[Case]:
    hidden, heads, wide = sizes.hidden, sizes.heads, max(sizes.hidden, 1024)
    angles = 10 * torch.rand(1, tokens, 128)
    tables = [angles.cos().bfloat16(), angles.sin().bfloat16()]
    q, k = draw(1, tokens, heads, 128), draw(1, tokens, 2, 128)
    head = [draw(tokens, hidden), draw(sizes.vocabulary, hidden, size=hidden**-0.5)]
    labels = torch.randint(sizes.vocabulary, (tokens,)).masked_fill(torch.arange(tokens) % 5 == 0, -100)
    adds_one = replace(_NORM, weight_offset=1.0, round_before_weight=False)
    return [
        Case("norm", partial(_norm, _NORM), [draw(tokens, wide), draw(wide)]),
        Case("norm, of each head", partial(_norm, adds_one), [q, draw(128)]),
        Case("rotary", _rotary, [q, k], tables),
        Case(
            "rotary, of pairs, with a norm",
            _pair_rotary,
            [draw(1, tokens, heads, 512)],
            [t[..., :64] for t in tables],
        ),
        Case("sigmoid gate", _gate, [draw(tokens, hidden), draw(tokens, 1)]),
        Case("loss", partial(_loss, 1.0), head, [labels]),
        Case("loss, of scaled logits", partial(_loss, 0.5), head, [labels]),
    ]
