"""An optimizer's state by the names of its weights, so that it loads however they are sharded next time.

The moments, which have their weights' shapes, go through `torch.distributed.checkpoint`. The rest is the
same in every process.
"""

import contextlib
import os
import pickle
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME

from hmc_hf._errors import reading_file
from hmc_patches.compat.trainer import WRAPPERS, resume_schedule

MOMENTS = "moments"
#: What the flags and the device decide. The rest of a group is state, for optimizers that keep some there.
_FROM_FLAGS = ("params", "initial_lr", "weight_decay", "betas", "eps", "fused", "foreach", "capturable")
_METADATA = re.compile(
    r"torch\.distributed\.checkpoint\.(filesystem:_StorageInfo|metadata:(\w*Metadata|MetadataIndex|StorageMeta|"
    r"TensorProperties|_MEM_FORMAT_ENCODING))|torch:Size|torch\.serialization:_get_layout|"
    r"pathlib(\._local)?:PosixPath"
)
_WAY_OUT = "resume from another checkpoint"


def _weights(model: nn.Module, optimizer: Optimizer) -> dict[str, Any]:
    """In the optimizer's order. The names are those of a model that nothing has wrapped."""
    names = {
        id(weight): ".".join(part for part in name.split(".") if part not in WRAPPERS)
        for name, weight in model.named_parameters()
    }
    return {names[id(weight)]: weight for group in optimizer.param_groups for weight in group["params"]}


def _interleaved(tensor: Any) -> int | None:
    """The mesh's axis along which a shard is several runs of columns, as that of an expert `lora_B` is."""
    cuts = [cut for cut in getattr(tensor, "placements", ()) if not cut.is_replicate()]
    return tensor.placements.index(cuts[0]) if len(cuts) == 1 and hasattr(cuts[0], "split_factor") else None


def _as_stored(tensor: Any) -> Tensor:
    """A checkpoint takes each shard for one block."""
    if (axis := _interleaved(tensor)) is None:
        return tensor
    mesh = tensor.device_mesh
    whole = DTensor.from_local(tensor.full_tensor(), mesh, [Replicate()] * mesh.ndim)
    return whole.redistribute(
        mesh, [Shard(0) if at == axis else Replicate() for at in range(mesh.ndim)]
    ).clone()


def _as_shard(weight: Any, own: Tensor) -> Tensor:
    mesh, own = weight.device_mesh, own.to(weight.device)
    return DTensor.from_local(own, mesh, weight.placements, shape=weight.shape, stride=weight.stride())


def _as_placed(weight: Any, stored: Any) -> Tensor:
    if (axis := _interleaved(weight)) is None:
        return stored
    mesh, cut = weight.device_mesh, weight.placements[axis]
    runs = stored.full_tensor().unflatten(cut.dim, (cut.split_factor, mesh.size(axis), -1))
    own = runs.select(cut.dim + 1, mesh.get_local_rank(axis)).flatten(cut.dim, cut.dim + 1)
    return _as_shard(weight, own.clone(memory_format=torch.contiguous_format))


