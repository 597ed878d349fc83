"""A benchmark's records as a table and as a plot."""

from pathlib import Path
from typing import Any

from hmc_hf._bench.files import MARK
from hmc_hf._bench.measure import PATCHED
from hmc_hf._table import format_table

_MEASURES = {
    "seconds": "seconds",
    "peak_mb": "peak MB",
    "saved_mb": "MB kept for backward",
    "moe_saved_mb": "  by gates and experts",
    "gflop_s": "GFLOP/s",
    "gb_s": "GB/s",
}


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _heading(report: dict[str, Any]) -> str:
    weights = ", random weights" if report["random_weights"] else ""
    weights += (
        f", ours quantized to {report['format']}" * report["quantize"] + ", ours in MXFP8" * report["mxfp8"]
    )
    weights += f" with {report['activations']} activations" * bool(report["activations"])
    build = f", {report['cpu_build'] or 'no'} build" if report["device"] == "cpu" else ""
    return f"{report['model']}, {report['dtype']}{weights}\n{report['hardware']}{build}"


def _speedups(record: dict[str, Any]) -> str:
    seconds = {side: result["seconds"] for side, result in record["sides"].items() if "seconds" in result}
    ours, baseline = seconds.pop(PATCHED), record["baseline"]
    others = (f", {time / ours:.1f}x {side}" for side, time in seconds.items() if side != baseline)
    return f"{record['speedup']:.2f}x the speed of {baseline}{''.join(others)}"


def _rows(record: dict[str, Any]) -> list[list[object]]:
    stock, ours = record["sides"][record["baseline"]], record["sides"][PATCHED]
    rows: list[list[object]] = []
    for key in (key for key in _MEASURES if key in ours and key in stock):
        if key == "seconds":
            verdict = _speedups(record)
        elif not stock[key] and not ours[key]:
            continue
        elif limit := record.get("limits", {}).get(key):
            verdict = f"{ours[key] / limit:.0%} of this machine's {_number(limit)}"
        else:
            verdict = f"{ours[key] / stock[key]:.0%} of stock" if stock[key] else ""
        name = ["", ""] if rows else [record["workload"], record["tokens"]]
        rows.append([*name, _MEASURES[key], _number(stock[key]), _number(ours[key]), verdict])
    return rows


def table(report: dict[str, Any]) -> str:
    rows = [row for record in report["results"] if record["speedup"] for row in _rows(record)]
    lines = [
        _heading(report),
        "",
        format_table(("workload", "tokens", "measure", "stock", PATCHED, ""), rows),
    ]
    for record in report["results"]:
        lines += [
            f"{record['workload']}, {record['tokens']} tokens, {side} failed: {result['error']}"
            for side, result in record["sides"].items()
            if "error" in result
        ]
        lines += [
            f"{record['workload']}, {record['tokens']} tokens, on the reference backend: {fallback}"
            for fallback in record["sides"][PATCHED].get("fallbacks", ())
        ]
    return "\n".join(lines)


def plot(report: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    records = [record for record in report["results"] if record["speedup"]]
    figure = Figure(figsize=(8, 1.5 + 0.65 * len(records)), layout="constrained")
    axes = figure.subplots()
    for offset, label, color in ((-0.19, "stock transformers", "#9aa5b1"), (0.19, PATCHED, "#d9480f")):
        ours = label == PATCHED
        lengths = [record["speedup"] if ours else 1 for record in records]
        rates = [record["sides"][PATCHED if ours else record["baseline"]]["tokens_s"] for record in records]
        bars = axes.barh([i + offset for i in range(len(records))], lengths, 0.36, label=label, color=color)
        texts = [
            f"{_number(rate)} tokens/s" + (f"  ({length:.1f}x)" if ours else "")
            for rate, length in zip(rates, lengths, strict=True)
        ]
        axes.bar_label(bars, texts, padding=4, fontsize=9)
    axes.set_yticks(range(len(records)), [f"{r['workload']}\n{r['tokens']} tokens" for r in records])
    axes.invert_yaxis()
    axes.margins(x=0.35)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("speed, relative to the fastest stock implementation")
    axes.set_title(_heading(report), fontsize=10, loc="left")
    figure.legend(loc="outside lower right", ncols=2, frameon=False)
    figure.savefig(path, dpi=110, metadata={"Creator": MARK})
