"""Takes torch's grouped matmul for a plain product of the experts, at the shapes at which it beats ours.

No rule could say where that is on every GPU, so the two are timed at the first call of each shape.
"""

from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from hmc_kernels._backends.triton import launch
from hmc_kernels._backends.triton.outer import outer
from hmc_kernels._backends.triton.product import Product, multiply
from hmc_kernels._compat import grouped_mm
from hmc_kernels._core.compare import TOLERANCE
from hmc_kernels._core.strides import is_transposed

#: Fewer rows take too little time to repay the wait.
LEAST_ROWS = 4096
_MARGIN = 0.95  # so that noise seldom decides
#: For each shape that was timed, whether torch's is taken.
choices: dict[Hashable, bool] = {}


def _takes(rows: Tensor, *operands: Tensor) -> bool:
    """On other GPUs torch's is a loop that makes the host wait."""
    if len(rows) < LEAST_ROWS or launch.properties(rows.device).capability // 10 not in (9, 10):
        return False
    return not torch.are_deterministic_algorithms_enabled() and all(
        x.dtype == torch.bfloat16
        and (x.is_contiguous() or x.mT.is_contiguous())
        and x.data_ptr() % 16 == max(x.stride()[-2:]) % 8 == x.shape[-1] % 8 == 0
        for x in operands
    )


def _wins(
    theirs: Callable[[], Tensor], ours: Callable[[], Tensor], used: slice, device: torch.device
) -> bool:
    """It must also agree with ours, which the self-check has passed."""
    try:
        want = ours()[used].clone()
        agrees = (theirs()[used] - want).norm() <= TOLERANCE[torch.bfloat16] * want.norm()
        del want
        return bool(agrees) and launch.milliseconds(theirs, device) < _MARGIN * launch.milliseconds(
            ours, device
        )
    except RuntimeError:  # a torch that was built without it, or no memory for its copies
        return False


def _faster(
    theirs: Callable[[], Tensor], ours: Callable[[], Tensor], form: Hashable, ends: Tensor, by_row: bool
) -> Tensor:
    if (key := (ends.device, form)) not in choices and launch.can_time(ends.device):
        choices[key] = _wins(theirs, ours, slice(int(ends[-1]) if by_row else None), ends.device)
    return theirs() if choices.get(key) else ours()


def multiply_groups(terms: Product, like: Tensor, count: int, ends: Tensor) -> Tensor:
    """`count` rows in the dtype of `like`. Those after the last group hold anything."""
    left, right = terms.left, terms.right

    def ours() -> Tensor:
        return multiply(like.new_empty(count, right.shape[2]), terms, like.dtype, ends)

    is_plain = terms.sources is terms.bias is terms.lora_b is None
    if not (
        is_plain and isinstance(left, Tensor) and isinstance(right, Tensor) and _takes(left, left, right)
    ):
        return ours()
    form = count.bit_length(), right.shape, is_transposed(right)
    return _faster(lambda: grouped_mm(left, right, ends), ours, form, ends, by_row=True)


def outer_groups(
    out: Tensor, left: Tensor, right: Tensor, ends: Tensor, sources: tuple[Tensor | None, Tensor | None]
) -> None:
    """As `outer`. torch's needs the rows gathered first, and its result copied."""

    def ours() -> Tensor:
        outer(out, left, right, left.dtype, ends, sources)
        return out

    def theirs() -> Tensor:
        sides = zip((left, right), sources, strict=True)
        one, other = (side if own is None else side.index_select(0, own) for side, own in sides)
        target, one, other = (out.mT, other, one) if is_transposed(out) else (out, one, other)
        idle = ends.diff(prepend=ends.new_zeros(1)) == 0  # torch does not promise to write these
        torch.where(idle[:, None, None], out.new_zeros(()), grouped_mm(one.T, other, ends), out=target)
        return out

    rows = left if sources[0] is None else sources[0]
    if _takes(rows, left, right, out) and left.is_contiguous() and right.is_contiguous():
        form = len(rows).bit_length(), out.shape, is_transposed(out), sources[0] is None
        _faster(theirs, ours, form, ends, by_row=False)
    else:
        ours()
