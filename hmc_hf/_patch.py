"""`patch_model` and `unpatch_model`."""

import warnings
from typing import TypeVar

import torch
from torch import nn

from hmc_hf._report import check_model, summarise, to_row
from hmc_kernels import FallbackWarning
from hmc_kernels._backends import check_backend, choose
from hmc_patches import patcher
from hmc_patches.state import Patch

Model = TypeVar("Model", bound=nn.Module)


def patch_model(
    model: Model,
    *,
    gates: bool = True,
    experts: bool = True,
    hyper_connections: bool = True,
    attention: bool = True,
    dense: bool = True,
    mxfp8: bool = False,
    backend: str = "auto",
    strict: bool = False,
) -> Model:
    """Run the model's modules on fused kernels. It works in place, and returns the model.

    Parameters, state-dict keys, hooks and saved files stay as they are. A second call replaces the choices of
    the first. After an error the model is as it was. `patch_report` lists what was done, and why not.

    Args:
        model: Any module that holds transformers' layers, on any device, the meta device included.
        gates: Patch the routers.
        experts: Patch the expert blocks.
        hyper_connections: Patch hyper-connections. This version only reports them.
        attention: Patch sparse attention. This version only reports it.
        dense: Patch the layers around those: RMSNorms, ordinary attention and linear layers.
        mxfp8: Train in MXFP8. This version refuses it.
        backend: "auto" picks one for each call. "cpu" and "reference" insist, and raise if they cannot run.
        strict: Raise `RuntimeError` if anything asked for, apart from `dense`, would stay stock.
    """
    check_model(model)
    options = {"gates": gates, "experts": experts, "hyper_connections": hyper_connections}
    options |= {"attention": attention, "dense": dense}
    for name, value in {**options, "mxfp8": mxfp8, "strict": strict}.items():
        if not isinstance(value, bool):
            raise TypeError(f"{name} must be True or False, not {value!r}")
    if mxfp8:
        raise NotImplementedError("this version of hmc_hf has no MXFP8 layers: leave mxfp8=False")
    check_backend(backend)
    if backend == "cpu":
        choose(backend, "cpu", torch.float32)  # raises now, and not in the first forward, if it is not built

    steps = patcher.plan(model, options, backend)
    asked = [step for step in steps if options[step.kind.option] and step.kind.option != "dense"]
    left = [to_row(step) for step in asked if not isinstance(step.outcome, Patch)]
    if left and strict:
        raise RuntimeError(f"strict=True, but these modules would stay stock:\n{summarise(left)}")
    # Warnings come before the change, because a filter can turn them into errors.
    if left:
        _warn(f"these modules stay stock:\n{summarise(left)}")
    patched = [to_row(step) for step in steps if isinstance(step.outcome, Patch)]
    if not patched:
        _warn(f"there is nothing to patch in this {type(model).__name__}; it runs as it did")
    elif all(step.kind.option == "dense" for step in steps):
        _warn(
            f"this {type(model).__name__} has no gates or experts to patch; only its dense layers are patched"
        )
    for reason in dict.fromkeys(row.reason for row in patched if row.backend == "reference" != backend):
        _warn(f"some modules will run on the reference backend: {reason}")
    patcher.apply(model, steps)
    return model


def _warn(message: str) -> None:
    warnings.warn(f"hmc_hf: {message}", FallbackWarning, stacklevel=3)


def unpatch_model(model: Model) -> Model:
    """Give every patched module transformers' own code back. It works in place, and returns the model."""
    check_model(model)
    patcher.remove(model)
    return model
