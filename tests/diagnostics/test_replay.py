import json
import math
import shutil
import zlib
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import save_file

import hmc_hf
import hmc_kernels as hk
from hmc_hf._cli import main
from hmc_kernels._backends.device.backend import DeviceBackend
from hmc_kernels._backends.device.toolkit import DeviceKernel, Toolkit
from hmc_kernels._core.compare import on_host
from hmc_kernels._core.dispatch import BACKENDS, choose
from hmc_kernels._core.kernel import KERNELS
from hmc_kernels._core.quantized import FORMATS, MXFP4, QuantizedWeight
from hmc_kernels._core.records import tensors_in
from hmc_kernels._diagnostics.dumps import files, replay
from hmc_kernels._ops.mhc import Mhc
from hmc_kernels._ops.moe_ffn import MoeFfn, MoeSaved
from hmc_kernels._ops.quantize import dequantize
from tests.ascend.contract import calls as npu_calls
from tests.diagnostics.kernel_calls import blocks, every_kernel, opened, replace_kernel, step

SAMPLES = Path(__file__).parents[1] / "dumps"
CPU = torch.device("cpu")


@pytest.fixture
def command(capsys):
    def run(*words):
        status = main(["replay", *map(str, words)])
        return status, "".join(capsys.readouterr())

    return run


def record(folder, work, **choices):
    with hmc_hf.dump(None, folder, **choices) as dumped:
        work()
    return dumped.paths


def experts_dump(folder, **choices):
    return record(folder, lambda: step(blocks(1)), kernel="moe_ffn", direction="forward", **choices)[0]


def verdicts(text, output):
    """Whether the recorded and the replayed values of an output differ."""
    header, row = (
        next(line for line in text.splitlines() if line.startswith(f"{w} ")) for w in ("output", output)
    )
    cut = header.index("replayed")
    return "DIFFERS" in row[:cut], "DIFFERS" in row[cut:]


@pytest.mark.parametrize("folder", sorted(SAMPLES.iterdir()), ids=lambda folder: folder.name)
def test_what_each_release_wrote_still_replays(folder, command):
    whole = sorted(folder.glob("L0/*"))
    status, text = command(*whole, "--backend", "cpu")
    assert status == 0 and f"agree: {len(whole)}," in text, text
    for path in folder.glob("L1/*"):
        dump = files.read(path)
        assert len(dump.inputs["x"]) == len(range(*dump.manifest["rows"]))


def test_the_current_version_has_a_sample_of_every_kernel():
    paths = (SAMPLES / f"v{files.VERSION}" / "L0").iterdir()
    assert {files.read(path).kernel.name for path in paths} == set(KERNELS)


@pytest.mark.parametrize(("backend", "dtype"), [("cpu", torch.bfloat16), ("reference", torch.float32)])
def test_every_kernel_replays_to_the_bits_that_it_recorded(tmp_path, command, backend, dtype):
    paths = record(tmp_path, lambda: every_kernel(backend, dtype))
    assert command(tmp_path, "--backend", "cpu")[0] == 0
    for path in paths:
        recorded = replay.restore(files.read(path))
        again, _ = replay.rerun(recorded, backend, CPU)
        for name in recorded.outputs.keys() - {"by_column"}:  # no kernel writes between its groups' scales
            unused = recorded.call.unused(name, recorded.outputs)
            both = (tensors_in(on_host(c.outputs[name].value, unused)) for c in (again, recorded))
            for got, want in zip(*both, strict=True):
                assert torch.equal(*(t.flatten().view(torch.uint8) for t in (got, want))), (path.name, name)


