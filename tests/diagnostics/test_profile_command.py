"""`hmc-hf profile`, in one process and across two."""

import json

import pytest

from hmc_hf._cli import main
from hmc_hf._profiling import limits
from tests import ranks, tiny_models

FILES = {"trace.json", "profile.txt", "expert_load.png"}
SMALL = {"_SECONDS": 0, "_SIZES": (32,), "_READ_BYTES": 1 << 12}


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tiny_models.tiny_config("qwen3_moe").save_pretrained(folder)
    return folder


@pytest.fixture
def quick_limits(monkeypatch):
    for name, value in SMALL.items():
        monkeypatch.setattr(limits, name, value)
    yield
    limits._read_rate.cache_clear()
    limits._matmul_rate.cache_clear()


def profile(model, folder, *flags):
    return main(["profile", str(model), "--random-weights", "--output-dir", str(folder), *flags])


def spans(folder):
    return [
        event for event in json.loads((folder / "trace.json").read_text())["traceEvents"] if "ts" in event
    ]


@pytest.mark.usefixtures("quick_limits")
@pytest.mark.parametrize(
    ("flags", "directions"),
    [("--tokens 16", {"forward", "backward"}), ("--workload decode --quantize", {"forward"})],
)
def test_it_writes_a_trace_a_table_and_a_picture(flags, directions, config, tmp_path, capsys):
    folder = tmp_path / "new" / "folder"
    assert profile(config, folder, *flags.split()) == 0
    assert {path.name for path in folder.iterdir()} == FILES
    assert {e["args"]["direction"] for e in spans(folder) if e["args"]["kernel"] == "moe_ffn"} == directions
    assert (folder / "expert_load.png").read_bytes().startswith(b"\x89PNG")
    printed = capsys.readouterr().out
    assert printed == (folder / "profile.txt").read_text()
    assert all(word in printed for word in ("gmm2", "waiting", "The limits are", "overloaded"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--quantize --workload train", "freezes the weights"),
        ("--workload decode --tokens 9", "use --steps"),
        ("--device nonsense", "not usable here"),
        ("", "not from an earlier profile"),
    ],
)
def test_it_refuses_before_it_loads(flags, message, config, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("hmc_hf._bench.models.load", None)
    (tmp_path / "profile.txt").write_text("my notes")
    assert profile(config, tmp_path, *flags.split()) != 0
    assert message in capsys.readouterr().err
    assert [path.read_text() for path in tmp_path.iterdir()] == ["my notes"]


def profile_a_rank(model, folder):
    vars(limits).update(SMALL)
    return profile(model, folder, "--tokens", "24", "--dtype", "float32")


@pytest.mark.slow
def test_two_ranks_give_one_trace_with_their_transfers(config, tmp_path):
    ranks.run(2, profile_a_rank, config, tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == FILES
    trace, load = (
        spans(tmp_path),
        json.loads((tmp_path / "trace.json").read_text())["otherData"]["expert_load"],
    )
    sizes = tiny_models.tiny_config("qwen3_moe")
    assert {(len(counts), sum(counts)) for counts in load.values()} == {
        (sizes.num_experts, 2 * 24 * sizes.num_experts_per_tok)
    }
    moved = {}
    for event in (event for event in trace if event["cat"] == "flight"):
        key = event["pid"], event["name"]
        moved[key] = moved.get(key, 0) + event["args"].get("bytes", 0)
    names = ("dispatch", "combine", "dispatch_grad", "combine_grad")
    assert moved.keys() == {(rank, name) for rank in range(2) for name in ("counts", *names)}
    (size,) = {moved[rank, name] for rank in range(2) for name in names}  # the same rows cross each time
    assert 0 < size / (4 * sizes.hidden_size) < sum(map(sum, load.values()))
    assert {event["pid"] for event in trace if event["name"] == "gmm2"} == {0, 1}
    assert (tmp_path / "profile.txt").read_text().count("transfer backward") == 2
