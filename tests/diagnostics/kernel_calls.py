"""Tiny calls that between them reach every function of a backend, with its optional operands."""

import json

import torch
from safetensors import safe_open

import hmc_kernels as hk
from hmc_kernels._low_rank import LowRank
from hmc_kernels._ops.attention import attention
from hmc_kernels._ops.head_loss import head_loss
from hmc_kernels._ops.linear import linear
from hmc_kernels._ops.mla import latent_attention
from hmc_kernels._ops.moe_ffn import run_experts
from hmc_kernels._ops.packed_linear import packed_linear
from hmc_kernels._ops.pair_rotary import pair_rotary
from hmc_kernels._ops.quantize import quantize
from hmc_kernels._ops.rms_norm import rms_norm
from hmc_kernels._ops.rotary import rotary
from hmc_kernels._options import Norm, Scoring
from hmc_kernels._packed import Packed


def opened(path):
    """A dump's manifest and tensors, read as the docs say and without our code."""
    with safe_open(path, "pt") as file:
        return json.loads(file.metadata()["manifest"]), {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118


def every_kernel(backend, dtype=torch.float32):
    """Returns every result and gradient."""
    torch.manual_seed(0)
    leaves, results, on = [], [], {"backend": backend}

    def leaf(*shape, dtype=dtype):
        leaves.append((0.5 * torch.randn(shape)).to(dtype).requires_grad_())
        return leaves[-1]

    def wide(*shape):
        return leaf(*shape, dtype=torch.float32)

    routing = hk.Routing(top_k=2, score="sigmoid", groups=2, top_groups=1, scale=2.5)
    biases = {"bias": torch.rand(8), "vision_bias": torch.rand(8), "vision_mask": torch.arange(5) > 2}
    results += hk.route(leaf(5, 8), routing, **biases, **on)
    table = {"hash_table": torch.tensor([[0, 0], [3, 1]]), "token_ids": torch.tensor([1, 0, 1])}
    results += hk.route(leaf(3, 4), hk.Routing(top_k=2, score="sqrtsoftplus"), **table, **on)

    def experts(gate_up, down, biases=(None, None), mxfp8=False, updates=(None, None)):
        indices, activation = torch.tensor([[0, 1], [2, 1], [1, 1]]), hk.Activation(limit=1.0)  # 2 is unused
        operands = (leaf(3, 32), indices, leaf(3, 2), gate_up, down, *biases)
        results.append(run_experts(*operands, activation, mxfp8, backend, updates))

    experts(leaf(2, 32, 8).mT, leaf(2, 32, 4), (leaf(2, 8), leaf(2, 32)))
    experts(leaf(2, 8, 32), leaf(2, 32, 4), mxfp8=True)
    four_bits = torch.randint(256, (2, 64, 16), dtype=torch.uint8)
    scales = torch.full((2, 64, 1), 123, dtype=torch.uint8).view(torch.float8_e8m0fnu)
    updates = (
        LowRank(leaf(2, 2, 32), leaf(64, 2, 2).permute(2, 1, 0), 0.5),
        LowRank(leaf(2, 2, 32), leaf(2, 2, 32), 2.0),
    )
    experts(Packed(four_bits, scales, (1, 32)), quantize(leaf(2, 32, 32), **on)[0], updates=updates)

    mixes = (leaf(3, 2, 4), wide(3, 2, 2), leaf(3, 4), wide(3, 2))
    parameters = (wide(8, 8), wide(3), wide(8), wide(4))
    results += hk.mhc_boundary(*mixes, *parameters, pre=wide(3, 2), mixing=hk.Mixing(clamp_max=1.0), **on)
    results.append(hk.mhc_post(*mixes, **on))

    packed = hk.Layout(ratio=2, cu_seq_lens_q=torch.tensor([0, 2, 8]))
    index = (leaf(8, 2, 4), leaf(4, 4), leaf(8, 2))
    results += (found := hk.lightning_indexer(*index, 2, return_scores=True, layout=packed, **on))
    results += (statistics := hk.dense_lightning_indexer_softmax_lse(*index, layout=packed, **on))
    q, keys, options = leaf(8, 2, 4), (leaf(8, 4), leaf(4, 4)), {"layout": packed, **on}
    sparse = {"cmp_sparse_indices": found[0], "sinks": wide(2), "window": (2, 0), **options}
    out, lse = hk.sparse_flash_mla(q, *keys, **sparse)
    results += (out, lse)
    results += (grads := hk.sparse_flash_mla_backward(out.detach(), out, lse, q, *keys, **sparse))
    results += hk.sparse_lightning_indexer_kl_loss_grad(*index, found[0], grads[5], **options)
    main = (lse, torch.ones_like(lse), *statistics)
    results += hk.dense_lightning_indexer_grad_kl_loss(q, keys[1], *index, *main, scale=0.5, **options)
    whole = hk.Layout(cu_seq_lens_q=torch.tensor([0, 2, 8]))
    results.append(hk.lightning_indexer(index[0], keys[0], index[2], 3, layout=whole, **on))
    picks = torch.tensor([[[-1, -1], [1, 0]]], dtype=torch.int32)  # the first query sees nothing
    results += latent_attention(leaf(1, 2, 2, 4), leaf(1, 2, 4), picks, 2, sinks=None, scale=0.5, **on)

    ends = {"group_list": torch.tensor([2, 5]), **on}
    rows = hk.mxfp8_quantize(leaf(5, 8), columnwise=True, **ends)
    stack = hk.mxfp8_quantize(leaf(2, 3, 8), element_dtype=torch.float8_e5m2, scale_rounding="floor", **on)
    results.append(hk.mxfp8_grouped_matmul(rows, stack, "NT", bias=leaf(2, 3).detach(), **ends))
    results.append(hk.mxfp8_grouped_matmul(rows, rows, "TN", group_type=2, **ends))
    results.append(rows.dequantize(direction="columnwise", **on))
    results.append(hk.mxfp8_linear(leaf(3, 8), leaf(4, 8), leaf(4), **on))
    results.append(
        packed_linear(leaf(1, 3, 32), Packed(four_bits[0, :4], scales[0, :4], (1, 32)), leaf(4), **on)
    )

    results.append(linear(leaf(3, 8), leaf(4, 8), leaf(4), **on))
    results.append(linear(leaf(3, 8), leaf(4, 8).detach(), None, **on))
    results.append(rms_norm(leaf(1, 3, 16)[..., :8], leaf(8), Norm(epsilon=1e-6), **on))
    tables = torch.rand(2, 1, 3, 4).to(dtype)
    results += rotary(leaf(1, 2, 3, 4), leaf(1, 1, 3, 4), *tables, **on)
    results.append(pair_rotary(leaf(1, 3, 2, 8), *tables, epsilon=1e-6, **on))
    heads, mask = (leaf(1, 2, 3, 4), leaf(1, 1, 3, 4), leaf(1, 1, 3, 4)), torch.ones(1, 3, 3).tril(-1).bool()
    results.append(attention(*heads, mask, causal=False, scale=0.5, **on))
    results.append(
        head_loss(leaf(3, 8), leaf(6, 8), None, torch.tensor([5, -100, 0]), Scoring(cap=3.0), **on)
    )

    sum((out * torch.randn(out.shape)).sum() for out in results if out.requires_grad).backward()
    return [out.detach() for out in results] + [t.grad for t in leaves if t.grad is not None]


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.mixer = hk.HyperBoundary(8, streams=2)
        self.gate, self.experts = hk.Gate(8, 4, hk.Routing(top_k=2)), hk.Experts(8, 4, 4)

    def forward(self, streams):
        streams, _, post, comb, x = self.mixer(streams)
        _, weights, indices = self.gate(x)
        return hk.mhc_post(streams, comb, self.experts(x, indices, weights), post)


def blocks(count=3):
    """A model of the three megakernels, whose layers are named "0", "1" and so on."""
    torch.manual_seed(0)
    return torch.nn.Sequential(*(Block() for _ in range(count)))


def step(model, tokens=5):
    streams = torch.randn(tokens, 2, 8, generator=torch.Generator().manual_seed(0), requires_grad=True)
    (out := model(streams)).square().sum().backward()
    return out.detach(), streams.grad
