"""Finds, in the keys that each query reads, the sequences that CANN's `sparse_flash_mla` takes.

In such a sequence each query reads the last 128 keys up to its own, and one compressed key for every `ratio`
tokens so far: all of them, or as many picks as it has room for. Unpadded, packed and cached prompts are so.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from hmc_kernels._backends.ascend.lists import compacted, listed
from hmc_kernels._backends.device.toolkit import DeclinedError
from hmc_kernels._core.keys import Keys

WINDOW = 128


def ratio_of(compressed: Keys) -> int:
    """The only ones that every chip takes, which are DeepSeek-V4's."""
    return 128 if compressed.indices is None else 4


class Sequences(NamedTuple):
    """
    Attributes:
        original, compressed: The rows of each kind of key, sequence after sequence.
        picks: [T, 1, K], counted within each sequence.
        options: What the operators and their metadata all take.
        sizes: What only the metadata takes.
    """

    original: Tensor
    compressed: Tensor | None
    picks: Tensor | None
    options: dict[str, Any]
    sizes: dict[str, Any]


def _offsets(lengths: Tensor) -> Tensor:
    return functional.pad(lengths.cumsum(0), (1, 0))


def _ranges(starts: Tensor, lengths: Tensor) -> Tensor:
    return torch.arange(int(lengths.sum()), device="cpu") + (
        starts - _offsets(lengths)[:-1]
    ).repeat_interleave(lengths)


def _read(original: Keys, compressed: Keys | None) -> tuple[Tensor, Tensor | None]:
    """On the host [5, T]: whether a query's keys may fit, and the bounds of both kinds. And its picks."""
    window, picks = listed(original), None
    used = window >= 0
    steps = (used[:, :-1] & (window.diff(dim=1) == 1)).sum(1)
    count, high = used.sum(1), window.amax(1).long() + 1
    fits, begin, end = steps == count - 1, torch.zeros_like(high), torch.zeros_like(high)
    if compressed is not None:
        begin, end = (compressed.spans[:, 0] + compressed.spans[:, side] for side in (1, 2))
    if compressed is not None and compressed.indices is not None:
        picks = compacted(listed(compressed))
        fits &= (picks >= 0).sum(1) == (end - begin).clamp(max=picks.shape[1])
        picks = (picks - begin[:, None].int()).masked_fill_(picks < 0, -1)[:, None].contiguous()
    return torch.stack((fits.long(), high - count, high, begin, end)).cpu(), picks


def find(original: Keys, compressed: Keys | None) -> Sequences:
    """It waits for the device."""
    device, ((fits, low, high, begin, end), picks) = original.rows.device, _read(original, compressed)
    if not fits.all():
        raise DeclinedError("a query reads no run of keys, as in padding, or has fewer picks than it could")
    follows = (high.diff() == 1) & (begin.diff() == 0) & (low[1:] == low[:-1].maximum(high[1:] - WINDOW))
    is_first = functional.pad(~follows, (1, 0), value=True)
    first, own = is_first.nonzero()[:, 0], is_first.cumsum(0) - 1
    last = functional.pad(first[1:], (0, 1), value=len(own)) - 1
    lengths = {"q": last + 1 - first, "ori_kv": high[last] - low[first]}
    options: dict[str, Any] = {"layout_q": "TND", "layout_kv": "TND", "cmp_ratio": 1, "cmp_mask_mode": 0}
    options |= {"ori_mask_mode": 4, "ori_win_left": WINDOW - 1, "ori_win_right": 0}
    entries = None
    if compressed is not None:
        ratio, seen, later = (
            ratio_of(compressed),
            end - begin,
            last[own] - torch.arange(len(own), device="cpu"),
        )
        # The most tokens that each sequence can have, for what its queries see.
        tokens = torch.zeros_like(first).scatter_reduce(
            0, own, (seen + 1) * ratio - 1 + later, "amin", include_self=False
        )
        if not (seen.any() and torch.equal((tokens[own] - later) // ratio, seen)):
            raise DeclinedError(f"its queries do not see one compressed key for every {ratio} tokens")
        lengths["cmp_kv"], entries = seen[last], _ranges(begin[first], seen[last]).to(device)
        options |= {
            "cmp_ratio": ratio,
            "cmp_mask_mode": 3,
            "cmp_residual_kv": (tokens % ratio).int().to(device),
        }
    options |= {f"cu_seqlens_{name}": _offsets(each).int().to(device) for name, each in lengths.items()}
    sizes = {f"max_seqlen_{name}": int(each.max()) for name, each in lengths.items()}
    sizes |= {"batch_size": len(first), "ori_topk": 0, "cmp_topk": 0 if picks is None else picks.shape[2]}
    sizes |= {"has_ori_kv": True, "has_cmp_kv": compressed is not None}
    return Sequences(_ranges(low[first], lengths["ori_kv"]).to(device), entries, picks, options, sizes)