def test_a_dump_names_its_weights_format_and_an_older_one_need_not(tmp_path, command):
    for name, spec in FORMATS.items():
        qdata, scale = (
            torch.ones(2, 32).to(spec.qdata_dtypes[0]),
            torch.full((2, 1), 127).to(spec.scale_dtypes[0]),
        )
        weight = QuantizedWeight(qdata, scale, name, (1, 32 * spec.per_byte))
        weight.global_scale = torch.ones(2, 1) if spec.global_scale else None
        (path,) = record(tmp_path, lambda weight=weight: dequantize(weight, torch.float32))
        assert opened(path)[0]["operands"][0]["format"] == files.read(path).inputs["packed"].format == name
        if not (spec.is_integer or spec.global_scale):
            rewrite(path, lambda manifest: manifest["operands"][0].pop("format"))
        assert files.read(path).inputs["packed"].format == name
    assert command(tmp_path)[0] == 0


@pytest.mark.parametrize(
    "view", [lambda t: t.T.contiguous().T, lambda t: t.repeat(1, 3)[:, 2:8], lambda t: t[:1].expand(4, 6)]
)
def test_a_view_is_replayed_with_its_strides(tmp_path, view):
    logits = view(torch.randn(4, 6))
    (path,) = record(tmp_path, lambda: hk.route(logits, hk.Routing(top_k=2)))
    replayed = replay.rerun(replay.restore(files.read(path)), "cpu", CPU)[0].call.logits
    assert replayed.stride() == logits.stride() and torch.equal(replayed, logits)


@pytest.mark.parametrize("spoil", [lambda y: y * 1.01, lambda y: y.index_fill(0, torch.tensor(2), math.nan)])
def test_a_wrong_recording_shows_on_a_machine_that_is_right_and_the_reverse(
    tmp_path, monkeypatch, command, spoil
):
    right = experts_dump(tmp_path)
    with monkeypatch.context() as broken:
        replace_kernel(broken, "moe_ffn", lambda call, out, run: run(call, out) or out.y.copy_(spoil(out.y)))
        wrong = experts_dump(tmp_path)
        status, text = command(right)
    assert (status, verdicts(text, "y"), verdicts(text, "projected")) == (3, (False, True), (False, False))
    status, text = command(wrong)
    assert (status, verdicts(text, "y")) == (3, (True, False))
    assert "1.0e-02" in text or "8 non-finite on one side" in text


def test_one_wrong_row_among_thousands_shows(tmp_path, monkeypatch, command):
    x = torch.randn(8192, 1, 16).bfloat16()
    (path,) = record(tmp_path, lambda: hk.mhc_post(x, None, x[:, 0], torch.ones(8192, 1)))
    replace_kernel(monkeypatch, "mhc", lambda call, out, run: run(call, out) or out.x_out[-1].zero_())
    assert verdicts(command(path)[1], "x_out") == (False, True)


def test_an_output_that_the_kernel_leaves_unwritten_shows(tmp_path, monkeypatch, command):
    path = experts_dump(tmp_path)
    replace_kernel(monkeypatch, "moe_ffn", lambda call, out, run: run(call, replace(out, saved=MoeSaved())))
    assert verdicts(command(path)[1], "projected") == (False, True)


@pytest.mark.parametrize(
    ("picks", "cell"),
    [([1, 0], "0"), ([0, 2], "1 near ties"), ([0, 3], "1 of 1 rows"), ([0, 0], "1 of 1 rows")],
)
@pytest.mark.parametrize("kernel", ["route", "indexer"])
def test_choices_count_in_any_order_and_ties_either_way(tmp_path, monkeypatch, command, kernel, picks, cell):
    scores, picks = torch.tensor([[3.0, 2.0, 2.0, 1.0]]), torch.tensor([picks])
    if kernel == "route":
        (path,) = record(tmp_path, lambda: hk.route(scores, hk.Routing(top_k=2)))
        weights = scores.gather(1, picks).softmax(1)
        replace_kernel(
            monkeypatch, kernel, lambda _, out, run: (out.weights.copy_(weights), out.indices.copy_(picks))
        )
    else:
        operands = (torch.ones(1, 1, 1, 1), scores[..., None], torch.ones(1, 1, 1))
        (path,) = record(tmp_path, lambda: hk.lightning_indexer(*operands, 2))
        replace_kernel(monkeypatch, kernel, lambda _, out, run: out.picks.copy_(picks))
    status, text = command(path)
    row = next(line for line in text.splitlines() if line.startswith(("indices", "picks")))
    assert row.split("]")[1].split(maxsplit=1)[1].startswith(cell) and status == (3 if "rows" in cell else 0)


