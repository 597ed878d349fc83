"""A stack of experts that stays in its files, and that torch takes for a frozen tensor on the CPU."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from hmc_kernels._compat import NO_TORCH_FUNCTION, make_wrapper, not_compiled, written_by
from hmc_kernels._core.expert_cache import ExpertCache
from hmc_kernels._core.records import map_tensors

#: Of our operators that read experts as they need them.
IMPLEMENTATIONS: dict[Any, Callable[..., Any]] = {}


class Place(NamedTuple):
    cache: ExpertCache
    block: int
    stack: int
    name: str  # of the parameter
    storage: torch.UntypedStorage  # of one byte, for those who tell tensors apart by their storages

    @property
    def layout(self) -> Tensor:
        return self.cache.blocks[self.block][self.stack].layout


def refuse(what: str, name: str, way_out: str = "load the model without max_resident") -> NoReturn:
    raise ValueError(f"{name} stays on disk under max_resident, so it cannot {what}: {way_out}")


def refuse_cast(name: str) -> NoReturn:
    refuse("be cast", name, "give the dtype to from_pretrained")


class DiskTensor(Tensor):
    """Or a view of such a stack. It stays where it is when a model moves.

    An operator of torch's gets a copy of the experts that it spans, if those are within the budget.
    """

    place: Place
    __torch_function__ = NO_TORCH_FUNCTION

    def __new__(cls, like: Tensor, requires_grad: bool = False, place: Place | None = None) -> "DiskTensor":
        """The first two are those of `nn.Parameter`, as which accelerate makes it anew."""
        made = make_wrapper(cls, like, requires_grad)
        made.place = place or like.place  # type: ignore[attr-defined]
        return made

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        return f"DiskTensor({self.place.name}, shape={list(self.shape)}, dtype={self.dtype})"

    def __deepcopy__(self, memo: dict[int, object]) -> "DiskTensor":
        """The copy shares the files and the budget."""
        vars(made := DiskTensor(self, self.requires_grad)).update(vars(self))
        return made

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        refuse("be pickled", self.place.name, "call the model's save_pretrained")

    def untyped_storage(self) -> torch.UntypedStorage:
        return self.place.storage

    def _layout(self) -> Tensor:
        whole = self.place.layout
        flat = torch.empty(whole.nbytes // self.itemsize, dtype=self.dtype, device="meta")
        return flat.as_strided(self.shape, self.stride(), self.storage_offset())

    def _span(self) -> tuple[range, int]:
        """The experts that it touches, and its elements in each."""
        each, first = (
            self.place.layout.nbytes // len(self.place.layout) // self.itemsize,
            self.storage_offset(),
        )
        last = first + sum(
            (size - 1) * stride for size, stride in zip(self.shape, self.stride(), strict=True)
        )
        return range(first // each, last // each + 1 if self.numel() else 0), each

    def is_stack(self) -> bool:
        """Whether its first axis still runs over all the experts."""
        (experts, each), count = self._span(), len(self.place.layout)
        return self.ndim > 1 and len(self) == len(experts) == count and (count == 1 or self.stride(0) == each)

    def in_slots(self) -> Tensor:
        """The same view of the cache's slots, which a kernel indexes as `fetch` tells it."""
        cache, block, stack, *_ = self.place
        slots = cache.view(block, stack, self.dtype)
        shape, strides = (len(slots), *self.shape[1:]), (slots.stride(0), *self.stride()[1:])
        return slots.as_strided(shape, strides, slots.storage_offset() + self.storage_offset())

    def read(self) -> Tensor:
        (cache, block, stack, name, _), (experts, each) = self.place, self._span()
        if (size := len(experts) * each * self.itemsize) > cache.most_bytes:
            way_out = "raise max_resident, or remove what patch_report gives as keeping it from our kernel"
            refuse(f"give {size:,} bytes at once to code other than ours", name, way_out)
        copy = torch.empty(len(experts), each, dtype=self.dtype, device="cpu")
        for expert, out in zip(experts, copy.view(torch.uint8), strict=True):
            cache.copy(block, stack, expert, out)
        return copy.as_strided(self.shape, self.stride(), self.storage_offset() % each)

    @classmethod
    @not_compiled
    def __torch_dispatch__(
        cls, op: Any, types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if op in IMPLEMENTATIONS:
            return IMPLEMENTATIONS[op](*args)
        kwargs, name = kwargs or {}, op.overloadpacket.__name__
        for target in written_by(op, args, kwargs):
            if isinstance(target, DiskTensor):
                refuse("be changed", target.place.name)
        if isinstance(first := next(iter(args), None), DiskTensor):
            if name == "to" or name == "_to_copy":
                options = [*args[1:], *kwargs.values()]
                dtype = next((one for one in options if isinstance(one, torch.dtype)), first.dtype)
                moves = any(isinstance(one, torch.device) and one != first.device for one in options)
                if first.is_stack() and dtype != first.dtype:
                    refuse_cast(first.place.name)
                if dtype == first.dtype and (first.is_stack() if moves else name == "to"):
                    return DiskTensor(first)
            elif (result := op.decompose(*args, **kwargs)) is not NotImplemented:
                return result  # in inference mode, such as `reshape`, which may or may not copy
            elif op.is_view:
                with torch.inference_mode(first.is_inference()):
                    views = op(first._layout(), *args[1:], **kwargs)
                    return map_tensors(lambda view: DiskTensor(view, place=first.place), views)
            elif name.startswith("new_") or name.endswith("_like"):
                shell = torch.empty((), dtype=first.dtype, device="cpu").expand(first.shape)
                return op(shell, *args[1:], **kwargs)
        return op(
            *map_tensors(in_memory, args), **{key: map_tensors(in_memory, one) for key, one in kwargs.items()}
        )


def in_memory(tensor: Tensor) -> Tensor:
    return tensor.read() if isinstance(tensor, DiskTensor) else tensor
