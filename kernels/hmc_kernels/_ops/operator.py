"""Registers a function as a `torch.library` operator, with a short cut for plain inference."""

from collections.abc import Callable, Sequence
from dataclasses import fields
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch
from torch.autograd import forward_ad

from hmc_kernels._observers import PLAIN_TENSORS, is_observed, recorders, running_modules
from hmc_kernels._ops.first_derivative import refuse_second

_SCHEMA_TYPES = {
    int: "int",
    float: "float",
    bool: "bool",
    str: "str",
    int | None: "int?",
    float | None: "float?",
    Tensor | None: "Tensor?",
}


def needs_gradient(*operands: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in operands)


def require_kept(kept: Sequence[Tensor], name: str) -> None:
    if not kept:
        raise RuntimeError(
            f"hmc::{name} kept nothing for backward, because it was traced without gradients: "
            "trace or export it again with them on"
        )


def _is_transformed(tensor: Tensor) -> bool:
    """Whether it may carry a derivative that is not autograd's. torch would drop a tangent without a word."""
    if not tensor.is_floating_point() or tensor.element_size() == 1:
        return False
    if forward_ad._current_level < 0:
        return tensor.requires_grad and _functorch.is_functorch_wrapped_tensor(tensor)
    return (
        _functorch.is_functorch_wrapped_tensor(tensor) or forward_ad.unpack_dual(tensor).tangent is not None
    )


def compute_dtype(x: Tensor, weight: Tensor) -> torch.dtype:
    """The dtype of a product. Under autocast, 16-bit weights decide, since a cast would copy them."""
    device_type = "cpu" if x.is_cpu else x.device.type
    if x.is_meta or x.dtype == torch.float64 or not torch.is_autocast_enabled(device_type):
        return x.dtype
    return weight.dtype if weight.element_size() == 2 else torch.get_autocast_dtype(device_type)


class Operator:
    """An operator whose arguments are `operands` and, last, an instance of the dataclass `options`, if any.

    A schema has no dataclasses, so their fields cross the dispatcher one by one. Decoding makes hundreds of
    tiny calls for each token, on which the dispatcher costs more than the kernel: a call that needs no
    gradient, on plain tensors, with nothing observing, goes straight to `run`.
    """

    def __init__(
        self,
        name: str,
        operands: str,
        options: type | None,
        returns: str,
        run: Callable[..., Any],
        fake: Callable[..., Any],
    ) -> None:
        self._name, self._run, self._options = name, run, options
        types: dict[str, Any] = {field.name: field.type for field in fields(options)} if options else {}
        self._names = tuple(types)
        switches = "".join(f", {_SCHEMA_TYPES[kind]} {switch}" for switch, kind in types.items())
        self._definition = torch.library.custom_op(
            f"hmc::{name}",
            lambda *flat: run(*self._fold(flat)),
            mutates_args=(),
            schema=f"({operands}{switches}) -> {returns}",
        )
        self._definition.register_fake(lambda *flat: fake(*self._fold(flat)))
        if name.endswith("_backward"):
            self._definition.register_autograd(lambda *_: refuse_second(name))
        self.op = getattr(torch.ops.hmc, name).default

    def _fold(self, flat: tuple[Any, ...]) -> tuple[Any, ...]:
        if self._options is None:
            return flat
        count = len(self._names)
        return (*flat[:-count], self._options(**dict(zip(self._names, flat[-count:], strict=True))))

    def flatten(self, *args: Any) -> tuple[Any, ...]:
        if not self._names:
            return args
        return (*args[:-1], *[getattr(args[-1], name) for name in self._names])

    def register_autograd(self, save: Callable[..., None], backward: Callable[..., tuple[Any, ...]]) -> None:
        """`save(ctx, outputs, *args)`; `backward(ctx, *grads)` may leave out its trailing Nones."""

        def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
            save(ctx, output, *self._fold(inputs))
            if recorders:
                ctx.hmc_callers = running_modules()

        def padded(ctx: Any, *grads: Tensor) -> tuple[Any, ...]:
            result = backward(ctx, *grads)
            return result + (None,) * (len(ctx.needs_input_grad) - len(result))

        self._definition.register_autograd(padded, setup_context=setup_context)

    def __call__(self, *args: Any) -> Any:
        if is_observed():
            transforms = forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()
            if transforms and any(isinstance(arg, Tensor) and _is_transformed(arg) for arg in args):
                raise NotImplementedError(
                    f"hmc::{self._name} has no derivative for forward mode or torch.func: use backward() or "
                    "torch.autograd.grad, or leave out the option of patch_model that needs this operator"
                )
            return self.op(*self.flatten(*args))
        tracked = torch.is_grad_enabled()
        for arg in args:
            if isinstance(arg, Tensor) and (
                type(arg) not in PLAIN_TENSORS
                or (tracked and arg.requires_grad)
                or arg.is_meta
                or arg.is_neg()
            ):
                return self.op(*self.flatten(*args))
        return self._run(*args)