@pytest.fixture
def accelerator(monkeypatch):
    """Makes "ascend" a backend on the CPU with this kernel for the experts."""

    def use(kernel):
        backend = DeviceBackend("ascend", lambda: Toolkit({"moe_ffn": kernel}, ("cpu",), ()))
        monkeypatch.setitem(BACKENDS, "ascend", backend)
        return backend

    return use


@pytest.mark.parametrize(
    ("kernel", "reason"),
    [
        ("this chip has none", "this chip has none"),
        (DeviceKernel(MoeFfn.reference, lambda *_: "too narrow"), "too narrow"),
        (
            DeviceKernel(lambda call, out: call.reference(out) or out.y.mul_(2)),
            "its kernel failed the self-check",
        ),
    ],
)
def test_a_fallback_is_not_passed_off_as_no_error(tmp_path, command, accelerator, kernel, reason):
    path, backend = experts_dump(tmp_path), accelerator(kernel)
    for _ in range(2):
        status, text = command(path, "--backend", "ascend")
        assert status == 1 and f"NOT RUN: the ascend backend fell back to the reference: {reason}" in text
        assert "recorded\n" in text
    assert len(backend.fallbacks["moe_ffn"]) == 1


@pytest.mark.filterwarnings("ignore::hmc_kernels.FallbackWarning")
def test_each_call_on_a_device_says_whether_its_own_kernel_ran(tmp_path, command, accelerator):
    accelerator(DeviceKernel(MoeFfn.reference, lambda call, _: "one token" if len(call.x) == 1 else None))
    experts = hk.Experts(8, 4, 3, backend="ascend")
    calls = [(torch.randn(count, 8), torch.randint(3, (count, 2)), torch.rand(count, 2)) for count in (1, 2)]
    paths = record(tmp_path, lambda: [experts(*call) for call in calls])
    assert [opened(path)[0]["fallback"] for path in paths] == ["one token", None]
    assert "it fell back to the reference: one token" in command(paths[0])[1]
    status, text = command(paths[1], "--backend", "ascend", "--device", "cpu")
    assert status == 0 and "replayed: ascend backend on cpu" in text


def test_a_backend_or_device_that_is_not_here(tmp_path, command, monkeypatch):
    path = experts_dump(tmp_path)
    monkeypatch.setattr(BACKENDS["cpu"], "unsupported_reason", lambda *_: "it is not built")
    choose.cache_clear()
    status, text = command(path, "--backend", "cpu")
    assert status == 1 and "NOT RUN" in text and "it is not built" in text
    status, text = command(path)
    assert status == 0 and "the reference itself, since it is not built" in text and "recorded\n" in text
    for device in ("cuda:99", "nonsense", "meta"):
        status, text = command(path, "--device", device)
        assert status == 1 and f"--device {device}" in text


def test_only_a_whole_call_replays(tmp_path, command):
    for choices, message in (({"level": "L1"}, "use level='L0'"), ({"stage": "combine"}, "without `stage`")):
        status, text = command(experts_dump(tmp_path, **choices))
        assert status == 1 and message in text


