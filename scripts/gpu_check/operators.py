"""Each kernel beside the reference on the same device, at real models' widths and with their tiles."""

import time
from collections.abc import Iterator

import torch

from gpu_check.findings import Finding
from gpu_check.settings import Settings
from gpu_check.workers import WorkerError, results_of
from hmc_hf._verify.case import Sizes
from hmc_hf._verify.cases import cases
from hmc_hf._verify.run import verify

_QWEN3 = Sizes(hidden=2048, width=768, experts=128, top_k=8, rank=16, heads=32, vocabulary=151936)
#: The count of experts is in no binary, so an eighth of them do.
_V4 = Sizes(hidden=4096, width=2048, experts=32, top_k=6, rank=16, heads=64, index_heads=64, picks=512)
_V32 = Sizes(heads=128, index_heads=64, picks=2048)
_SMALL = Sizes(hidden=64, width=32, experts=4, top_k=2, heads=2, index_heads=2, picks=8, vocabulary=100)
#: The most telling first. Compiling takes most of the time, and all would not fit in one part.
CALLS = {
    "kernels": (
        ("Qwen3-MoE", _QWEN3, 8192, ("experts", "gates", "dense")),
        ("DeepSeek-V4", _V4, 4096, ("attention", "streams")),
        ("DeepSeek-V4", _V4, 2048, ("experts",)),
    ),
    # Experts have a tile each for up to 16 rows, up to 64, and more.
    "more-kernels": (
        ("DeepSeek-V3.2", _V32, 4096, ("attention",)),
        ("Qwen3-MoE", _QWEN3, 4, ("experts", "mxfp8", "integers")),
        ("Qwen3-MoE", _QWEN3, 512, ("experts",)),
        ("Qwen3-MoE", _QWEN3, 8192, ("integers",)),
        ("DeepSeek-V4", _V4, 2048, ("mxfp8",)),
    ),
}
_MOST_SECONDS = 240  # for one row of those, so that a hang leaves time for the others


def _compare(title: str, sizes: Sizes, tokens: int, groups: tuple[str, ...], name: str) -> Iterator[Finding]:
    torch.manual_seed(0)
    device = torch.zeros(1, device=name).device
    for case in cases(tokens, sizes, groups, device):
        if "KL loss" in case.name:  # it has no Triton kernel
            continue
        outcome = verify(case, device, "triton", oracle=device)
        said = outcome.status
        if outcome.seconds and outcome.reference_seconds:
            said = (
                f"{said}; error {outcome.error:.1e} of {case.tolerance:g} allowed; "
                f"{1e3 * outcome.seconds:,.2f} ms, "
                f"{outcome.reference_seconds / outcome.seconds:.2f}x the reference's speed"
            )
        passed = outcome.status == "ok" and not (device.type == "cuda" and outcome.is_slower)
        yield Finding(f"{title}, {case.name}", "\n".join((said, *outcome.notes)), passed)


def check(part: str, settings: Settings) -> Iterator[Finding]:
    for model, sizes, tokens, groups in CALLS[part]:
        if settings.rehearsal:
            sizes, tokens = _SMALL, min(tokens, 40)
        title, deadline = (
            f"{model}, {tokens} tokens",
            min(settings.deadline, time.monotonic() + _MOST_SECONDS),
        )
        try:
            yield from results_of(_compare, title, sizes, tokens, groups, settings.device, deadline=deadline)
        except WorkerError as error:
            yield Finding(f"{title}, the rest of {' and '.join(groups)}", f"not checked: {error}", False)
