"""The table of `hmc-hf inspect`, and the commands that follow from it."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace

from hmc_hf._estimates.census import Census
from hmc_hf._estimates.costs import Cost, Setting
from hmc_hf._on_disk.budget import spare_bytes
from hmc_hf._table import format_table

_HEADER = ("weights", "GB", "max_resident", "generating: GB", "tokens/s", "LoRA: GB", "tokens/s")


def coverage(census: Census, tokens: int) -> str:
    total = max(census.flop(tokens), 1)
    text = f"Our kernels cover {1 - census.stock.total() / total:.0%} of the arithmetic of {tokens:,} tokens."
    if not census.stock:
        return text
    shares = ", ".join(f"{kind} ({flop / total:.0%})" for kind, flop in census.stock.most_common())
    return (
        f"{text} These stay stock: {shares}.\nStock code can take several times its share of the time, "
        "and the model is then slower than estimated."
    )


def _on_disk(setting: Setting, asked: int | None) -> Setting | None:
    """None if that would not help."""
    budget = asked or spare_bytes(setting.available, setting.other_bytes)
    return replace(setting, max_resident=budget) if 0 < budget < setting.expert_bytes else None


def _cells(cost: Cost, available: int) -> tuple[str, str]:
    if cost.memory > available:
        return f"{cost.memory / 1e9:,.1f}", "no room"
    return f"{cost.memory / 1e9:,.1f}", "?" if cost.speed is None else f"{float(f'{cost.speed:.2g}'):,g}"


def table(settings: Sequence[Setting], stored_as: str, asked: int | None, rank: int) -> str:
    rows = []
    for whole in settings:
        size = f"{(whole.other_bytes + whole.expert_bytes) / 1e9:,.1f}"
        for one in filter(None, (whole, _on_disk(whole, asked))):
            budget = f"{one.max_resident / 1e9:.1f}GB" if one.max_resident else "-"
            costs = (*_cells(one.generating(), one.available), *_cells(one.tuning(rank), one.available))
            rows.append((whole.storage.format or stored_as, size, budget, *costs))
    return format_table(_HEADER, rows)


def _flags(setting: Setting) -> str:
    budget = f" --max-resident {max(0.1, setting.max_resident / 1e9):.1f}GB" if setting.max_resident else ""
    return budget + " --activations int8" * setting.storage.experts.takes_int8


def commands(model: str, settings: Sequence[Setting], asked: int | None, rank: int) -> Iterator[str]:
    """For the weights as they are stored, or else in the first format that fits."""
    choices = [one for whole in settings for one in (whole, _on_disk(whole, asked)) if one]
    if asked:
        choices.sort(key=lambda one: one.max_resident is None)
    ranks = [rank >> shift for shift in range(rank.bit_length())]
    generating = next((one for one in choices if one.generating_memory() <= one.available), None)
    tuning = next(
        ((one, r) for one in choices for r in ranks[:3] if one.tuning_memory(r) <= one.available), None
    )

    def name(setting: Setting) -> str:
        return f"model-{setting.storage.format}" if setting.storage.format else shlex.quote(model)

    for format in dict.fromkeys(one.storage.format for one in (generating, tuning and tuning[0]) if one):
        if format:
            yield f"hmc-hf quantize {shlex.quote(model)} model-{format} --format {format}"
    if generating is None:
        yield "Even without its experts, it does not fit in this machine's memory."
        return
    yield f"hmc-hf generate {name(generating)}{_flags(generating)}"
    if tuning is None:
        yield "LoRA does not fit: try fewer --tokens, or a lower --lora-r."
        return
    yield (
        f"hmc-hf finetune --model {name(tuning[0])}{_flags(tuning[0])} --lora-r {tuning[1]} --max-length "
        f"{tuning[0].tokens} --per-device-train-batch-size 1 --activation-checkpointing --data DATA "
        "--output-dir tuned"
    )
