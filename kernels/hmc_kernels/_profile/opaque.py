"""One span for each call of a backend that cannot see inside its kernels."""

import functools
import math
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor

from hmc_kernels import _reference
from hmc_kernels._packed import Packed
from hmc_kernels._profile.spans import Span, split_name
from hmc_kernels._profile.timeline import Timeline, track_of

_KERNELS = frozenset(_reference.__all__) - {"new_empty", "refusal"}


def _tensors(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, Packed):
            yield from (value.codes, value.scales)
        elif isinstance(value, tuple | list):
            yield from _tensors(value)


def _bytes(*values: Any) -> int:
    return sum(tensor.nbytes for tensor in _tensors(values))


def _work(function: str, args: tuple[Any, ...], everything: int) -> tuple[float, float]:
    """The FLOP of a call, where shapes alone tell, and its bytes."""
    if function in ("moe_ffn", "moe_ffn_backward"):
        backward = function != "moe_ffn"
        _, indices, _, gate_up, down = args[2 * backward :][:5]
        slots, experts = indices.numel(), gate_up.shape[0]
        first, second = (math.prod(stack.shape[1:]) for stack in (gate_up, down))
        if backward:
            grad_x, _, _, grad_gate_up, grad_down = (grad is not None for grad in args[-1][:5])
            first, second = first * (grad_x + grad_gate_up), second * (1 + grad_down)
        unread = _bytes(gate_up, down) * max(0, 1 - slots / experts) if experts else 0
        return 2 * slots * (first + second), everything - unread
    if function in ("linear", "packed_linear", "mxfp8_linear"):
        return 2 * args[0].numel() * args[1].shape[0], everything
    if function in ("linear_backward", "mxfp8_linear_backward"):
        return 2 * args[0].numel() * args[2].shape[1] * sum(grad is not None for grad in args[3:]), everything
    return 0, everything


class Timed:
    """Stands for a backend."""

    def __init__(self, name: str, backend: Any, timeline: Timeline) -> None:
        self._name, self._backend, self._timeline = name, backend, timeline

    def __getattr__(self, attribute: str) -> Any:
        found = getattr(self._backend, attribute)
        return functools.partial(self._call, attribute, found) if attribute in _KERNELS else found

    def _call(self, function: str, run: Any, *args: Any, **kwargs: Any) -> Any:
        timeline, first, names = self._timeline, next(_tensors(args)), split_name(function)
        start = timeline.moment(first.device)
        result = run(*args, **kwargs)
        end = timeline.moment(first.device)
        flop, size = _work(function, args, _bytes(args, result, *kwargs.values()))
        place = (timeline.next_invocation(*names), track_of(first.device))
        timeline.add(
            Span("call", self._name, *names, *place, 0, 0, flop=flop, bytes=size, dtype=first.dtype),
            start,
            end,
        )
        return result
