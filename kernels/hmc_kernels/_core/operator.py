"""An operator's declaration, from which come its `torch.library` schema, its fake kernel and its autograd."""

import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple, TypeVar

import torch
from torch import Tensor

from hmc_kernels._compat import PLAIN_TENSORS, is_transformed
from hmc_kernels._core import callers
from hmc_kernels._core.disk_tensor import IMPLEMENTATIONS
from hmc_kernels._core.dispatch import BACKENDS, check_backend, choose_for, run_kernel, select
from hmc_kernels._core.first_derivative import refuse_second
from hmc_kernels._core.kernel import Call, Kernel, Out
from hmc_kernels._core.observers import is_observed, is_recorded
from hmc_kernels._core.quantized import Weight
from hmc_kernels._core.records import (
    Outline,
    Record,
    by_name,
    fields_of,
    flatten,
    leaves,
    outline_of,
    tensors_in,
    unflatten,
)
from hmc_kernels._core.strides import EMPTY, Allocator

T = TypeVar("T")
#: The names of the inputs that need a gradient, with those of nested ones joined by underscores.
Needs = Collection[str]
OPERATORS: dict[str, type["Operator[Any]"]] = {}
_SCHEMA_TYPES = {
    Tensor: "Tensor",
    int: "int",
    float: "float",
    bool: "bool",
    str: "str",
    torch.dtype: "ScalarType",
    tuple[int, int]: "int[]",
}


def needs_gradient(*operands: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in operands)


def compute_dtype(x: Tensor, weight: Weight) -> torch.dtype:
    """The dtype of a product. Under autocast, 16-bit weights decide, since a cast would copy them."""
    device_type = "cpu" if x.is_cpu else x.device.type
    if x.is_meta or x.dtype == torch.float64 or not torch.is_autocast_enabled(device_type):
        return x.dtype
    if isinstance(weight, Tensor) and weight.element_size() == 2:
        return weight.dtype
    return torch.get_autocast_dtype(device_type)


def require_saved(saved: T | None, name: str) -> T:
    if saved is None:
        raise RuntimeError(
            f"hmc::{name} kept nothing for backward, because it was traced without gradients: "
            "trace or export it again with them on"
        )
    return saved


class Listing(Allocator):
    """Lists an operator's outputs for the dispatcher."""

    def __init__(self, source: Allocator) -> None:
        self._source, self.tensors = source, list[Tensor]()

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        self.tensors.append(self._source(*args, **kwargs))
        return self.tensors[-1]


class _Listed(Allocator):
    """Puts such a list back into its record."""

    def __init__(self, tensors: Sequence[Any]) -> None:
        self._tensors, self._taken = tensors, 0

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        self._taken += 1
        return self._tensors[self._taken - 1]


class Operator(Call[Out]):
    """A call that torch knows as `hmc::<name>`. Its autograd is written once, above the backends."""

    #: Whether it reads stacks on disk an expert at a time. Any other operator is given a copy.
    reads_from_disk: ClassVar[bool] = False
    op: ClassVar[Callable[..., list[Tensor]]]
    outline: ClassVar[Outline]
    #: For each leaf, its name, or "" if no gradient reaches it.
    _trainable: ClassVar[tuple[str, ...]]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "name" in vars(cls):
            _register(cls)

    def outputs(self, empty: Allocator, needs: Needs) -> Out:
        """Each comes straight from `empty`. Those that are not needed are None."""
        raise NotImplementedError

    def run(self, out: Out, backend: str) -> None:
        """Fills `out`. Only here may values be read. `backend` is what the caller asked for."""
        raise NotImplementedError

    def save_for_backward(self, out: Out, needs: Needs) -> object:
        """What holds the tensors that `backward` reads. Of the others it gets only shapes and dtypes."""
        return self

    def backward(self, out: Out, grad: Out, needs: Needs, backend: str) -> Record:
        """A record with `grad_<name>` for each of `needs`. In `grad`, an output that has none is None."""
        refuse_second(self.name)

    def apply(self, backend: str = "auto", needs: Needs = ()) -> Out:
        """Checks and runs the call. `needs` is for an operator that computes another's gradients.

        On the tiny calls of decoding the dispatcher costs more than the kernel. So it is skipped by a call
        that needs no gradient, on plain tensors, with nothing observing.
        """
        check_backend(backend)
        if not torch.compiler.is_compiling():
            self.check()
        flat, tracked, observed = flatten(self, self.outline), torch.is_grad_enabled(), is_observed()
        trained, direct = [], not observed
        for place, value in enumerate(flat):
            if not isinstance(value, Tensor):
                continue
            if observed and is_transformed(value):
                raise NotImplementedError(
                    f"hmc::{self.name} has no derivative for forward mode or torch.func: use backward() or "
                    "torch.autograd.grad, or leave out the option of patch_model that needs this operator"
                )
            if tracked and value.requires_grad:
                if self._trainable[place]:
                    trained.append(self._trainable[place])
                else:
                    flat[place] = value.detach()
                direct = False
            direct = direct and type(value) in PLAIN_TENSORS and not (value.is_meta or value.is_neg())
        needs = needs or trained
        if not direct:
            return self.outputs(_Listed(type(self).op(*flat, backend, " ".join(needs))), needs)
        self.run(out := self.outputs(BACKENDS[choose_for(backend, self.like()).name].empty, needs), backend)
        return out


