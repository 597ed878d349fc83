"""Under a limit on mappings, the kernels hold no more than their calls need."""

import contextlib
import re
import resource
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from hmc_kernels import moe_ffn
from hmc_kernels._backends.cpu import pool
from tests import ranks
from tests.kernels.test_moe_ffn import draw

STATUS = Path("/proc/self/status")
MIB = 1 << 20
pytestmark = pytest.mark.skipif(
    not STATUS.exists() or "libasan" in STATUS.with_name("maps").read_text(),
    reason="it needs Linux's own allocator",
)


def mapped(field):
    return int(re.search(rf"{field}:\s*(\d+)", STATUS.read_text())[1]) << 10


@contextlib.contextmanager
def spare(limit, field, room):
    before = resource.getrlimit(limit)
    resource.setrlimit(limit, (mapped(field) + room, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(limit, before)


def experts(slots, width):
    """One token in many slots, so that the workspace is large and the operands are not."""
    indices, weights = torch.zeros(1, slots, dtype=torch.int64), torch.ones(1, slots)
    stacks = torch.ones(1, 2 * width, 1), torch.ones(1, 1, width)
    return moe_ffn(torch.ones(1, 1), indices, weights, *stacks, backend="cpu")


def within_limits(limit, field):
    inputs = draw()
    want = moe_ffn(**inputs, backend="reference")
    with spare(limit, field, 4400 * MIB):
        torch.testing.assert_close(moe_ffn(**inputs, backend="cpu"), want)
        torch.empty(4000 * MIB, dtype=torch.uint8)
        pool.Pool()(want, torch.Size([750 * MIB]))  # a gradient that is freed at once
        torch.empty(4000 * MIB, dtype=torch.uint8)
    with spare(limit, field, 300 * MIB):
        with pytest.raises(MemoryError, match="workspace"):
            experts(1 << 14, 1 << 14)
        torch.empty(250 * MIB, dtype=torch.uint8)
        torch.testing.assert_close(moe_ffn(**inputs, backend="cpu"), want)


def under_each_limit():
    for limit in ((resource.RLIMIT_AS, "VmSize"), (resource.RLIMIT_DATA, "VmData")):
        with ThreadPoolExecutor(1) as thread:  # which has no workspace yet
            thread.submit(within_limits, *limit).result()


def test_room_is_left_for_torch_and_a_shortage_is_a_memory_error():
    ranks.run(1, under_each_limit)


def test_without_a_limit_the_workspace_grows_and_stays_mapped():
    def growth():
        experts(1, 1)
        before = mapped("VmSize")
        results = [experts(1 << 10, 1 << 12) for _ in range(2)]  # while it grows, and once it has
        return mapped("VmSize") - before, results

    with ThreadPoolExecutor(1) as thread:
        grown, results = thread.submit(growth).result()
    assert 14 * MIB <= grown < 100 * MIB
    torch.testing.assert_close(
        results, [torch.full((1, 1), 1 << 22) * torch.tensor(1.0).sigmoid()] * 2, rtol=1e-3, atol=0
    )
