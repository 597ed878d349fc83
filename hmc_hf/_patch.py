"""`patch_model` and `unpatch_model`."""

import math
import warnings
from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import nn

from hmc_cli.options import ACTIVATIONS
from hmc_hf import _machine
from hmc_hf._on_devices import ONLY_ON_CPUS
from hmc_hf._report import TRAINING, backend_for, check_model, placement, summarise, to_row
from hmc_kernels import FallbackWarning
from hmc_kernels._backends.ascend.capability import LowPrecisionCapabilityError, require_mxfp8
from hmc_kernels._backends.device.backend import DeviceBackend
from hmc_kernels._core.dispatch import BACKENDS, check_backend, choose
from hmc_patches import adapters, patcher
from hmc_patches.compat.fsdp import mend_experts
from hmc_patches.core.sharded import gathered
from hmc_patches.core.state import Patch
from hmc_patches.kinds import LOSS
from hmc_patches.modules import precision
from hmc_patches.modules.loss import Losses
from hmc_patches.modules.sparse.training import MODES, Training

Model = TypeVar("Model", bound=nn.Module)
#: Only the report says what became of these layers.
_QUIET = ("dense", "linear_attention")


def patch_model(
    model: Model,
    *,
    gates: bool = True,
    experts: bool = True,
    hyper_connections: bool = True,
    attention: bool = True,
    dense: bool = True,
    fused_loss: bool = False,
    mxfp8: bool = False,
    mxfp8_skip: Sequence[str] = (),
    backend: str = "auto",
    strict: bool = False,
    train_indexer: str | None = None,
    indexer_loss_coef: float = 1.0,
    activations: str | None = None,
    decoding: bool = True,
    linear_attention: bool = True,
) -> Model:
    """Run the model's modules on fused kernels. It works in place, and returns the model.

    Parameters, state-dict keys, hooks and saved files stay as they are. A second call replaces the choices of
    the first. After an error the model is as it was. `patch_report` lists what was done, and why not.

    Args:
        model: Any module that holds transformers' layers, on any device, the meta device included.
        gates: Patch the routers.
        experts: Patch the expert blocks.
        hyper_connections: Patch hyper-connections, and the layers that apply them.
        attention: Patch sparse attention, with its indexers and compressors.
        dense: Patch the layers around those: RMSNorms, ordinary attention and linear layers.
        fused_loss: In training, given labels, compute the loss without ever holding all the logits. The
            output's `logits` is then None. The forward argument `skip_logits` overrides "in training".
        mxfp8: Run the three products of linear layers and experts in MXFP8, and keep their activations in 8
            bits. The weights stay as they are. Gates, the output head, indexers and hyper-connections keep
            their precision. On an NPU that lacks MXFP8 it raises `LowPrecisionCapabilityError`.
        mxfp8_skip: More modules to keep so, with all inside them: globs for their names or the names' ends.
        backend: "auto" picks one for each call. "cpu", "ascend", "triton" and "reference" insist, and
            raise if they cannot run on this machine.
        strict: Raise `RuntimeError` if anything asked for, but `dense` or `linear_attention`, stays stock.
        train_indexer: In training, add the indexers' KL loss to the model's, and return it as `indexer_loss`.
            "dense" is the warm-up, over all visible keys, and "sparse" is over the keys that they pick.
        indexer_loss_coef: The weight of that loss.
        activations: "int8" rounds the input of each layer that is packed as integers or FP4 to 8 bits, in
            blocks of 32, and multiplies in integers. That is faster, and changes the numbers. Gradients and
            adapters stay in floating point.
        decoding: On a CPU, run each step of `generate` as one launch. What cannot be runs module by module.
        linear_attention: Patch layers of the gated delta rule and of Mamba-2.
    """
    check_model(model)
    options = {"gates": gates, "experts": experts, "hyper_connections": hyper_connections}
    options |= {"attention": attention, "dense": dense, "decoding": decoding}
    options["linear_attention"] = linear_attention
    for name, value in {**options, "fused_loss": fused_loss, "mxfp8": mxfp8, "strict": strict}.items():
        if not isinstance(value, bool):
            raise TypeError(f"{name} must be True or False, not {value!r}")
    skip = precision.check_patterns("mxfp8_skip", mxfp8_skip)
    if skip and not mxfp8:
        raise ValueError("mxfp8_skip has no effect by itself: set mxfp8=True")
    if activations not in (None, *ACTIVATIONS):
        raise ValueError(f"activations must be None or one of {ACTIVATIONS}, not {activations!r}")
    check_backend(backend)
    adapters.check(model)
    if backend == "cpu":
        choose(backend, "cpu", torch.float32)  # raises now, and not in the first forward, if it is not built
    elif isinstance(found := BACKENDS.get(backend), DeviceBackend) and isinstance(found.toolkit, str):
        raise ValueError(f"backend {backend!r} cannot run here: {found.toolkit}. Use backend='auto'.")

    losses = Losses(fused_loss, _training(train_indexer, indexer_loss_coef))
    options["loss"] = any(losses)
    steps = patcher.plan(
        gathered(model), options, backend, losses, skip if mxfp8 else None, bool(activations)
    )
    # Warnings come before the change, because a filter can turn them into errors.
    _review(model, list(filter(patcher.is_listed, steps)), options, strict)
    patched = [step for step in filter(patcher.is_listed, steps) if isinstance(step.outcome, Patch)]
    _check_npu([step for step in patched if isinstance(step.outcome, Patch) and step.outcome.mxfp8], backend)
    if mxfp8 and not any(to_row(step).precision == TRAINING for step in patched):
        _warn("mxfp8=True has no effect: no linear layer or expert block of this model can train in MXFP8")
    if activations and not any(to_row(step).activations for step in patched):
        _warn(f"activations={activations!r} has no effect until the model is quantized to integers or FP4")
    if fused_loss and not any(step.kind is LOSS for step in steps):
        _warn("fused_loss=True has no effect: patch the model that takes the labels")
    choices = (
        backend_for(step) for step in patched if backend == "auto" and step.kind.option != "linear_attention"
    )
    slow = (reason for name, reason in choices if name == "reference" and reason != ONLY_ON_CPUS)
    for reason in dict.fromkeys(filter(None, slow)):
        _warn(f"some modules will run on the reference backend: {reason}")
    patcher.apply(model, steps)
    mend_experts(model)
    return model


