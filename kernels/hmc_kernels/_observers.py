"""When a call may bypass torch's dispatcher."""

import torch
from torch import Tensor, nn

PLAIN_TENSORS = (Tensor, nn.Parameter)


def is_observed() -> bool:
    """Whether a compiler, tracer, transform or profiler needs to see operators in the dispatcher."""
    return (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._are_functorch_transforms_active()
        or torch._C._autograd._profiler_enabled()
        or torch._C._is_tracing()
    )
