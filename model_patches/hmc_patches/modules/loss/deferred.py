"""Logits that are computed only if something other than a cross-entropy needs them.

Families scale, cap, cast and shift their logits in ways of their own, and some have their own loss function.
So the model's code runs as it is, on a stand-in that notes those steps. Any other step gets the real logits.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from hmc_kernels._interface import QuantizedLinear, QuantizedWeight, Scoring, head_loss
from hmc_patches.core.state import Forward, warn


def _is_number(value: object) -> bool:
    return isinstance(value, (int, float))  # torch 2.9 cannot compile a union


def _forwarded(name: str) -> Forward:
    return lambda self, *args: getattr(self.computed(name), name)(*args)


@dataclass(frozen=True, eq=False)
class DeferredLogits:
    """outer * tanh(inner * (hidden @ weight.T + bias)), or without `inner`, outer * (...).

    Attributes:
        anchor: A zero that depends on a call of the head, for the hooks that FSDP hangs on its output.
    """

    hidden: Tensor
    weight: Tensor | QuantizedWeight
    bias: Tensor | None
    dtype: torch.dtype
    backend: str
    anchor: Tensor | None = None
    outer: float = 1.0
    inner: float | None = None
    int8_activations: bool = False

    def computed(self, cause: str) -> Tensor:
        warn(f"fused_loss computes all the logits, because the model uses their {cause}")
        if isinstance(self.weight, Tensor):
            logits = functional.linear(self.hidden, self.weight.to(self.hidden.dtype), self.bias)
        else:
            call = QuantizedLinear(
                x=self.hidden, weight=self.weight, bias=self.bias, int8_activations=self.int8_activations
            )
            logits = call.apply(self.backend).y
        logits = logits.to(self.dtype)
        logits = self.outer * (logits if self.inner is None else (self.inner * logits).tanh())
        return logits if self.anchor is None else logits + self.anchor.to(logits.dtype)

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.hidden.shape[:-1], self.weight.shape[0]))

    @property
    def device(self) -> torch.device:
        return self.hidden.device

    def size(self, axis: int | None = None) -> Any:
        return self.shape if axis is None else self.shape[axis]

    def __mul__(self, other: Any) -> Any:
        return (
            replace(self, outer=self.outer * other) if _is_number(other) else self.computed("product") * other
        )

    def __truediv__(self, other: Any) -> Any:
        return self * (1 / other) if _is_number(other) else self.computed("quotient") / other

    __rmul__ = __mul__
    __add__, __radd__, __sub__, __rsub__ = map(_forwarded, ("__add__", "__radd__", "__sub__", "__rsub__"))

    def tanh(self) -> Any:
        return (
            replace(self, inner=self.outer, outer=1.0) if self.inner is None else self.computed("tanh").tanh()
        )

    def to(self, *args: Any, **kwargs: Any) -> Any:
        tried = self.hidden.new_empty(0, dtype=self.dtype).to(*args, **kwargs)
        if tried.device == self.device and tried.is_floating_point():
            return replace(self, dtype=tried.dtype)
        return self.computed("copy").to(*args, **kwargs)

    def contiguous(self) -> "DeferredLogits":
        return self

    def reshape(self, *shape: Any) -> Any:
        if shape and all(isinstance(size, int) for size in shape) and shape[-1] == self.shape[-1]:
            return replace(self, hidden=self.hidden.reshape(*shape[:-1], self.hidden.shape[-1]))
        return self.computed("shape").reshape(*shape)

    view = reshape

    def __getitem__(self, index: Any) -> Any:
        parts = index if isinstance(index, tuple) else (index,)
        whole_rows = isinstance(parts[-1], slice) and parts[-1] == slice(None)
        if all(part is ... or isinstance(part, slice) for part in parts) and whole_rows:
            return replace(self, hidden=self.hidden[index])
        return self.computed("slices")[index]

    def __getattr__(self, name: str) -> Any:
        if name == "float":
            return lambda: self.to(torch.float32)
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.computed(name), name)

    def _cross_entropy(self, labels: Tensor, ignore_index: int, reduction: str, smoothing: float) -> Tensor:
        scale, cap = (self.outer, None) if self.inner is None else (self.outer * self.inner, abs(self.outer))
        scoring = Scoring(scale=scale, cap=cap, ignore_index=ignore_index, label_smoothing=smoothing)
        losses = head_loss(
            self.hidden,
            self.weight,
            self.bias,
            labels,
            scoring,
            summed=reduction != "none",
            int8_activations=self.int8_activations,
            backend=self.backend,
        )
        if self.anchor is not None:
            losses = losses + self.anchor
        if reduction == "mean":
            losses = losses / (labels != ignore_index).sum()
        return losses if torch.is_autocast_enabled(self.device.type) else losses.to(self.dtype)

    @classmethod
    def __torch_function__(cls, function: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is torch.tanh and not kwargs:
            return args[0].tanh()
        if function is functional.cross_entropy and _is_plain_loss(*args, **kwargs):
            options = (kwargs[name] for name in ("ignore_index", "reduction", "label_smoothing"))
            return args[0]._cross_entropy(args[1], *options)
        named = {name: _computed(value, function.__name__) for name, value in kwargs.items()}
        return function(*_computed(args, function.__name__), **named)


def _computed(value: Any, cause: str) -> Any:
    if type(value) in (list, tuple):
        return type(value)([_computed(part, cause) for part in value])
    return value.computed(cause) if isinstance(value, DeferredLogits) else value


def _is_plain_loss(logits: Any, labels: Any, **options: Any) -> bool:
    unusual = any(options.get(name) is not None for name in ("weight", "size_average", "reduce"))
    if unusual or not isinstance(logits, DeferredLogits):
        return False
    return logits.hidden.ndim == 2 and logits.outer != 0 and not labels.is_floating_point()
