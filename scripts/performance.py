"""Measures every workload on this machine, and writes the tables of docs/performance.md and the README.

It takes about half an hour on two cores, and needs them to be idle.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import finetune_report
import mxfp8_report

from hmc_cli.options import BUILT_IN, GRANITE, V4_MINI
from hmc_hf._bench.measure import PATCHED
from hmc_kernels._backends.cpu import library

ROOT = Path(__file__).parents[1]
Report = dict[str, Any]
_INT4 = ["--quantize", "--format", "int4", "--activations", "int8"]
#: A title for each run of `hmc-hf bench`, and its arguments.
BENCHMARKS = {
    "Granite": [GRANITE, "--plot", str(ROOT / "docs/granite.png")],
    "Granite, `mxfp8`": [GRANITE, "--quantize", "--stock", "grouped_mm"],
    "Granite, `int4` and 8-bit activations": [GRANITE, *_INT4, "--stock", "grouped_mm"],
    "Granite, training in MXFP8": [GRANITE, "--mxfp8", "--workloads", "train", "--stock", "grouped_mm"],
    "Granite's experts": [GRANITE, "--workloads", "experts-train", "experts-decode", "--stock", "grouped_mm"],
    "v4-mini": [V4_MINI, "--plot", str(ROOT / "docs/v4-mini.png"), "--stock", "grouped_mm"],
    **{name: [name, "--stock", "grouped_mm"] for name in BUILT_IN[1:]},
    "mHC": [V4_MINI, "--workloads", "boundary"],
}


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = ["| " + " | ".join(map(str, row)) + " |" for row in (header, *rows)]
    return "\n".join((lines[0], "|---" * len(header) + "|", *lines[1:]))


def bench(arguments: list[str], folder: Path) -> Report:
    program, file = Path(sys.executable).with_name("hmc-hf"), folder / "bench.json"
    subprocess.run([program, "bench", *arguments, "--json", file], check=True)
    return json.loads(file.read_text())


def _time(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds >= 1 else f"{1e3 * seconds:.0f} ms"


def _rate(ours: Report, limits: Report) -> str:
    for key, unit in (("gflop_s", "GFLOP/s"), ("gb_s", "GB/s")):
        if key in ours:
            return f"{ours[key]:.0f} {unit}, {ours[key] / limits[key]:.0%} of {limits[key]:.0f}"
    return ""


def _share(stock: Report, ours: Report, key: str) -> str:
    return f"{ours[key]:,.0f} of {stock[key]:,.0f} MB, {ours[key] / stock[key]:.0%}"


def bench_tables(reports: dict[str, Report]) -> dict[str, str]:
    speed, memory, headline = [], [], []
    for title, report in reports.items():
        speedups, saved = {}, ""
        for record in report["results"]:
            stock, ours = record["sides"][record["baseline"]], record["sides"][PATCHED]
            name = (title, f"`{record['workload']}`", f"{record['tokens']:,}")
            speedups[record["workload"]] = ratio = f"{record['speedup']:.1f}"
            times = f"{_time(stock['seconds'])} (`{record['baseline']}`)", _time(ours["seconds"])
            speed.append((*name, *times, ratio, _rate(ours, record.get("limits", {}))))
            if record["workload"] == "train":
                memory.append((title, _share(stock, ours, "peak_mb"), _share(stock, ours, "saved_mb")))
                saved = f"{ours['saved_mb'] / stock['saved_mb']:.0%}"
        if "decode" in speedups:
            headline.append(
                (title, *(speedups.get(name, "") for name in ("train", "prefill", "decode")), saved)
            )
    first = next(iter(reports.values()))
    versions = " and ".join(f"{name} {first['versions'][name]}" for name in ("torch", "transformers"))
    return {
        "machine": f"{first['hardware']}, the `{first['cpu_build']}` build, {first['dtype']}, {versions}.",
        "speed": table(("Model", "Workload", "Tokens", "Stock", "Patched", "Times as fast", "Rate"), speed),
        "memory": table(("Training step", "Peak resident size", "Saved for backward"), memory),
        "headline": table(
            ("Times as fast as stock", "Training", "Prefill", "Decoding", "Saved for backward"), headline
        )
        + f"\n\nOn {first['hardware']}, in {first['dtype']}.",
    }


def finetuning_table(folder: Path, dtype: str) -> str:
    args = argparse.Namespace(model=GRANITE, steps=4, stock_dtype=dtype, folder=folder, runs={})
    finetune_report.write_data(GRANITE, folder)
    for part in ("trl", "quantized", "expert-parallel"):
        finetune_report.PARTS[part](args)
    rows = (
        (title, f"{speed:.0f}", f"{peak:.1f} GiB", f"{loss:.3f}")
        for title, (speed, peak, loss) in args.runs.items()
    )
    return table(("Run", "Tokens per second", "Peak resident size of a process", "Last loss"), rows)


def quantizing_table() -> str:
    seconds = mxfp8_report.apart(mxfp8_report.quantizing_seconds)
    rows = ((side, _time(taken), f"{taken / seconds[PATCHED]:.1f}") for side, taken in seconds.items())
    return table(("8,192 by 8,192 values, row-wise", "Time", "Times ours"), rows)


def write(texts: dict[str, str]) -> None:
    """Each text goes between `<!-- its name -->` and `<!-- end -->`."""

    def filled(found: re.Match[str]) -> str:
        return f"<!-- {found[1]} -->\n{texts[found[1]]}\n<!-- end -->" if found[1] in texts else found[0]

    for path in (ROOT / "docs/performance.md", ROOT / "README.md"):
        path.write_text(re.sub(r"<!-- (\w+) -->\n.*?<!-- end -->", filled, path.read_text(), flags=re.S))


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    # Without instructions for it, stock's bfloat16 is many times slower than its float32.
    dtype = "bfloat16" if library.active().name == "avx512_bf16" else "float32"
    with tempfile.TemporaryDirectory() as name:
        common, folder = ["--dtype", dtype, "--steps", "2"], Path(name)
        reports = {}
        for title, words in BENCHMARKS.items():  # written as they come, so that a failure loses one only
            reports[title] = bench([*words, *common], folder)
            write(bench_tables(reports))
        write({"quantizing": quantizing_table()})
        write({"finetuning": finetuning_table(folder, dtype)})


if __name__ == "__main__":
    main()
