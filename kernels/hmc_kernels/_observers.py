"""When a call may bypass torch's dispatcher, and which modules a call is made for."""

import inspect
import weakref
from collections.abc import Iterator
from types import FrameType

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

PLAIN_TENSORS = (Tensor, nn.Parameter)
#: The dumps and watches that are on. They must see every call, so meanwhile `repeatable` repeats no launch.
recorders: list[object] = []

Callers = tuple[weakref.ref[nn.Module], ...]
_BACKWARD_PASS = torch.autograd.graph._engine_run_backward.__code__


def is_observed() -> bool:
    """Whether a compiler, tracer, transform, profiler or dump needs to see operators in the dispatcher."""
    return (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._are_functorch_transforms_active()
        or torch._C._autograd._profiler_enabled()
        or torch._C._is_tracing()
        or bool(recorders)
        or forward_ad._current_level >= 0
        or (torch._C._is_torch_function_mode_enabled() and _function_mode() is not None)
    )


def _function_mode() -> str | None:
    """A default device is a mode too, but changes no result."""
    modes = (mode for mode in _get_current_function_mode_stack() if not isinstance(mode, DeviceContext))
    return next((type(mode).__name__ for mode in modes), None)


def interception() -> str | None:
    """What is on that works only on torch's own operators, and would miss or refuse ours."""
    if torch._C._are_functorch_transforms_active():
        return "a torch.func transform is on"
    if forward_ad._current_level >= 0:
        return "forward-mode differentiation is on"
    if torch.compiler.is_compiling():
        return None
    if torch._C._is_torch_function_mode_enabled() and (name := _function_mode()):
        return f"the TorchFunctionMode {name} is on"
    if torch._C._len_torch_dispatch_stack() and any(
        type(mode).__module__ == "torch.utils.flop_counter" for mode in _get_current_dispatch_mode_stack()
    ):
        return "FlopCounterMode is on"
    return None


def _frames() -> Iterator[FrameType]:
    """This thread's, innermost first, as far out as a backward pass, which may have a thread of its own."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not _BACKWARD_PASS:
        yield frame
        frame = frame.f_back


def running_modules() -> Callers:
    """The modules whose methods this thread is in, innermost first.

    They are read from the stack, because a hook on a module would turn off the kernels that skip its call.
    """
    methods = (frame for frame in _frames() if frame.f_code.co_varnames[:1] == ("self",))
    owners = (frame.f_locals.get("self") for frame in methods)
    return tuple(weakref.ref(owner) for owner in owners if isinstance(owner, nn.Module))


def current_pass() -> tuple[str, Callers]:
    """Whether this is "forward", "recompute" or "backward", and the modules that it is for."""
    running, node = running_modules(), torch._C._current_autograd_node()
    if node is None:
        return "forward", running
    if running or any(frame.f_globals.get("__name__") == "torch.utils.checkpoint" for frame in _frames()):
        return "recompute", running
    return "backward", getattr(node, "hmc_callers", ())