@contextlib.contextmanager
def _plain_errors(folder: Path) -> Iterator[None]:
    """Every process hears of a failure, as something that is no `Exception`."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
            yield
    except dcp.CheckpointException as failure:
        error = next(iter(failure.failures.values()))[0]
        raise OSError(f"{folder} failed: {error!r}") from error


def save(model: nn.Module, optimizer: Optimizer, scheduler: LRScheduler, folder: Path, first: bool) -> None:
    """Every process takes part."""
    weights, saved = _weights(model, optimizer), optimizer.state_dict()
    names, moments, rest = list(weights), {}, dict[str, Any]()
    for index, values in sorted(saved["state"].items()):
        name, rest[names[index]] = names[index], {}
        for key, value in values.items():
            if type(value) in (Tensor, DTensor) and value.ndim and value.shape == weights[name].shape:
                moments[f"{name}/{key}"] = _as_stored(value)
            else:
                rest[name][key] = value.full_tensor() if isinstance(value, DTensor) else value
    with _plain_errors(folder / MOMENTS):  # the files record their path, which need not give away a home
        dcp.save(moments, checkpoint_id=os.path.relpath(folder / MOMENTS), no_dist=not dist.is_initialized())
    if first:
        groups = [
            group | {"params": [names[index] for index in group["params"]]} for group in saved["param_groups"]
        ]
        torch.save({"state": rest, "param_groups": groups}, folder / OPTIMIZER_NAME)
        torch.save(scheduler.state_dict(), folder / SCHEDULER_NAME)


def _read(path: Path) -> Any:
    with reading_file(path, "is damaged", _WAY_OUT):
        return torch.load(path, map_location="cpu", weights_only=True)


def _read_format_1(weights: dict[str, Any], path: Path) -> dict[str, Any]:
    """It numbered the weights, and had a file for each process if they were sharded."""
    saved, names = _read(path), dict(enumerate(weights))

    def placed(weight: Any, value: Any) -> Any:
        is_part = (
            isinstance(weight, DTensor) and torch.is_tensor(value) and value.shape == weight.to_local().shape
        )
        return _as_shard(weight, value) if is_part else value

    state = {
        name: {key: placed(weights[name], value) for key, value in saved["state"][index].items()}
        for index, name in names.items()
        if index in saved["state"]
    }
    groups = [
        g | {"params": [names.get(i, f"weight {i}") for i in g["params"]]} for g in saved["param_groups"]
    ]
    return {"state": state, "param_groups": groups}


class _OnlyMetadata(pickle.Unpickler):
    """torch unpickles the index of the moments with no restriction, which would run any code in it."""

    def find_class(self, module: str, name: str) -> Any:
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if not (is_dtype or _METADATA.fullmatch(f"{module}:{name}")):
            raise pickle.UnpicklingError(f"it calls {module}.{name}")
        return super().find_class(module, name)


def _read_moments(weights: dict[str, Any], folder: Path, state: dict[str, Any]) -> None:
    with (
        reading_file(index := folder / ".metadata", "is no index of moments", _WAY_OUT),
        index.open("rb") as file,
    ):
        _OnlyMetadata(file).load()
    reader, moments = dcp.FileSystemReader(folder), {}
    for key, entry in sorted(reader.read_metadata().state_dict_metadata.items()):
        weight, dtype = weights[key.rpartition("/")[0]], entry.properties.dtype  # type: ignore[union-attr]
        moments[key] = _as_stored(torch.zeros_like(weight, dtype=dtype, requires_grad=False))
    with _plain_errors(folder):
        dcp.load(moments, storage_reader=reader, no_dist=not dist.is_initialized())
    for key in list(moments):
        name, _, moment = key.rpartition("/")
        state[name][moment] = _as_placed(weights[name], moments.pop(key))


def load(
    model: nn.Module, optimizer: Optimizer, scheduler: LRScheduler, folder: Path, rank_file: str
) -> None:
    """Every process takes part. `rank_file` is its own in a sharded checkpoint of format 1."""
    weights, is_new = _weights(model, optimizer), (folder / MOMENTS).is_dir()
    saved = _read(folder / OPTIMIZER_NAME) if is_new else _read_format_1(weights, folder / rank_file)
    group_of = {name: group for group in saved["param_groups"] for name in group["params"]}
    if mismatched := weights.keys() ^ group_of.keys():
        raise ValueError(
            f"only one of {folder} and this run trains {min(mismatched)}: give its flags as they were"
        )
    if is_new:
        _read_moments(weights, folder / MOMENTS, saved["state"])
    names, groups = list(weights), optimizer.state_dict()["param_groups"]
    for group in filter(lambda group: group["params"], groups):
        group |= {
            key: value for key, value in group_of[names[group["params"][0]]].items() if key not in _FROM_FLAGS
        }
    state = {index: saved["state"][name] for index, name in enumerate(names) if name in saved["state"]}
    for group in filter(lambda group: not group["params"], groups):  # its rate may be the one that is logged
        group["lr"] = group_of[names[0]]["lr"]
    optimizer.load_state_dict({"state": state, "param_groups": groups})
    resume_schedule(scheduler, _read(folder / SCHEDULER_NAME))
