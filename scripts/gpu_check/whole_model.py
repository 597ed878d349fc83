"""Qwen3-30B-A3B's shape against the GPU's own limits: the experts' rate, and all its layers in int4."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from transformers import StaticCache

from gpu_check.findings import Finding
from gpu_check.settings import Settings
from gpu_check.shapes import config_for, rows_for
from gpu_check.workers import WorkerError, results_of
from hmc_hf import _machine, patch_model
from hmc_hf._bench import measure, models
from hmc_hf._bench.workloads import train
from hmc_hf._named import Named

#: TFLOP/s on an H100, gigabytes, and a share of the memory's bandwidth.
RATE_TARGET, MEMORY_TARGET, BANDWIDTH_TARGET = 400, 24, 0.5
_LAYERS, _CACHED = 48, 256


def _setup(settings: Settings) -> measure.Setup:
    """For one layer."""
    config_for("qwen3-moe", settings.rehearsal, layers=1).save_pretrained(
        folder := settings.out / "one-layer"
    )
    backend, steps = ("triton", 1) if settings.rehearsal else ("auto", 20)
    return measure.Setup(str(folder), "bfloat16", settings.device, backend, True, steps)


def _tokens(settings: Settings) -> int:
    return 32 if settings.rehearsal else settings.tokens


def _judged(check: str, said: str, target: str, met: bool, applies: bool) -> Iterator[Finding]:
    yield Finding(check, f"{said}, target {target}" if applies else said, met if applies else None)
    yield from (Finding(f"{check}, fallback", reason, False) for reason in measure._fallbacks())


def _experts(settings: Settings) -> Iterator[Finding]:
    rate = (
        measure.measure(_setup(settings), "experts-train", _tokens(settings), measure.PATCHED)["gflop_s"]
        / 1e3
    )
    on_h100 = "H100" in _machine.device_name(torch.device(settings.device))
    said, target = f"{rate:.0f} TFLOP/s", f"at least {RATE_TARGET}"
    yield from _judged("experts, forward and backward", said, target, rate >= RATE_TARGET, on_h100)


def _in_int4(setup: measure.Setup, layers: int) -> Any:
    """Its layers are copies of one, since all in bfloat16 would not fit."""
    model = models.load(Named(setup.model).quantized_to("int4"), torch.bfloat16, True, setup.device)[0]
    first, config = model.model.layers[0], model.config
    model.model.layers = nn.ModuleList(copy.deepcopy(first, {id(config): config}) for _ in range(layers))
    for index, layer in enumerate(model.model.layers):
        layer.self_attn.layer_idx = index
    config.num_hidden_layers = layers
    if getattr(config, "layer_types", None):
        config.layer_types = config.layer_types * layers
    return model


def _tuning(settings: Settings) -> Iterator[Finding]:
    setup, tokens, device = _setup(settings), _tokens(settings), torch.device(settings.device)
    model = _in_int4(setup, 2 if settings.rehearsal else _LAYERS)
    patch_model(model, backend=setup.backend, fused_loss=True)
    model.activation_checkpointing_enable()
    models.add_lora(model, 4)
    optimizer = torch.optim.AdamW(
        (weight for weight in model.parameters() if weight.requires_grad), fused=True
    )
    work = train(
        model, torch.randint(model.config.vocab_size, (tokens,), device=device), tokens, rows_for(tokens)
    )

    def step() -> None:
        work.step()
        optimizer.step()

    step()
    seconds, peak = _machine.seconds_of(step, device), measure._peak_mb(step, device) / 1e3
    said, target = f"{seconds:.2f} s, peak {peak:.1f} GB", f"at most {MEMORY_TARGET} GB"
    yield from _judged("int4, LoRA of rank 4", said, target, peak <= MEMORY_TARGET, not settings.rehearsal)


def _as_a_graph(step: Callable[[], object]) -> Callable[[], object]:
    """Capturing fails if the step makes the host wait."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()  # compiles, and runs the self-checks
    with torch.cuda.graph(graph, stream=stream):
        step()
    return graph.replay


def _bandwidth(setup: measure.Setup) -> float:
    """Bytes in a second: the maker's figure, where torch has it, and otherwise the measured one."""
    found = torch.cuda.get_device_properties(setup.device)
    nominal = 250 * getattr(found, "memory_clock_rate", 0) * getattr(found, "memory_bus_width", 0)
    return nominal or 1e9 * measure.limits(setup)["gb_s"]


@torch.no_grad()
def _decoding(settings: Settings) -> Iterator[Finding]:
    setup, device = _setup(settings), torch.device(settings.device)
    model = _in_int4(setup, 2 if settings.rehearsal else _LAYERS).eval()
    patch_model(model, backend="triton")  # "auto" would leave the small norms to a compiler
    cache, config = StaticCache(config=model.config, max_cache_len=_CACHED), model.config
    token, position = torch.zeros(2, 1, 1, dtype=torch.int64, device=device)

    def step() -> None:
        logits = model(input_ids=token, position_ids=position, past_key_values=cache, use_cache=True).logits
        token.copy_(logits.argmax(2))
        position.add_(1)

    run = step if settings.rehearsal else _as_a_graph(step)
    seconds = min(_machine.seconds_of(run, device) for _ in range(1 if settings.rehearsal else _CACHED // 4))
    chosen = config.num_experts_per_tok / config.num_experts
    weights = ((name, weight) for name, weight in model.named_parameters() if "embed_tokens" not in name)
    rate = sum(weight.nbytes * (chosen if ".experts." in name else 1) for name, weight in weights) / seconds
    said = f"{1 / seconds:.1f} tokens/s, {rate / 1e9:.0f} GB/s of weights"
    share, applies = 0.0, not settings.rehearsal
    if applies:
        share = rate / _bandwidth(setup)
        said += f", {share:.0%} of the bandwidth"
    target = f"at least {BANDWIDTH_TARGET:.0%}"
    yield from _judged("int4, decoding", said, target, share >= BANDWIDTH_TARGET, applies)


def check(settings: Settings) -> Iterator[Finding]:
    for title, work in (("experts", _experts), ("int4, LoRA", _tuning), ("int4, decoding", _decoding)):
        try:
            yield from results_of(work, settings, deadline=settings.deadline)
        except WorkerError as error:
            yield Finding(title, f"not measured: {error}", False)
