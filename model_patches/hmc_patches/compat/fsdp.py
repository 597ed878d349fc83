"""Private names of FSDP2 and DTensor."""

import sys
from typing import Any

from torch import nn


def is_fsdp(module: nn.Module) -> bool:
    fsdp: Any = sys.modules.get("torch.distributed.fsdp")  # slow to import, and in use only if it has been
    return fsdp is not None and isinstance(module, fsdp.FSDPModule)
