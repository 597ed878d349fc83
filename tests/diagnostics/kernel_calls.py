"""Tiny calls that between them reach every kernel, with its optional operands."""

import json

import torch
from safetensors import safe_open

import hmc_kernels as hk
from hmc_kernels._core.dispatch import BACKENDS, run_kernel
from hmc_kernels._core.lora import LoRAWeights
from hmc_kernels._core.quantized import MXFP4, NVFP4, ROWWISE, QuantizedWeight
from hmc_kernels._core.records import tensors_in
from hmc_kernels._ops.attention import Attention
from hmc_kernels._ops.compress import Compress
from hmc_kernels._ops.elementwise import Elementwise, Gather, Gathered, Result
from hmc_kernels._ops.head_loss import head_loss
from hmc_kernels._ops.linear import BatchedLinear, Linear, Projected, QuantizedLinear
from hmc_kernels._ops.mla import latent_attention
from hmc_kernels._ops.moe_ffn import MoeFfn
from hmc_kernels._ops.quantize import quantize
from hmc_kernels._ops.rms_norm import RmsNorm
from hmc_kernels._ops.rotary import PairRotary, Rotary
from hmc_kernels._ops.scale_search import quantize_with_search
from hmc_kernels._ops.sigmoid_gate import SigmoidGate
from hmc_kernels._options import Norm, Scoring


def opened(path):
    """A dump's manifest and tensors, read as the docs say and without our code."""
    with safe_open(path, "pt") as file:
        return json.loads(file.metadata()["manifest"]), {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118


def replace_kernel(monkeypatch, name, kernel, backend="cpu"):
    """The backend runs `kernel(call, out, run)` for it, where `run(call, out)` is the real one."""
    run = BACKENDS[backend].run

    def replaced(call, out):
        if call.name != name:
            return run(call, out)
        kernel(call, out, run)

    monkeypatch.setattr(BACKENDS[backend], "run", replaced)


def step_kernels(backend="cpu", dtype=torch.float32):
    """Those that only a decoding step has. Returns their results."""
    (x, y), weight = torch.randn(2, 2, 3, 8).to(dtype), torch.randn(2, 4, 8).to(dtype)
    tail, counts = torch.randn(2, 4, 16).to(dtype), torch.tensor([1, 6])
    compress = Compress(kv=x, gate=y, position_bias=weight[0, :2], counts=counts, tail=tail)
    calls = [
        (Elementwise(x=x, y=y[0], operation="multiply"), Result(out=torch.empty_like(x))),
        (Elementwise(x=x, scalar=0.25, operation="at_most"), Result(out=torch.empty_like(x))),
        (Gather(ids=torch.tensor([2, 0]), table=weight[0]), Gathered(out=x.new_empty(2, 8))),
        (BatchedLinear(x=x, weight=weight), Projected(y=x.new_empty(2, 3, 4))),
        (compress, compress.outputs()),
    ]
    for call, out in calls:
        run_kernel(call, out, backend)
    return list(tensors_in([out for _, out in calls]))


def hybrid_kernels(leaf, wide, backend):
    recurrence, flags = hk.Recurrence(key_heads=1, key_width=2), torch.tensor([[True, False, True]])
    operands = (leaf(1, 3, 8), leaf(8, 2), -wide(1, 3, 2, 2).abs(), leaf(1, 3, 2), recurrence)
    optional = {"conv_bias": leaf(8), "skip": leaf(2), "gate": leaf(1, 3, 4), "norm_weight": leaf(2)}
    optional |= {"state": wide(1, 2, 2, 2), "conv_state": leaf(1, 8, 2), "starts": ~flags, "mask": flags}
    gated = SigmoidGate(x=leaf(3, 4), gate=leaf(3, 1)).apply(backend).y
    return [*hk.linear_attention(*operands, **optional, backend=backend), gated]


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

    def experts(gate_up, down, **others):
        indices, activation = torch.tensor([[0, 1], [2, 1], [1, 1]]), hk.Activation(limit=1.0)  # 2 is unused
        routed = {"x": leaf(3, 32), "indices": indices, "weights": leaf(3, 2)}
        results.append(
            MoeFfn(**routed, gate_up=gate_up, down=down, activation=activation, **others).apply(backend).y
        )

    experts(leaf(2, 32, 8).mT, leaf(2, 32, 4), gate_up_bias=leaf(2, 8), down_bias=leaf(2, 32))
    experts(leaf(2, 8, 32), leaf(2, 32, 4), mxfp8=True)
    four_bits = torch.randint(256, (2, 64, 16), dtype=torch.uint8)
    scales = torch.full((2, 64, 1), 123, dtype=torch.uint8).view(torch.float8_e8m0fnu)
    adapters = {
        "gate_up_adapter": LoRAWeights(leaf(2, 2, 32), leaf(64, 2, 2).permute(2, 1, 0), 0.5),
        "down_adapter": LoRAWeights(leaf(2, 2, 32), leaf(2, 2, 32), 2.0),
    }
    experts(QuantizedWeight(four_bits, scales, MXFP4, ROWWISE), quantize(leaf(2, 32, 32), **on), **adapters)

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
    frozen = QuantizedWeight(four_bits[0, :4], scales[0, :4], MXFP4, ROWWISE)
    results.append(QuantizedLinear(x=leaf(1, 3, 32), weight=frozen, bias=leaf(4)).apply(backend).y)

    results.append(Linear(x=leaf(3, 8), weight=leaf(4, 8), bias=leaf(4)).apply(backend).y)
    results.append(Linear(x=leaf(3, 8), weight=leaf(4, 8).detach()).apply(backend).y)
    results.append(
        RmsNorm(x=leaf(1, 3, 16)[..., :8], weight=leaf(8), norm=Norm(epsilon=1e-6)).apply(backend).y
    )
    cos, sin = torch.rand(2, 1, 3, 4).to(dtype)
    rotated = Rotary(q=leaf(1, 2, 3, 4), k=leaf(1, 1, 3, 4), cos=cos, sin=sin).apply(backend)
    results += (rotated.q_out, rotated.k_out)
    results.append(PairRotary(x=leaf(1, 3, 2, 8), cos=cos, sin=sin, epsilon=1e-6).apply(backend).out)
    heads = {"q": leaf(1, 2, 3, 4), "k": leaf(1, 1, 3, 4), "v": leaf(1, 1, 3, 4)}
    mask = torch.ones(1, 3, 3).tril(-1).bool()
    results.append(Attention(**heads, mask=mask, causal=False, scale=0.5).apply(backend).out)
    results.append(
        head_loss(leaf(3, 8), leaf(6, 8), None, torch.tensor([5, -100, 0]), Scoring(cap=3.0), **on)
    )
    with torch.random.fork_rng():
        in_int4 = quantize_with_search(torch.randn(2, 64, 32), "uint4_float16", zero_points=True, **on)
        in_nvfp4 = quantize_with_search(torch.randn(2, 32, 32), NVFP4, global_scale=64, **on)
        experts(in_int4, in_nvfp4, int8_activations=True)
        if backend in ("cpu", "reference"):
            results += step_kernels(backend, dtype)
            results += hybrid_kernels(leaf, wide, backend)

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
