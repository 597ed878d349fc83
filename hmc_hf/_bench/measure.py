"""Measures one side of one workload. Each gets a process of its own, so that peak memory is its alone."""

import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from hmc_hf import patch_model, patch_report
from hmc_hf._bench import boundary, models, peers
from hmc_hf._bench.workloads import WORKLOADS, Work, expert_losses, modules_of, train
from hmc_hf._machine import peak_bytes, seconds_of
from hmc_kernels._backends.device.backend import DeviceBackend
from hmc_kernels._core.dispatch import BACKENDS

PATCHED = "hmc_hf"
#: Short steps are repeated beyond the count that is asked for, until they fill this many seconds.
_LEAST_SECONDS, _MOST_STEPS = 2.0, 48
#: What a first step may lose to paging the weights in.
_WARM_UP_SECONDS = 15.0


@dataclass(frozen=True)
class Setup:
    model: str
    dtype: str
    device: str
    backend: str
    random_weights: bool
    steps: int
    quantize: bool = False
    mxfp8: bool = False
    loss_steps: int = 0  # that train the experts before a step is timed
    format: str | None = None
    activations: str | None = None
    base: str | None = None
    rows: int = 1  # of a training step
    fused_loss: bool = False
    lora_rank: int = 0


def _prepare(setup: Setup, workload: str, tokens: int, side: str) -> tuple[nn.Module, Work]:
    torch.manual_seed(0)
    dtype = getattr(torch, setup.dtype)
    if workload == boundary.NAME:
        module = boundary.Boundary().to(setup.device)
        run: Any = module.fused(setup.backend) if side == PATCHED else module
        if side == peers.COMPILED:
            run = torch.compile(module)
        return module, boundary.work(module, run, tokens, dtype)
    named = models.named_by(setup.model, setup.base)
    if side == PATCHED and setup.quantize:
        named = named.quantized_to(setup.format or "mxfp8")
    model, text = models.load(named, dtype, setup.random_weights, setup.device, dequantized=side != PATCHED)
    model.eval()
    if side == PATCHED:
        patch_model(
            model,
            mxfp8=setup.mxfp8,
            backend=setup.backend,
            activations=setup.activations,
            fused_loss=setup.fused_loss,
        )
    elif side in peers.PEERS:
        peers.apply(side, model)
    else:
        model.set_experts_implementation(side)
    if setup.lora_rank:
        models.add_lora(model, setup.lora_rank)
    if workload == "train":
        return model, train(model, text.to(setup.device), tokens, setup.rows)
    return model, WORKLOADS[workload](model, text.to(setup.device), tokens)


def _time(
    step: Callable[[], object], device: torch.device, steps: int, hopeless: float = math.inf
) -> list[float]:
    """The seconds of each step after a first one, which warms up; or of that alone, if it is `hopeless`."""
    times: list[float] = []
    while len(times) <= steps or (sum(times[1:]) < _LEAST_SECONDS and len(times) <= _MOST_STEPS):
        times.append(seconds_of(step, device))
        if times[0] > hopeless:
            return times
    return times[1:]


def _peak_mb(step: Callable[[], object], device: torch.device) -> float:
    """On an accelerator it is of one more step, so that loading, compiling and tuning do not count."""
    if device.type != "cpu":
        torch.accelerator.reset_peak_memory_stats(device)
        step()
    return peak_bytes(device) / 1e6


def _fallbacks() -> list[str]:
    """The calls that an accelerator's backend has a kernel for, and yet left to the reference."""
    return [
        f"{function}: {reason}"
        for backend in BACKENDS.values()
        if isinstance(backend, DeviceBackend)
        for function, reasons in backend.fallbacks.items()
        if not isinstance(backend.kernel(function), str)
        for reason in reasons
    ]


def _saved_for_backward(model: nn.Module, forward: Callable[[], Tensor], by_part: bool) -> dict[str, float]:
    """Megabytes that a forward pass keeps, weights aside: in all, and `by_part` in gates and experts."""
    weights = {tensor.untyped_storage().data_ptr() for tensor in (*model.parameters(), *model.buffers())}
    saved: dict[str, dict[int, int]] = {"saved_mb": {}} | ({"moe_saved_mb": {}} if by_part else {})
    inside: list[nn.Module] = []
    for module in modules_of(model, "gate", "experts") if by_part else ():
        module.register_forward_pre_hook(lambda module, args: inside.append(module))
        module.register_forward_hook(lambda module, args, out: inside.remove(module))

    def note(tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in weights:
            for name in saved if inside else ["saved_mb"]:
                saved[name][storage.data_ptr()] = storage.nbytes()
        return tensor.detach()

    model.zero_grad()
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        forward()
    return {name: sum(sizes.values()) / 1e6 for name, sizes in saved.items()}


def measure(setup: Setup, workload: str, tokens: int, side: str, rival: float = math.inf) -> dict[str, Any]:
    """`side` is `PATCHED`, or a way to run stock.

    A side that is far behind the seconds of a `rival` stops after one step: eager experts can take minutes.
    A peer never does, because it compiles in that step.
    """
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    device, (model, work) = torch.device(setup.device), _prepare(setup, workload, tokens, side)
    hopeless = math.inf if side in peers.PEERS else _WARM_UP_SECONDS + 3 * rival
    losses = expert_losses(model, tokens, setup.loss_steps, setup.rows) if setup.loss_steps else None
    times = _time(work.step, device, setup.steps, hopeless)
    seconds = statistics.median(times)
    result: dict[str, Any] = {"seconds": seconds, "all_seconds": times, "tokens_s": work.tokens / seconds}
    result["peak_mb"] = _peak_mb(work.step, device)
    if losses:
        result["losses"] = losses
    if side == PATCHED:
        result["backends"] = sorted({row.backend for row in patch_report(model).rows if row.backend})
        result["fallbacks"] = _fallbacks()
    if work.flop:
        result["gflop_s"] = work.flop / seconds / 1e9
    if work.bytes_moved:
        result["gb_s"] = work.bytes_moved / seconds / 1e9
    if work.forward:  # compiled code calls no hook that is added later
        result |= _saved_for_backward(model, work.forward, by_part=side != peers.COMPILED)
    return result


def limits(setup: Setup) -> dict[str, float]:
    """torch's best rates here: reading 1 GiB, and a square matmul in the model's dtype or in float32."""
    device = torch.device(setup.device)
    size = 2048 if device.type == "cpu" else 8192  # long enough to hide an accelerator's launch
    stream = torch.ones(1 << 28, device=device)

    def matmul_rate(dtype: torch.dtype) -> float:
        a = torch.randn(size, size, dtype=dtype, device=device)
        return 2 * size**3 / min(_time(lambda: a @ a.T, device, 1)) / 1e9

    return {
        "gb_s": stream.nbytes / min(_time(stream.sum, device, 1)) / 1e9,
        "gflop_s": max(map(matmul_rate, {getattr(torch, setup.dtype), torch.float32})),
    }
