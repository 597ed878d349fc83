import pytest
import torch
from torch import nn

from hmc_kernels import Experts, Gate, Routing
from tests.kernels.test_moe_ffn import plain
from tests.parity import TOLERANCE, assert_near


class Block(nn.Module):
    def __init__(self, backend):
        super().__init__()
        self.gate = Gate(24, 6, Routing(top_k=2), backend=backend)
        self.experts = Experts(24, 16, 6, bias=True, backend=backend)

    def forward(self, x):
        _, weights, indices = self.gate(x)
        return self.experts(x, indices, weights)

    def plainly(self, x):
        rows = x.flatten(0, 1)
        top, indices = (rows @ self.gate.weight.T).topk(2)
        return plain(rows, indices, top.softmax(-1), *self.experts.parameters()).view_as(x)


def test_a_block_built_of_the_modules_matches_plain_torch(backend):
    block, x = Block(backend), torch.randn(2, 9, 24, requires_grad=True)
    leaves = (x, *block.parameters())
    got, want = ([y, *torch.autograd.grad(y.square().sum(), leaves)] for y in (block(x), block.plainly(x)))
    for pair in zip(got, want, strict=True):
        assert_near(*pair, TOLERANCE[torch.float32])


def test_a_gates_buffers_steer_it():
    gate = Gate(8, 4, Routing(top_k=1, score="sigmoid"), selection_bias=True, vision_bias=True)
    gate.bias[1], gate.vision_bias[3] = 9, 9
    assert gate(torch.randn(1, 2, 8), vision_mask=torch.tensor([[False, True]]))[2].tolist() == [[1], [3]]
    hashed = Gate(8, 4, Routing(top_k=2), hash_vocab_size=10)
    assert hashed(torch.randn(2, 8), token_ids=torch.tensor([0, 1]))[2].tolist() == [[0, 1], [2, 3]]


def test_bad_sizes_are_named():
    with pytest.raises(ValueError, match="num_experts must be a positive integer"):
        Experts(8, 8, 0)
    with pytest.raises(ValueError, match="top_k is 5"):
        Gate(8, 4, Routing(top_k=5))
    with pytest.raises(ValueError, match=r"the gate needs \[..., 8\]"):
        Gate(8, 4, Routing(top_k=1))(torch.zeros(3, 7))
