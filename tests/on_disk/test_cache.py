"""What is read, and when."""

import ctypes
import os
import random

import numpy as np
import pytest
import torch

from hmc_kernels._core.disk_tensor import DiskTensor, Place
from hmc_kernels._core.expert_cache import ExpertCache, StackReader
from hmc_kernels._ops.moe_ffn import MoeFfn
from tests.model_parity import generate, tokens, train_step
from tests.on_disk.models import assert_equal, cache_of, saved, with_lora, with_slots

EXPERTS, SLOT = 8, 64


def numbered_cache(slots, blocks=4):
    """Each expert's values are its number in the model."""
    log, layout = [], torch.empty(EXPERTS, SLOT // 4, device="meta")

    def reader(block):
        return StackReader(layout, lambda e, out: log.append((block, e)) or out.fill_(block * EXPERTS + e))

    return ExpertCache([[reader(block)] for block in range(blocks)], slots * SLOT), log


def call(cache, block, experts=range(EXPERTS), backward=False):
    """As a kernel does."""
    table, first = np.full(EXPERTS, -2), True
    table[list(experts)] = -1
    with cache.serving():
        while (table == -1).any():
            cache.fetch(block, table, first, backward)
            given = np.flatnonzero(table >= 0)
            assert len(given)
            values = cache.view(block, 0, torch.float32)[table[given]]
            assert (values == torch.tensor(block * EXPERTS + given)[:, None]).all()
            table[given], first = -2, False


@pytest.mark.parametrize("seed", range(8))
def test_any_order_of_calls_gets_the_right_experts_within_any_budget(seed):
    draw = random.Random(seed)
    cache, _ = numbered_cache(slots := draw.choice([1, 2, 3, 7, 8, 9, 17, 40]))
    assert cache.slots * cache.slot_bytes <= slots * SLOT
    for _ in range(100):
        call(
            cache,
            draw.randrange(4),
            draw.sample(range(EXPERTS), draw.randint(1, EXPERTS)),
            draw.random() < 0.3,
        )


def test_a_pass_reads_the_next_layer_ahead_in_either_direction():
    cache, _ = numbered_cache(2 * EXPERTS)
    ahead = []
    for block, backward in [(0, False), (1, False), (2, False), (3, False), (3, True), (2, True), (1, True)]:
        call(cache, block, backward=backward)
        ahead.append(cache.reads // EXPERTS)
    assert ahead == [2, 3, 4, 4, 4, 5, 6]


def test_a_token_reads_only_its_experts_and_the_most_used_stay():
    cache, log = numbered_cache(8)
    for step in range(30):
        for block in range(4):
            call(cache, block, [0, 1 + step % 7])
        if step == 9:
            log.clear()
    assert 0 < len(log) <= 20 * 4 and all(expert for _, expert in log)


@pytest.mark.parametrize("layers_held", [1, 1.5, 2])
def test_recomputation_and_backward_share_one_read(layers_held):
    folder = saved(num_hidden_layers=4)
    experts = len(cache_of(with_slots(folder, 1)).blocks[0][0].layout)
    model = with_lora(with_slots(folder, int(layers_held * experts)))
    model.gradient_checkpointing_enable()
    train_step(model, tokens(4, 32))
    assert 4 * experts < cache_of(model).reads <= (2 * 4 - 1) * experts


def test_generating_reads_no_more_than_it_chooses():
    model = with_slots(saved(), 2)
    generate(model, tokens(1, 1), steps=5)
    steps = 5 + 1  # the one that is recorded runs twice
    assert (
        0 < cache_of(model).reads <= steps * model.config.num_hidden_layers * model.config.num_experts_per_tok
    )


def stacks_on_disk(stacks, slots, before_read=lambda: None):
    readers = [
        StackReader(x.to("meta"), lambda e, out, x=x: before_read() or out.copy_(x[e])) for x in stacks
    ]
    cache = ExpertCache([readers], slots * sum(x[0].nbytes for x in stacks))
    return [
        DiskTensor(x, place=Place(cache, 0, number, "stack", torch.UntypedStorage(1)))
        for number, x in enumerate(stacks)
    ]


def experts_call(gate_up, down):
    torch.manual_seed(1)
    x, ids = torch.randn(9, 16), torch.randint(EXPERTS + 1, (9, 2))
    return MoeFfn(x=x, indices=ids, weights=torch.rand(9, 2), gate_up=gate_up, down=down).apply("cpu").y


@pytest.mark.parametrize("error", [KeyboardInterrupt, OSError])
def test_a_failed_read_is_raised_and_the_next_call_is_right(error):
    stacks, failures = (torch.randn(EXPERTS, 32, 16), torch.randn(EXPERTS, 16, 16)), [None] * 5 + [error]

    def fail():
        if failures and (found := failures.pop(0)):
            raise found

    on_disk = stacks_on_disk(stacks, 2, fail)
    with pytest.raises(error):
        experts_call(*on_disk)
    assert_equal(experts_call(*on_disk), experts_call(*stacks))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fork_has_readers_of_its_own():
    cache, _ = numbered_cache(2)
    call(cache, 0)
    if not (child := os.fork()):
        try:
            ctypes.CDLL(None).alarm(20)
            call(cache, 1)
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("inference", [False, True])
def test_torchs_operators_see_the_values_and_cannot_change_them(inference):
    stack = torch.randn(EXPERTS, 4, 16)
    (whole,), (small,) = stacks_on_disk([stack], EXPERTS), stacks_on_disk([stack], 2)
    views = [
        lambda x: x[3],
        lambda x: x.mT[2:4],
        lambda x: x.view(torch.int16)[5, 1:],
        lambda x: x.split(2)[1],
    ]
    with torch.inference_mode(inference):
        for use in (*views, lambda x: x[1].mT.reshape(-1), lambda x: x[7].double(), torch.zeros_like):
            assert_equal(use(small).clone(), use(stack))
        assert_equal(whole.mT.contiguous() + whole.sum(), stack.mT + stack.sum())
        with pytest.raises(ValueError, match="raise max_resident"):
            small.sum()
        for change in (whole.zero_, lambda: whole[0].add_(1), lambda: torch.neg(stack, out=whole)):
            with pytest.raises(ValueError, match="cannot be changed"):
                change()
