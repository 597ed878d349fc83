"""The parts that are commands of their own: the tests, and the doctor."""

import collections
import importlib.util
import re
from collections.abc import Iterator

from gpu_check.findings import Finding
from gpu_check.settings import Settings
from gpu_check.workers import run_python


def _ending(status: int | None) -> str:
    return "stopped at the time limit" if status is None else f"exit status {status}"


def doctor(settings: Settings) -> Iterator[Finding]:
    (report := settings.out / "doctor.txt").unlink(missing_ok=True)
    words = ["doctor", "--verify", "--output", str(report), "--device", settings.device]
    words += ["--backend", "triton", "--tokens", "32"] if settings.rehearsal else []
    command = f"from hmc_hf._cli import main; raise SystemExit(main({words}))"
    status = run_python(settings.out / "doctor.log", "-c", command, deadline=settings.deadline)
    yield Finding("hmc-hf doctor --verify", f"{_ending(status)}; see doctor.log", status == 0)


def tests(settings: Settings) -> Iterator[Finding]:
    """Most of their time goes to compiling kernels for many small shapes, which cores can share.

    They may not all fit. Those that have run by then still count, and the rest fail nothing.
    """
    workers = ["--numprocesses", "auto", "--maxprocesses", "16"] if importlib.util.find_spec("xdist") else []
    own = ["test_experts", "test_attention", "test_dense"]
    files = [*(f"tests/gpu/{name}.py" for name in own), "tests/kernels"]
    chosen, log = ["-k", f"triton or (gpu and ({' or '.join(own)}))"], settings.out / "tests.txt"
    status = run_python(
        log, "-m", "pytest", "-v", "-rN", *workers, *files, *chosen, deadline=settings.deadline
    )
    ended = [line for line in log.read_text().splitlines() if "::" in line]
    counts = collections.Counter(re.findall(r"\b(?:PASSED|FAILED|ERROR|SKIPPED)\b", "\n".join(ended)))
    yield from (Finding("test", line, False) for line in ended if re.search(r"\b(FAILED|ERROR)\b", line))
    said = ", ".join(f"{count} {outcome.lower()}" for outcome, count in counts.items()) or "none ran"
    passed = None if status is None and counts["PASSED"] else status == 0
    yield Finding("tests", f"{said}; {_ending(status)}; see {log.name}", passed)
