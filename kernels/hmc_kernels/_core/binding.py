"""Launches that are bound to a module's weights, so that a decoded token goes from its forward straight to C.

Checking and describing the operands of a tiny call takes longer than its kernel does, and depends only on
their shapes, strides and dtypes. A bound launch has all that filled in, with the addresses of the module's
parameters. It holds no tensor and no value. Its guard reads those facts again for each call, and so notices
a parameter that has been moved, cast, replaced or freed.
"""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from hmc_kernels._compat import PLAIN_TENSORS, empty_on_cpu
from hmc_kernels._core.dispatch import BACKENDS, choose_for
from hmc_kernels._core.kernel import Out
from hmc_kernels._core.observers import is_observed
from hmc_kernels._core.operator import KernelOperator

_MOST_BOUND = 32  # for one module or operator: attention has a new shape for every token
_MOST_BYTES = 1 << 20  # larger outputs come from the pool, and their kernels take far longer than the checks
LOW_ADDRESS = 1 << 42  # without storage a tensor's address is just its offset, which stays below this


def has_storage(tensor: Tensor) -> bool:
    return tensor.data_ptr() > tensor.storage_offset() * tensor.element_size()


class BoundLaunch(NamedTuple):
    """
    Attributes:
        library: Its `launch` takes the entry point and the words.
        words: The entry point's struct, as an array.
        pointers: Each word that changes, and whose address goes in it: inputs count first, then outputs.
        outputs: The name, shape, strides and dtype of each.
        absent: The other members of their record.
    """

    library: Any
    entry: str
    words: Any
    pointers: tuple[tuple[int, int], ...]
    outputs: tuple[tuple[str, tuple[int, ...], tuple[int, ...], torch.dtype], ...] = ()
    absent: Mapping[str, object] = {}


#: For each module, or operator, by guard. None marks a call that is more than one launch.
_bound: WeakKeyDictionary[object, dict[Hashable, BoundLaunch | None]] = WeakKeyDictionary()


def _guard(
    module: nn.Module | None, settings: Hashable, operands: Sequence[Tensor | None], addresses: list[int]
) -> Hashable | None:
    """All that a launch depends on but its inputs' addresses, which it collects. None if none is bound."""
    if torch.is_grad_enabled() or is_observed():
        return None
    parts = [settings, torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")]
    for x in operands:
        if x is None:
            parts.append(None)
            continue
        if type(x) not in PLAIN_TENSORS or not x.is_cpu or x.is_nested or x.layout is not torch.strided:
            return None
        if x.is_neg() or ((address := x.data_ptr()) < LOW_ADDRESS and not has_storage(x)):
            return None
        (addresses if module is None or type(x) is Tensor else parts).append(address)
        parts += (x.dtype, x.shape, x.stride())
    return tuple(parts)


def launch_bound(
    operator: type[KernelOperator[Out]],
    module: nn.Module | None,
    settings: Hashable,
    *operands: Tensor | None,
) -> Out | None:
    """None unless `apply_and_bind` has bound such a call."""
    addresses: list[int] = []
    if (guard := _guard(module, (operator.name, settings), operands, addresses)) is None:
        return None
    launches = _bound.get(operator if module is None else module)
    if launches is None or (bound := launches.get(guard)) is None:
        return None
    library, entry, words, pointers, shapes, absent = bound
    words, outputs = type(words).from_buffer_copy(words), {}
    for name, shape, strides, dtype in shapes:
        outputs[name] = output = empty_on_cpu(shape, strides, dtype)
        addresses.append(output.data_ptr())
    for word, index in pointers:
        words[word] = addresses[index]
    library.launch(entry, words)
    return operator.Outputs(**outputs, **absent)


def apply_and_bind(
    call: KernelOperator[Out],
    backend: str,
    module: nn.Module | None,
    settings: Hashable,
    *operands: Tensor | None,
    leading: Sequence[int] | None = None,
) -> Out:
    """Runs the call, and binds it. Without a `module`, it binds no weight and serves all layers alike.

    The call must follow from `settings` and `operands` alone. Its tensors are the operands or views of them:
    if one was cast or copied, nothing is bound. With `leading`, those axes replace each output's first.
    """
    out = call.apply(backend)
    shaped = out
    if leading is not None:
        views = {name: t if t is None else t.view(*leading, *t.shape[1:]) for name, t in vars(out).items()}
        shaped = type(out)(**views)
    if (guard := _guard(module, (call.name, settings), operands, [])) is None:
        return shaped
    if guard in (launches := _bound.setdefault(type(call) if module is None else module, {})):
        return shaped
    bound, outputs = None, {name: t for name, t in vars(shaped).items() if isinstance(t, Tensor)}
    if sum(output.nbytes for output in outputs.values()) <= _MOST_BYTES:
        inputs = [x for x in operands if x is not None and (module is None or type(x) is Tensor)]
        weights = [x for x in operands if module is not None and type(x) is nn.Parameter]
        chosen = BACKENDS[choose_for(backend, call.like(), call.matmul()).name]
        bound = chosen.bind(call, out, [*inputs, *outputs.values()], weights)
    if len(launches) >= _MOST_BOUND:
        launches.clear()
    launches[guard] = bound and bound._replace(
        outputs=tuple((name, tuple(t.shape), t.stride(), t.dtype) for name, t in outputs.items()),
        absent={name: value for name, value in vars(shaped).items() if name not in outputs},
    )
    return shaped