def rewrite(path, change=lambda manifest: None, **metadata):
    with safe_open(path, "pt") as file:
        earlier = file.metadata()
    manifest, tensors = opened(path)
    change(manifest)
    text = json.dumps(manifest)
    new = earlier | {"manifest": text, "crc32": str(zlib.crc32(text.encode()))} | metadata
    save_file(
        {key: tensor.clone() for key, tensor in tensors.items()}, other := path.with_suffix(".new"), new
    )
    other.replace(path)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda p: p.write_bytes(p.read_bytes()[:-1]), "cut short"),
        (lambda p: p.write_bytes(b""), "cut short"),
        (lambda p: torch.save({"x": 1}, p), "not a safetensors file"),
        (lambda p: save_file({"x": torch.ones(1)}, p), "is not a dump"),
        (lambda p: p.unlink(), "No such file"),
        (lambda p: p.write_bytes(p.read_bytes().replace(b"silu", b"relu")), "fails its checksum"),
        (
            lambda p: rewrite(p, version="2", manifest="?"),
            "format version 2, which this release does not know",
        ),
        (lambda p: rewrite(p, version="one"), "is damaged"),
        (lambda p: rewrite(p, lambda m: m.pop("level")), "has no level"),
        (lambda p: rewrite(p, lambda m: m.update(kernel="scan")), "the kernel 'scan', which this release"),
        (
            lambda p: rewrite(p, lambda m: m["options"].update(beta=1)),
            "the option 'beta', which this release",
        ),
        (lambda p: rewrite(p, lambda m: m["operands"].pop(0)), "the reference cannot run"),
        (lambda p: rewrite(p, lambda m: m.update(versions=5)), "wrong type"),
        (lambda p: rewrite(p, lambda m: m["operands"].extend(m["operands"] * 9)), "more operands"),
        (lambda p: rewrite(p, lambda m: m.update(layer="a" * 2**20)), "length of its manifest"),
    ],
)
def test_a_bad_file_gets_a_clear_error_and_the_others_still_replay(tmp_path, command, damage, message):
    bad, good = experts_dump(tmp_path), experts_dump(tmp_path)
    damage(bad)
    status, text = command(bad, good)
    assert status == 1 and message in text and bad.name in text and "agree: 1," in text


def options(**changes):
    return lambda manifest: manifest["options"].update(changes)


@pytest.mark.parametrize(
    ("sample", "change", "message"),
    [
        ("00006-mhc", options(iterations=10**9), "limit is 1,024"),
        ("00000-route", options(top_k=2**24), "there are only"),
        ("00020-dequantize", lambda m: m["operands"][0].update(block=[2**14, 0]), "a block's sides"),
        ("00050-route", options(top_k=2**24), "there are only"),
        (
            "00020-dequantize",
            lambda m: m["operands"][0].update(format="int3"),
            "format 'int3', which this release",
        ),
        ("00020-dequantize", lambda m: m["operands"][0].update(format=MXFP4), "not those of the format"),
    ],
)
def test_a_count_past_the_limits_or_a_format_that_does_not_fit(sample, change, message, tmp_path, command):
    path = Path(shutil.copy(next(SAMPLES.glob(f"v1/L0/*{sample}*")), tmp_path))
    rewrite(path, change)
    status, text = command(path)
    assert status == 1 and message in text and path.name in text


def test_a_small_dump_that_needs_much_memory(tmp_path, command):
    def write(name, *tensors):
        roles = (("input", "x"), ("input", "weight"), ("output", "y"))
        entries = [files.Entry(*role, "other", t, t, None) for role, t in zip(roles, tensors, strict=True)]
        files.write(tmp_path / name, opened(next(SAMPLES.glob("v1/L0/*00023-linear*")))[0], entries)
        return tmp_path / name

    path = write("outer", torch.ones(30_000, 1), torch.ones(30_000, 1), torch.ones(1, 1))
    status, text = command(path)
    assert status == 1 and "allocate memory" in text
    rewrite(path, lambda manifest: manifest["operands"][0]["values"].update(strides=[2**16, 1]))
    assert "the strides of input.x reach" in command(path)[1]
    path = write("slice", torch.ones(2, 8), torch.ones(1, 8), torch.full((2, 1), 8.0))
    rewrite(path, lambda manifest: manifest["operands"][0]["values"].update(strides=[2**26 + 64, 1]))
    assert command(path)[0] == 0  # as of the last tokens of two long sequences
    status, text = command(write("short", torch.ones(2, 8), torch.ones(3, 8), torch.ones(1, 1)))
    assert status == 1 and "the output y has shape [[1, 1]], but the inputs give [[2, 3]]" in text


