"""Turns the operators that a model calls into stages, and runs each as it comes.

Every tensor is a weight, an input, a constant, or the result of a stage. Anything that would make a later
step differ from the list, such as an operator with no stage or a value that Python reads, is refused.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hmc_kernels._backends.cpu.launch import Launch, describe
from hmc_kernels._compat import DispatchMode, TransparentMode
from hmc_kernels._core.disk_tensor import DiskTensor
from hmc_kernels._core.dispatch import choose_for, run_kernel
from hmc_kernels._core.kernel import Kernel, Out
from hmc_kernels._core.observers import is_recorded
from hmc_kernels._core.operator import OPERATORS, KernelOperator, Listing, read_call
from hmc_kernels._core.records import tensors_in
from hmc_kernels._core.strides import EMPTY
from hmc_kernels._ops.elementwise import Elementwise, Result
from hmc_kernels._steps.lowering import LOWERINGS

#: The usual ones that never copy. Others are found by taking them apart.
_VIEWS = {
    "view",
    "_unsafe_view",
    "unflatten",
    "transpose",
    "permute",
    "select",
    "slice",
    "unsqueeze",
    "expand",
}
_UNINITIALIZED = {"empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"}
#: They read only the shape of their operand, or take in a tensor that Python made.
_CONSTANT = {"zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full", "lift_fresh"}
#: They reach the values without the dispatcher.
_READERS = (Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__repr__)


class NoStageError(Exception):
    """Why something cannot be a stage."""


class Moving(NamedTuple):
    """An operand that lies elsewhere at each step. Each member but `offset` is the number of a variable.

    Attributes:
        offset: Bytes to add to the address.
        length: The size of its axis of keys.
        strides: Those of its first axes.
    """

    address: int
    offset: int = 0
    length: int | None = None
    strides: tuple[int, ...] = ()


def storage_of(tensor: Tensor) -> int:
    return id(tensor.place) if isinstance(tensor, DiskTensor) else tensor.untyped_storage().data_ptr()


@functools.cache
def _classify(op: Any) -> tuple[str, str | None]:
    name = op.overloadpacket.__name__
    if op.namespace == "hmc":
        return name, "ours" if issubclass(OPERATORS.get(name, object), KernelOperator) else None
    kinds = {
        "view": _VIEWS,
        "uninitialized": _UNINITIALIZED,
        "lowered": {*LOWERINGS, *(f"{n}_" for n in LOWERINGS)},
    }
    return name, next(
        (kind for kind, names in kinds.items() if name in names and op.namespace == "aten"), None
    )


class _Thread(threading.local):
    recorder: "Recorder | None" = None


_thread = _Thread()


def is_recording_step() -> bool:
    return _thread.recorder is not None


class _Operators(DispatchMode):
    def __torch_dispatch__(self, op: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if (recorder := _thread.recorder) is not None:
            try:
                return recorder.take(op, args, kwargs or {})
            except NoStageError as error:
                recorder.refuse(str(error))
        return op(*args, **(kwargs or {}))


class _Readers(TransparentMode):
    def __torch_function__(
        self, function: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if function in _READERS and (recorder := _thread.recorder) is not None:
            recorder.refuse(f"it reads a tensor's values with {function.__name__}")
        return function(*args, **(kwargs or {}))


class Recorder:
    """It keeps every tensor alive, so that a storage's address names it.

    Attributes:
        calls: Each stage's call, and its outputs.
        born: For the storage of each result, how many stages there were when it was made.
        moving: By the `id` of the operand.
        refusal: The first, outside an `attempt`. From then on nothing is recorded.
    """

    def __init__(self, backend: str) -> None:
        self.backend = backend
        self.refusal: str | None = None
        self.launches: list[Launch] = []
        self.calls: list[tuple[Kernel[Any], Any]] = []
        self.born: dict[int, int] = {}
        self.moving: dict[int, Moving] = {}
        self.variables: list[int] = []
        self.weights: set[int] = set()
        self._inputs: set[int] = set()
        self._constants: set[int] = {0}
        self._alive: list[object] = []
        self._attempt: int | None = None
        self._operators = _Operators()

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        with _Readers(), self._operators, self._as(self):
            yield

    def paused(self) -> contextlib.AbstractContextManager[None]:
        return self._as(None)

    @contextlib.contextmanager
    def _as(self, recorder: "Recorder | None") -> Iterator[None]:
        before, _thread.recorder = _thread.recorder, None if self.refusal else recorder
        try:
            yield
        finally:
            _thread.recorder = None if self.refusal else before

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        """Inside, a refusal is raised and earlier results are read-only. An error undoes its stages."""
        self._attempt = first = len(self.launches)
        try:
            yield
        except BaseException:
            del self.launches[first:], self.calls[first:]
            raise
        finally:
            self._attempt = None

    def refuse(self, reason: str) -> None:
        if self._attempt is not None:
            raise NoStageError(reason)
        self.refusal, _thread.recorder = self.refusal or reason, None

    def add_input(self, tensor: Tensor) -> Tensor:
        """Its owner fills it before each launch, or reads it afterwards."""
        self._alive.append(tensor)
        self.born.pop(storage_of(tensor), None)
        self._inputs.add(storage_of(tensor))
        return tensor

    def add_result(self, tensor: Tensor) -> Tensor:
        self._alive.append(tensor)
        self.born[storage_of(tensor)] = len(self.launches)
        return tensor

    def add_moving(self, tensor: Tensor, where: Moving) -> Tensor:
        self.moving[id(self.add_input(tensor))] = where
        return tensor

    def add_variables(self, count: int) -> range:
        self.variables += [0] * count
        return range(len(self.variables) - count, len(self.variables))

    def knows(self, tensor: Tensor) -> bool:
        storage = storage_of(tensor)
        return any(storage in kind for kind in (self.born, self.weights, self._inputs, self._constants))

    def run(self, call: Kernel[Out], out: Out, backend: str | None = None) -> Out:
        """Adds a stage. Any copy that its launch needs becomes a stage before it."""
        if not all(map(self.knows, tensors_in(call))):
            raise NoStageError("it reads a tensor that is neither a weight nor computed in the step")
        with self.paused():
            name, reason = choose_for(backend or self.backend, call.like(), call.matmul())
        if name != "cpu":
            raise NoStageError(f"its {call.name} runs on the {name} backend{f': {reason}' if reason else ''}")
        launch = describe(call, out)
        with self.paused():
            run_kernel(call, out, name) if is_recorded() else launch.run()
        self.launches.append(launch)
        self.calls.append((call, out))
        return out

    def copy(self, moving: Tensor, source: Tensor) -> None:
        self.run(Elementwise(x=source, operation="copy"), Result(out=moving))

    @contextlib.contextmanager
    def rewriting(self) -> Iterator[None]:
        """For a trial of the list. It finds the moving outputs cleared, and leaves them as they were."""
        written = [x for _, out in self.calls for x in tensors_in(out) if id(x) in self.moving]
        before = [x.clone() for x in written]
        try:
            for tensor in written:
                tensor.zero_()
            yield
        finally:
            for tensor, values in zip(written, before, strict=True):
                tensor.copy_(values)

    def take(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """One of the dispatcher's calls. Until `_operators` is entered again, the calls here go unseen."""
        name, kind = _classify(op)
        if kind == "ours":
            call, backend, needs = read_call(name, args)
            assert isinstance(call, KernelOperator)
            call.check()
            out = call.outputs(empty := Listing(EMPTY), needs)
            self._keep(empty.tensors, self.add_result)
            with self._operators:
                self.run(call, out, backend)
            return empty.tensors
        if kind == "view":
            return op(*args, **kwargs)
        if kind == "uninitialized":
            return self.add_result(op(*args, **kwargs))
        is_pure = not (name.endswith("_") or "out" in kwargs or torch.Tag.nondeterministic_seeded in op.tags)
        operands = tensors_in([*args, *kwargs.values()])
        if name in _CONSTANT or (is_pure and all(storage_of(x) in self._constants for x in operands)):
            return self._keep(op(*args, **kwargs), lambda x: self._constants.add(storage_of(x)))
        if kind == "lowered" and "out" not in kwargs:
            return self._lower(op, name, args, kwargs)
        with self._operators:
            if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        if op.is_view and is_pure:
            return op(*args, **kwargs)
        raise NoStageError(
            "it reads a tensor's value" if name == "_local_scalar_dense" else f"it calls {name}"
        )

    def _keep(self, result: Any, note: Callable[[Tensor], object]) -> Any:
        self._alive.append(result)
        for tensor in tensors_in(result):
            note(tensor)
        return result

    def _lower(self, op: Any, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """The stages overwrite torch's result, so that this step has the very numbers of the launch."""
        if not name.endswith("_"):
            out = self._keep(op(*args, **kwargs), self.add_result)
        elif self.born.get(storage_of(out := args[0]), -1) < (self._attempt or 0):
            raise NoStageError(f"it calls {name} on a tensor that it was given")
        if not all(x.is_cpu for x in tensors_in(out)):
            raise NoStageError("it moves a tensor to another device")
        try:
            with self._operators:
                for call in LOWERINGS[name.removesuffix("_")](out, *args, **kwargs):
                    self.run(*call)
        except (ValueError, TypeError) as error:
            raise NoStageError(f"it calls {name} in a form that has no stage: {error}") from error
        return out
