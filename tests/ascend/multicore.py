"""A mock of `hyper_multicore` in plain torch, with the limits of its three modules.

The names of the arguments and parameters are those of its source. Its kernels have never run here.
"""

import collections
import importlib.machinery
import types
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.nn.functional import all_to_all_single
from torch.nn import functional

from tests.ascend.emulations.common import check, one_of, require, within

calls = collections.Counter()
BF16, FP32 = torch.bfloat16, torch.float32


class MegaGate(nn.Module):
    def __init__(
        self, *, hidden_size, num_experts, top_k, scoring_func, routed_scaling_factor, vision_enabled=False
    ):
        super().__init__()
        one_of("scoring_func", scoring_func, "sqrtsoftplus")
        self.top_k, self.scale = top_k, routed_scaling_factor
        self.weight = nn.Parameter(torch.full((num_experts, hidden_size), torch.nan))
        self.bias = nn.Parameter(torch.full((num_experts,), torch.nan))
        self.bias_vl = nn.Parameter(torch.full((num_experts,), torch.nan)) if vision_enabled else None

    def forward(self, hidden, image_mask=None):
        calls["MegaGate"] += 1
        check("hidden", hidden, (BF16, FP32), (None, None, self.weight.shape[1]))
        check("bias", self.bias, FP32)
        logits = functional.linear(hidden.flatten(0, 1), self.weight)
        scores = functional.softplus(logits.float()).sqrt()
        bias = self.bias
        if image_mask is not None:
            check("image_mask", image_mask, torch.bool, hidden.shape[:2], contiguous=True)
            check("bias_vl", self.bias_vl, FP32)
            bias = torch.where(image_mask.view(-1, 1), self.bias_vl, bias)
        ids = (scores + bias).topk(self.top_k).indices.flip(1)  # in no fixed order
        weights = scores.gather(1, ids)
        if self.top_k > 1:
            weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
        return logits, self.scale * weights, ids


class EarlierMegaGate(MegaGate):
    """A revision with no vision mask, and with at least two experts for a token."""

    def __init__(self, *, top_k, **settings):
        if top_k < 2:
            raise ValueError("top_k must be at least 2")
        super().__init__(top_k=top_k, **settings)


@dataclass(frozen=True)
class MegaMoeNumericsOptions:
    swiglu_limit: float | None = None