@given(place=st.floats(0, 1, exclude_max=True), bit=st.integers(0, 7))
def test_no_flipped_bit_goes_unnoticed(tmp_path_factory, place, bit):
    data = bytearray(min(SAMPLES.glob("v1/L0/*moe_ffn-forward*")).read_bytes())
    data[int(place * len(data))] ^= 1 << bit
    (path := tmp_path_factory.mktemp("flipped") / "dump").write_bytes(data)
    with pytest.raises(files.DumpError):
        files.read(path)


def test_an_option_that_is_younger_than_the_dump_takes_its_default(tmp_path, command):
    rewrite(path := experts_dump(tmp_path), lambda manifest: manifest["options"].pop("up_cap"))
    assert command(path)[0] == 0


def test_an_empty_folder(tmp_path, command):
    status, text = command(tmp_path)
    assert status == 1 and "holds no dumps" in text


def boundary_step(backend):
    torch.manual_seed(0)
    module = hk.HyperBoundary(32, backend=backend)
    x, y = (torch.randn(20, *shape).half().requires_grad_() for shape in ((4, 32), (32,)))
    outputs = module(x, y, None, torch.rand(20, 4), torch.rand(20, 4, 4))
    sum((out.float() * torch.randn(out.shape)).sum() for out in (outputs[0], *outputs[2:])).backward()


@pytest.mark.parametrize("backend", ["portable", "triton", "ascend_A5"], indirect=True)
def test_the_boundarys_backward_replays_without_a_forward(tmp_path, monkeypatch, command, backend):
    forward, backward = record(tmp_path, lambda: boundary_step(backend), kernel="mhc")
    made, given = files.read(forward).outputs, files.read(backward).inputs
    assert torch.equal(given["cache"], made["cache"]) and torch.equal(given["mixed"], made["x_out"])
    replace_kernel(monkeypatch, "mhc", None)
    monkeypatch.setattr(Mhc, "reference", None)
    npu_calls.clear()
    status, text = command(backward, "--backend", backend, "--device", "cpu")
    assert status == 0 and "NOT RUN" not in text, text
    assert not npu_calls["npu_mhc_pre"] and not npu_calls["npu_mhc_post"]


def test_the_forwards_caches_are_shared_and_never_written(tmp_path, monkeypatch):
    seen, written, write = {}, [], files.write

    def backward(call, out, run):
        seen.update(mixed=(call.mixed, call.mixed.clone()), cache=(call.cache, call.cache.clone()))
        run(call, out)

    replace_kernel(monkeypatch, "mhc_backward", backward)
    monkeypatch.setattr(files, "write", lambda *args: written.extend(args[2]) or write(*args))
    record(tmp_path, lambda: boundary_step("cpu"), kernel="mhc", direction="backward", level="L1")
    for name, (tensor, before) in seen.items():
        views = [entry.copy for entry in written if entry.name == name]
        assert [view.data_ptr() for view in views] == [tensor[0].data_ptr(), tensor[16].data_ptr()]
        assert torch.equal(tensor, before)


@pytest.mark.parametrize("stage", ["rms_norm_grad", "pre_and_mapping", "phi_rms", "streams_and_post"])
def test_a_stage_of_the_boundarys_backward_has_the_caches_that_it_reads(tmp_path, stage):
    (path,) = record(tmp_path, lambda: boundary_step("cpu"), kernel="mhc", direction="backward", stage=stage)
    assert {"mixed", "cache"} <= set(files.read(path).inputs)
