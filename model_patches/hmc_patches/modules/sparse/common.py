"""What the families of sparse attention share.

transformers gives these layers `counts`: the running number of real tokens, with one more value in front. A
count that does not rise is padding, and one that jumps starts a packed example.
"""

from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from hmc_kernels._interface import check_offsets
from hmc_patches.compat.transformers import ATTENTION

_PLAIN_ATTENTION = ("eager", "sdpa")


def tokens_up_to(counts: Tensor, queries: int) -> Tensor:
    """For each query [B, S]: the tokens up to it, which are 0 for padding."""
    counts = (counts if counts.ndim > 1 else counts[None])[:, -(queries + 1) :]
    seen = counts[:, 1:]
    return seen * (seen != counts[:, :-1])


def tokens_seen(counts: Tensor, queries: int) -> tuple[Tensor, Tensor]:
    """For each query [B, S]: its example's first token, and `tokens_up_to`."""
    seen, steps = tokens_up_to(counts, queries), torch.atleast_2d(counts)[:, -(queries + 1) :].diff(dim=1)
    return torch.where(steps > 1, seen - 1, 0).cummax(dim=1).values, seen


@torch.library.custom_op("hmc::checked_offsets", mutates_args=())
def checked_offsets(offsets: Tensor, tokens: int) -> Tensor:
    """`cu_seq_lens_q` as int64. It is an operator so that a compiled model checks it too."""
    if offsets.ndim != 1 or offsets.is_floating_point():
        raise ValueError(
            f"cu_seq_lens_q must be a vector of integers, not {offsets.dtype} {list(offsets.shape)}"
        )
    return check_offsets("cu_seq_lens_q", offsets, tokens).clone()


checked_offsets.register_fake(lambda offsets, tokens: offsets.new_empty(offsets.shape, dtype=torch.int64))


def has_our_keywords(args: Any, kwargs: dict[str, Any]) -> bool:
    """Such as the indexers' loss context, or the bounds of packed examples, which stock would ignore."""
    return any(name.startswith("hmc_") for name in kwargs)


def other_implementation(config: PreTrainedConfig) -> str | None:
    name = getattr(config, ATTENTION)
    return None if name in _PLAIN_ATTENTION else f"its attention implementation is {name!r}"


def call_unsupported_reason(module: Any, kwargs: dict[str, Any]) -> str | None:
    """Why this call needs the matrix of all attention weights."""
    if kwargs.get("output_attentions", module.config.output_attentions):
        return "output_attentions is set"
    if module.training and module.attention_dropout:
        return "it has attention dropout"
    return other_implementation(module.config)


def same_dtype(q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
    dtype = torch.promote_types(q.dtype, k.dtype)
    return q.to(dtype), k.to(dtype)