class MegaMoeExperts:
    def __init__(
        self, *, hidden_size, intermediate_size, num_experts, top_k, ep_group=None, swiglu_limit=None
    ):
        require(ep_group is not None or not dist.is_initialized(), "a distributed run must pass ep_group")
        self.ranks = 1 if ep_group is None else ep_group.size()
        self.sizes = num_experts // self.ranks, hidden_size, intermediate_size
        self.top_k, self.group, self.limit, self.closed = top_k, ep_group, swiglu_limit, False

    def close(self):
        self.closed = True

    def _exchange(self, rows, sent, received):
        if self.ranks == 1:
            return rows
        return all_to_all_single(
            rows.new_empty(sum(received), *rows.shape[1:]), rows, received, sent, self.group
        )

    def __call__(self, hidden, topk_ids, topk_weights, *, expert_weights):
        calls["MegaMoeExperts"] += 1
        require(not self.closed, "it is closed")
        (local, size, width), (gate_up, down) = self.sizes, expert_weights
        check("hidden", hidden, BF16, (None, size), empty=True)
        check("topk_ids", topk_ids, (torch.int32, torch.int64), (len(hidden), self.top_k), empty=True)
        within("topk_ids", topk_ids, 0, local * self.ranks)
        for stack in expert_weights:
            check("the weights", stack, BF16, contiguous=True)
        if (gate_up.shape, down.shape) == ((local, 2 * width, size), (local, size, width)):
            gate_up, down = gate_up.mT, down.mT
        check("gate_up", gate_up, BF16, (local, size, 2 * width))

        ids, order = topk_ids.flatten().long().sort(stable=True)
        sent = torch.bincount(ids // local, minlength=self.ranks)
        route = sent.tolist(), self._exchange(sent, [1] * self.ranks, [1] * self.ranks).tolist()
        rows, ids = (
            self._exchange(hidden.float()[order // self.top_k], *route),
            self._exchange(ids, *route) % local,
        )
        outputs = torch.zeros_like(rows)
        for expert in range(local):
            gate, up = (rows[ids == expert] @ gate_up[expert].float()).to(BF16).float().chunk(2, dim=1)
            if self.limit:
                gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
            outputs[ids == expert] = (functional.silu(gate) * up) @ down[expert].float()
        outputs = self._exchange(outputs, *route[::-1])[order.argsort()].unflatten(0, topk_ids.shape)
        return (outputs * topk_weights[..., None]).sum(1).to(BF16)


class LaterMegaMoeExperts(MegaMoeExperts):
    """A revision that takes its clamp otherwise."""

    def __init__(self, *, numerics_options=None, **sizes):
        require("swiglu_limit" not in sizes, "swiglu_limit belongs in numerics_options")
        super().__init__(**sizes, swiglu_limit=numerics_options and numerics_options.swiglu_limit)


@dataclass(frozen=True)
class SwiGLUParameters:
    clamp_limit: float | None = None


@dataclass(frozen=True)
class LatestNumericsOptions:
    apply_probs_before_fc2: bool = False


class LatestMegaMoeExperts(MegaMoeExperts):
    """Its clamp belongs to the activation, and its `numerics_options` are `LatestNumericsOptions`."""

    def __init__(self, *, activation=None, numerics_options=None, **sizes):
        require("swiglu_limit" not in sizes, "the clamp belongs in activation")
        super().__init__(**sizes, swiglu_limit=activation and activation.clamp_limit)


class MegaMhc(nn.Module):
    def __init__(self, hidden_size, *, hc_eps=1e-6, norm_eps=1e-6):
        super().__init__()
        require(hidden_size % 128 == 0 and hidden_size <= 5760, "H must be a multiple of 128, up to 5760")
        self.hc_eps, self.norm_eps = hc_eps, norm_eps
        for name, shape in {"phi": (24, 4 * hidden_size), "alpha": (3,), "bias": (24,)}.items():
            setattr(self, name, nn.Parameter(torch.full(shape, torch.nan)))
        self.norm_weight = nn.Parameter(torch.full((hidden_size,), torch.nan, dtype=BF16))

    def forward(self, output, residual, pre, post, mix):
        calls["MegaMhc"] += 1
        check("residual", residual, BF16, (None, 4, len(self.norm_weight)), contiguous=True)
        check("previous_output", output, BF16, residual[:, 0].shape, contiguous=True)
        check("norm_weight", self.norm_weight, BF16)
        for tensor in (pre, post, mix, self.phi, self.alpha, self.bias):
            check("a mix or its parameter", tensor, FP32, contiguous=True)
        require(
            len(output) >= 48 or not torch.is_grad_enabled(), "training needs a token for each vector core"
        )

        def normed(values):
            return values * (values.square().mean(-1, keepdim=True) + self.norm_eps).rsqrt()

        streams = (mix.mT @ residual.float() + post[..., None] * output[:, None]).to(BF16)
        scales = self.alpha.repeat_interleave(torch.tensor([4, 4, 16]))
        one, two, three = (scales * (normed(streams.float().flatten(1)) @ self.phi.T) + self.bias).split(
            [4, 4, 16], 1
        )
        matrix = three.unflatten(1, (4, 4)).softmax(2) + self.hc_eps
        for axis in [1, 2] * 19 + [1]:
            matrix = matrix / (matrix.sum(axis, keepdim=True) + self.hc_eps)
        block_input = (normed((pre[..., None] * streams).sum(1)) * self.norm_weight).to(BF16)
        return streams, one.sigmoid() + self.hc_eps, 2 * two.sigmoid(), matrix, block_input


def mock_module():
    calls.clear()
    module = types.ModuleType("hyper_multicore")
    module.__spec__ = importlib.machinery.ModuleSpec(module.__name__, None)
    for member in (MegaGate, MegaMoeExperts, MegaMoeNumericsOptions, MegaMhc):
        setattr(module, member.__name__, member)
    return module
