"""Lets torch 2.10 and 2.11 gather an adapter's strided shards, which saving it needs."""

import functools
from typing import Any

from torch import Tensor

from hmc_kernels._older_torch import is_before


@functools.cache
def let_gather() -> None:
    """Those releases take a strided shard only as the trace of a second cut along the same axis."""
    if is_before("2.10") or not is_before("2.12"):
        return
    from torch.distributed.tensor import DTensor, Shard
    from torch.distributed.tensor.placement_types import _StridedShard

    stock = DTensor.full_tensor

    @functools.wraps(stock)
    def full_tensor(self: Any, **options: Any) -> Tensor:
        cuts = [cut for cut in self.placements if not cut.is_replicate()]
        if len(cuts) != 1 or not isinstance(cut := cuts[0], _StridedShard) or any(options.values()):
            return stock(self, **options)
        axis, runs, mesh = cut.dim, cut.split_factor, self.device_mesh
        if self.shape[axis] % (runs * mesh.size(self.placements.index(cut))):
            return stock(self, **options)
        # With the runs on an axis of their own, it is an ordinary shard.
        placements = [Shard(axis + 1) if other is cut else other for other in self.placements]
        own = self.to_local().unflatten(axis, (runs, -1))
        return stock(DTensor.from_local(own, mesh, placements)).flatten(axis, axis + 1)

    DTensor.full_tensor = full_tensor  # type: ignore[method-assign]