class KernelOperator(Kernel[Out], Operator[Out]):
    """An operator that is one kernel."""

    def run(self, out: Out, backend: str) -> None:
        run_kernel(self, out, select(backend, self.like(), self.matmul()))


class _Between(NamedTuple):
    """Stands for a tensor between the passes."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    saved: bool

    def restore(self, saved: Iterator[Tensor]) -> Tensor:
        if self.saved:
            return next(saved)
        return torch.empty((), dtype=self.dtype, device=self.device).expand(self.shape)


def read_call(name: str, flat: Sequence[Any]) -> tuple[Operator[Any], str, list[str]]:
    """From the arguments of `hmc::<name>`: the call, its backend and its needs."""
    call = unflatten(OPERATORS[name], values := iter(flat))
    return call, next(values), next(values).split()


def _register(cls: type[Operator[Any]]) -> None:
    inputs = list(leaves(fields_of(cls)))
    names = [*(leaf.name for leaf in inputs), "backend", "needs"]
    constant = [leaf.name for leaf in leaves(fields_of(cls.Outputs)) if "no_grad" in leaf.traits]
    cls.outline = outline_of(fields_of(cls))
    cls._trainable = tuple("" if "no_grad" in leaf.traits else leaf.name for leaf in inputs)
    OPERATORS[cls.name], read = cls, functools.partial(read_call, cls.name)

    def run(*flat: Any) -> list[Tensor]:
        call, backend, needs = read(flat)
        call.check()  # a compiled graph comes here directly, and parameters can change between its passes
        empty = Listing(BACKENDS[choose_for(backend, call.like()).name].empty)
        call.run(call.outputs(empty, needs), backend)
        return empty.tensors

    def fake(*flat: Any) -> list[Tensor]:
        call, _, needs = read(flat)
        call.outputs(empty := Listing(EMPTY), needs)
        return empty.tensors

    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
        call, _, needs = read(inputs)
        found = by_name(out := call.outputs(_Listed(output), needs))
        ctx.mark_non_differentiable(*tensors_in([found[name] for name in constant]))
        ctx.set_materialize_grads(False)
        trained = [
            name for name, x in zip(names, inputs, strict=True) if isinstance(x, Tensor) and x.requires_grad
        ]
        saved = {id(tensor) for tensor in tensors_in(call.save_for_backward(out, trained))}
        ctx.save_for_backward(*(value for value in (*inputs, *output) if id(value) in saved))
        ctx.sides = [
            [
                _Between(v.shape, v.dtype, v.device, id(v) in saved) if isinstance(v, Tensor) else v
                for v in side
            ]
            for side in (inputs, output)
        ]
        ctx.callers = callers.current() if is_recorded() else None

    def backward(ctx: Any, grads: list[Tensor | None]) -> tuple[Tensor | None, ...]:
        if all(grad is None for grad in grads):
            return (None,) * len(names)
        saved = iter(ctx.saved_tensors)
        flat, output = ([v.restore(saved) if type(v) is _Between else v for v in side] for side in ctx.sides)
        call, backend, traced = read(flat)
        out, grad = (call.outputs(_Listed(tensors), traced) for tensors in (output, grads))
        needs = [name for name, needed in zip(names, ctx.needs_input_grad, strict=True) if needed is True]
        with callers.backward_of(ctx.callers):
            found = by_name(call.backward(out, grad, needs, backend))
        return tuple(found[f"grad_{name}"] if name in needs else None for name in names)

    schema = "".join(f"{_SCHEMA_TYPES[leaf.type]}{'?' * leaf.optional} {leaf.name}, " for leaf in inputs)
    schema = f"({schema}str backend, str needs) -> Tensor[]"
    definition = torch.library.custom_op(f"hmc::{cls.name}", run, mutates_args=(), schema=schema)
    definition.register_fake(fake)
    definition.register_autograd(backward, setup_context=setup_context)
    cls.op = getattr(torch.ops.hmc, cls.name).default
    if cls.reads_from_disk:
        IMPLEMENTATIONS[cls.op] = run
