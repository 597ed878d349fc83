"""The lightning indexer: scores for a run of queries in a bounded workspace, then a choice among them."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from hmc_kernels._backends.device.toolkit import DeviceKernel
from hmc_kernels._backends.triton import launch
from hmc_kernels._backends.triton.indexer_ranks import LOWEST, pick, rank_of, summarise
from hmc_kernels._backends.triton.keys import load_columns, load_spans, runs, tile_size, unit_stride
from hmc_kernels._backends.triton.numbers import dot, widen
from hmc_kernels._core.keys import Keys
from hmc_kernels._core.size_classes import FEW_QUERIES, is_decoding
from hmc_kernels._ops.indexer import Indexer, Picks

_MOST_HEADS, _MOST_WIDTH = 128, 256
_HELD_BYTES = 32768  # of queries, in shared memory


@triton.jit(do_not_specialize=["queries"])
def _score(
    q, query_stride, head_stride, weights, keys, key_stride, spans, queries, ranks, room,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, PRECISION: tl.constexpr, GROUP: tl.constexpr,
    LANES: tl.constexpr, KEYS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """A program holds all heads of `GROUP` queries, `LANES` for each, and takes its turn of their keys."""
    first_query, lane = tl.program_id(0).to(tl.int64) * GROUP, tl.arange(0, GROUP * LANES)
    owner, head = first_query + lane // LANES, (lane % LANES).to(tl.int64)
    real = (owner < queries) & (head < HEADS)
    heads = tl.trans(load_columns(q + owner * query_stride + head * head_stride, real, 0, COLUMNS, WIDTH))
    weight = widen(tl.load(weights + owner * HEADS + head, real, 0.0))
    query = first_query + tl.arange(0, GROUP)
    _, begin, end = load_spans(spans, query, query < queries)
    high = tl.max(tl.where(begin < end, end, 0))
    low = tl.min(tl.where(begin < end, begin, high))
    for start in range(low + tl.program_id(1) * KEYS, high, tl.num_programs(1) * KEYS):
        row = start + tl.arange(0, KEYS).to(tl.int64)
        by_head = dot(
            load_columns(keys + row * key_stride, row < high, 0, COLUMNS, WIDTH), heads, None, PRECISION
        )
        by_head = tl.maximum(by_head, 0.0, propagate_nan=tl.PropagateNan.ALL) * weight[None, :]
        if HEADS < LANES:  # zero times an infinite key
            by_head = tl.where(real[None, :], by_head, 0.0)
        scores = tl.sum(tl.reshape(by_head, (KEYS, GROUP, LANES)), 2)
        seen = (row[:, None] >= begin[None, :]) & (row[:, None] < end[None, :])
        tl.store(ranks + (query * room - begin)[None, :] + row[:, None], rank_of(scores), seen)


def _score_tiles(q: Tensor, keys: Keys) -> dict[str, int]:
    (_, heads, width), device = q.shape, launch.properties(q.device)
    lanes, columns = triton.next_power_of_2(heads), tile_size(width, _MOST_WIDTH)
    together = 1024 if device.interpreted else min(128, _HELD_BYTES // (columns * q.element_size()))
    if is_decoding(keys):
        together = 16
    block = 256 if device.interpreted else 32 if q.dtype == torch.float32 else 64
    stages = 3 if q.element_size() * columns <= 256 else 1
    if device.capability >= 100 and launch.RELEASE < (3, 6):  # its pipeliner crashes on this loop
        stages = 1
    group = max(together // lanes, 1)
    return {"GROUP": group, "LANES": lanes, "KEYS": block, "COLUMNS": columns, "num_stages": stages}


def _row_tiles(q: Tensor, keys: Keys) -> dict[str, int]:
    """For the kernels that go through each query's scores. Few queries get larger programs."""
    device = launch.properties(q.device)
    if device.interpreted:
        return {"ROWS": tile_size(len(q), 512), "COLUMNS": tile_size(keys.longest, 256)}
    warps = 16 if len(q) <= FEW_QUERIES else 4
    return {"ROWS": 1, "COLUMNS": 256 * warps, "num_warps": warps}


def indexer(call: Indexer, out: Picks) -> None:
    q, keys, weights = unit_stride(call.q), call.keys, call.weights.contiguous()
    picks, scores = out.picks, out.scores
    rows, spans = unit_stride(keys.rows), keys.spans.contiguous()
    tiles, row_tiles = _score_tiles(q, keys), _row_tiles(q, keys)
    processors = launch.properties(q.device).processors
    room, slots = 16 * triton.cdiv(keys.longest, 16), 0 if picks is None else picks.shape[1]
    # Six products in bfloat16 are as exact as one in float32, and do not need the queries in registers.
    sizes = {"HEADS": q.shape[1], "WIDTH": q.shape[2], "PRECISION": "bf16x6" if q.itemsize == 4 else "ieee"}

    def choose(run: slice) -> None:
        queries = len(q[run])
        ranks = q.new_empty(queries, room, dtype=torch.int32)
        groups, grid = triton.cdiv(queries, tiles["GROUP"]), (triton.cdiv(queries, row_tiles["ROWS"]),)
        splits = min(triton.cdiv(8 * processors, groups), triton.cdiv(keys.longest, 4 * tiles["KEYS"]))
        scored: tuple[Any, ...] = (spans[run], queries, ranks, room)
        operands = (q[run], *q.stride()[:2], weights[run], rows, rows.stride(0))
        launch.launch(_score, (groups, splits), *operands, *scored, **sizes, **tiles)
        if out.largest is not None and out.mass is not None:
            launch.launch(summarise, grid, *scored, out.largest[run], out.mass[run], **row_tiles)
        if picks is not None:
            best, chosen = ranks.new_full((queries, slots), LOWEST.value), torch.full_like(picks[run], -1)
            values = None if scores is None else torch.full_like(scores[run], -torch.inf)
            launch.launch(pick, grid, *scored, best, chosen, values, slots, **row_tiles)
            order = best.argsort(dim=1, descending=True, stable=True)
            torch.gather(chosen, 1, order, out=picks[run])
            if scores is not None and values is not None:
                torch.gather(values, 1, order, out=scores[run])

    for run in runs(len(q), 16, 4 * room + 24 * slots):
        choose(run)


def unsupported_reason(call: Indexer, out: Picks) -> str | None:
    q, (_, heads, width) = call.q, call.q.shape
    if heads > _MOST_HEADS or width > _MOST_WIDTH:
        return f"its kernel holds at most {_MOST_HEADS} heads of {_MOST_WIDTH} values, not {heads} of {width}"
    if triton.next_power_of_2(heads) * triton.next_power_of_2(width) * q.itemsize > _HELD_BYTES:
        return f"its kernel holds at most {_HELD_BYTES} bytes of a query, not {heads} x {width} in {q.dtype}"
    return None


KERNELS = {Indexer.name: DeviceKernel(indexer, unsupported_reason)}
