"""What the reference operators share."""

import torch
from torch import Tensor


def widened(tensor: Tensor) -> Tensor:
    """In float32, the dtype of sums and scores; float64 stays float64."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def check_ids(what: str, ids: Tensor, count: int, unused: bool = False) -> None:
    """Raises unless all `ids` [T, ...] are below `count`, or equal to it where that means `unused`."""
    bad = (ids < 0) | (ids >= count + unused)
    if bad.any():
        place = tuple(bad.nonzero()[0].tolist())
        hint = f", and {count} marks an unused slot" if unused else ""
        raise ValueError(
            f"{what} {int(ids[place])} of token {place[0]} is out of range: "
            f"ids run from 0 to {count - 1}{hint}"
        )