def _check_npu(in_mxfp8: list[patcher.Step], backend: str) -> None:
    """A model on the CPU of an NPU machine may be about to move, or may be meant to stay."""
    if not in_mxfp8 or backend not in ("auto", "ascend"):
        return
    there = [step for step in in_mxfp8 if backend == "ascend" or placement(step.module)[0] == "npu"]
    if not there and getattr(_machine.accelerator(), "type", None) != "npu":
        return
    try:
        require_mxfp8(BACKENDS["ascend"], any(step.kind.name == "experts" for step in there or in_mxfp8))
    except LowPrecisionCapabilityError as error:
        if there:
            raise
        _warn(f"this model is not on the NPU yet, and is not fit to move there. {error}", 2)


def _review(model: nn.Module, steps: list[patcher.Step], options: dict[str, bool], strict: bool) -> None:
    asked = [step for step in steps if options[step.kind.option] and step.kind.option not in _QUIET]
    left = [to_row(step) for step in asked if not isinstance(step.outcome, Patch)]
    if left and strict:
        raise RuntimeError(f"strict=True, but these modules would stay stock:\n{summarise(left)}")
    if left:
        _warn(f"these modules stay stock:\n{summarise(left)}", 2)
    if not any(isinstance(step.outcome, Patch) for step in steps):
        _warn(f"there is nothing to patch in this {type(model).__name__}; it runs as it did", 2)
    elif all(step.kind.option in (*_QUIET, "loss") for step in steps):
        name = type(model).__name__
        _warn(f"this {name} has no gates or experts to patch; only its dense layers are patched", 2)


def _training(mode: str | None, coefficient: float) -> Training | None:
    if mode is not None and mode not in MODES:
        raise ValueError(f"train_indexer must be None or one of {MODES}, not {mode!r}")
    is_number = isinstance(coefficient, int | float) and not isinstance(coefficient, bool)
    if not (is_number and 0 <= coefficient < math.inf):
        raise ValueError(f"indexer_loss_coef must be a finite number of at least 0, not {coefficient!r}")
    if mode is None and coefficient != 1:
        raise ValueError(f"indexer_loss_coef has no effect by itself: set train_indexer to one of {MODES}")
    return None if mode is None else Training(mode, float(coefficient))


def _warn(message: str, depth: int = 1) -> None:
    warnings.warn(f"hmc_hf: {message}", FallbackWarning, stacklevel=2 + depth)


def unpatch_model(model: Model) -> Model:
    """Give every patched module transformers' own code back. It works in place, and returns the model."""
    check_model(model)
    patcher.remove(model)
    return model
