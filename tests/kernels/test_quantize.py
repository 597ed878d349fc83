import importlib.util
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hmc_kernels import MXFP8Tensor, mxfp8_quantize
from hmc_kernels._core.quantized import QuantizedWeight
from hmc_kernels._ops.quantize import dequantize
from tests.gpu.interpreter import NO_FALLBACK, interpret_one_in, interpret_only_if
from tests.quantized_oracle import E4M3, E5M2, KINDS, decode, draw_quantized, rounded, values_of

pytestmark = [pytest.mark.accelerators, NO_FALLBACK]
elements = pytest.mark.parametrize("element", [E4M3, E5M2], ids=["e4m3", "e5m2"])
roundings = pytest.mark.parametrize("rounding", ["ceil", "floor"])


def raw(tensor):
    return tensor.contiguous().view(torch.uint8)


def assert_same_bytes(got, want):
    for name in ("rowwise_data", "rowwise_scale", "columnwise_data", "columnwise_scale"):
        if getattr(want, name) is not None:
            torch.testing.assert_close(raw(getattr(got, name)), raw(getattr(want, name)), msg=name)


def wide_ranging(rows, columns, dtype=torch.float32):
    """Blocks of many sizes, each with values that fall among the subnormal codes."""
    sizes = 2.0 ** torch.randint(-20, 20, (rows, 1)) if dtype != torch.float16 else 1
    return (torch.randn(rows, columns) * 2.0 ** torch.randint(-36, 4, (rows, columns)) * sizes).to(dtype)


@pytest.mark.parametrize(
    ("rounding", "scale", "codes"),
    [("floor", 127, [0x7E, 0x38, 0xAA, 1]), ("ceil", 128, [0x78, 0x30, 0xA2, 0])],
)
def test_a_worked_example(backend, rounding, scale, codes):
    q = mxfp8_quantize(torch.tensor([[500, 1, -0.3, 0.001]]), scale_rounding=rounding, backend=backend)
    assert (q.rowwise_scale.tolist(), raw(q.rowwise_data).tolist()) == ([[scale]], [codes])


@elements
def test_floor_scales_equal_gfloats(backend, element):
    from gfloat import compute_scale_amax, formats, quantize_block

    form = formats.format_info_mxfp8_e4m3 if element == E4M3 else formats.format_info_mxfp8_e5m2
    x = wide_ranging(24, 32)
    q = mxfp8_quantize(x, element_dtype=element, scale_rounding="floor", backend=backend)
    want = [quantize_block(form, row, compute_scale_amax).tolist() for row in x.double().numpy()]
    assert decode(q.rowwise_data, q.rowwise_scale, (1, 32)).tolist() == want


TO_MX = """
import sys, torch
from torchao.prototype.mx_formats.mx_tensor import ScaleCalculationMode as Mode, to_mx
inputs = torch.load(sys.argv[1])
torch.save({
    (element, rounding): [[part.view(torch.uint8) for part in to_mx(x, element, 32, mode)] for x in inputs]
    for element in (torch.float8_e4m3fn, torch.float8_e5m2)
    for rounding, mode in (("ceil", Mode.RCEIL), ("floor", Mode.FLOOR))
}, sys.argv[1])
"""


@pytest.fixture(scope="module")
def torchao(tmp_path_factory):
    """Inputs, and torchao's scales and codes for them.

    It runs apart, since importing it changes transformers.
    """
    peers, file = Path(sys.prefix) / "peers", tmp_path_factory.mktemp("torchao") / "tensors.pt"
    if not (peers / "torchao").is_dir() and not importlib.util.find_spec("torchao"):
        pytest.skip("torchao is not installed: run scripts/setup")
    torch.manual_seed(0)
    inputs = [wide_ranging(64, 256, dtype) for dtype in (torch.bfloat16, torch.float32)]
    torch.save(inputs, file)
    subprocess.run(
        [sys.executable, "-c", TO_MX, file], env=os.environ | {"PYTHONPATH": str(peers)}, check=True
    )
    return inputs, torch.load(file)


@elements
@roundings
def test_bytes_equal_torchaos(backend, element, rounding, torchao):
    inputs, results = torchao
    quantize = partial(mxfp8_quantize, element_dtype=element, scale_rounding=rounding, backend=backend)
    for x, (scales, codes) in zip(inputs, results[element, rounding], strict=True):
        for got in (quantize(x), quantize(x.T.contiguous(), columnwise=True).mT):
            assert torch.equal(got.rowwise_scale, scales) and torch.equal(raw(got.rowwise_data), codes)


@elements
@roundings
def test_edge_blocks(backend, element, rounding):
    x = torch.zeros(8, 64)
    x[:, 32:] = 1.0
    x[1, :2] = torch.tensor([2.0**-130, -(2.0**-133)])
    x[2, 0], x[3, 5], x[4, 31], x[5, 0] = torch.finfo(torch.float32).max, -torch.inf, torch.nan, -0.0
    x[6, 0], x[7, 0] = 1.75, torch.tensor(1.75).nextafter(torch.tensor(2.0))
    options = {"columnwise": True, "element_dtype": element, "scale_rounding": rounding}
    q = mxfp8_quantize(x, **options, backend=backend)
    assert_same_bytes(q, mxfp8_quantize(x, **options, backend="reference"))
    top, ceil = 8 if element == E4M3 else 15, rounding == "ceil"
    assert q.rowwise_scale[:, 0].tolist() == [
        0,
        0,
        254 - top + ceil,
        255,
        255,
        0,
        127 - top,
        127 - top + ceil,
    ]
    assert raw(q.rowwise_data)[5, 0] == 0x80 and (raw(q.rowwise_data)[3:5, :32] == 0x7F).all()
    for dtype in (torch.float32, torch.bfloat16):
        values = q.dequantize(dtype, backend=backend)
        assert torch.equal(values[[0, 1, 5, 6]].float(), x[[0, 1, 5, 6]])
        assert values[3:5, :32].isnan().all() and values.isnan().sum() == 64


def test_every_16_bit_value_quantizes_alike_on_every_build(cpu_build):
    patterns = torch.arange(1 << 16, dtype=torch.int32).to(torch.int16)
    for order in (patterns, patterns[torch.randperm(1 << 16)]):
        for dtype in (torch.bfloat16, torch.float16):
            for element in (E4M3, E5M2):
                x, options = order.view(dtype).view(256, 256), {"columnwise": True, "element_dtype": element}
                got, want = (mxfp8_quantize(x, **options, backend=name) for name in ("cpu", "reference"))
                assert_same_bytes(got, want)


@given(
    st.sampled_from([(), (2,), (0,), (2, 3)]), st.integers(0, 70), st.sampled_from([0, 1, 31, 33, 100, 2100])
)
@interpret_one_in(4)
def test_any_shape_matches_the_definition_in_both_directions(backend, batch, rows, columns):
    for dtype in (torch.float32, torch.bfloat16):
        x = torch.randn(*batch, rows, columns + 3).to(dtype)[..., 3:]
        both = mxfp8_quantize(x, columnwise=True, backend=backend)
        assert both.shape == x.shape and both.dtype == dtype
        assert both.rowwise_scale.shape == (*batch, rows, -(-columns // 32))
        assert both.columnwise_scale.shape == (*batch, -(-rows // 32), columns)
        assert_same_bytes(both, mxfp8_quantize(x, backend=backend))
        assert_same_bytes(both, mxfp8_quantize(x, rowwise=False, columnwise=True, backend=backend))
        for direction, axis in (("rowwise", -1), ("columnwise", -2)):
            assert torch.equal(
                both.dequantize(direction=direction, backend=backend).double(), rounded(x, axis)
            )
        assert torch.equal(both.mT.dequantize(backend=backend).double(), rounded(x.mT))


@given(st.lists(st.sampled_from([0, 1, 31, 32, 33, 70]), min_size=1, max_size=5), st.booleans())
@interpret_one_in(3)
def test_grouped_blocks_restart_at_each_group(backend, counts, as_counts):
    x = torch.cat([torch.randn(count, 40) * 1e3**group for group, count in enumerate(counts)])
    group_list = torch.tensor(counts, dtype=torch.int32) if as_counts else torch.tensor(counts).cumsum(0)
    options = {"columnwise": True, "group_list": group_list, "group_list_type": int(as_counts)}
    q = mxfp8_quantize(x, **options, backend=backend)
    assert_same_bytes(q, mxfp8_quantize(x, **options, backend="reference"))
    want = torch.cat([rounded(part, 0) for part in x.split(counts)])
    assert torch.equal(q.dequantize(direction="columnwise", backend=backend).double(), want)
    assert torch.equal(q.dequantize(backend=backend).double(), rounded(x))


@pytest.mark.parametrize("kind", KINDS)
def test_dequantizing_every_code(backend, dtype, kind):
    interpret_only_if(backend, dtype == torch.float32 or kind == "mxfp8")
    weight = draw_quantized(kind, 2, 130, 1056 if kind == "fp4" else 1061)
    raw(weight.qdata).view(-1)[:256] = torch.arange(256)
    want = values_of(weight).float().to(dtype)
    torch.testing.assert_close(
        dequantize(weight, dtype, backend=backend), want, rtol=0, atol=0, equal_nan=True
    )


def test_gaussian_error_and_the_thread_count():
    x = torch.randn(512, 4096)
    results = []
    for threads in (1, 3):
        torch.set_num_threads(threads)
        results.append(mxfp8_quantize(x, columnwise=True))
    assert_same_bytes(*results)
    assert (results[0].dequantize() - x).norm() / x.norm() == pytest.approx(0.027, abs=0.001)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"x": [1.0]}, TypeError, "x must be a tensor"),
        ({"x": torch.ones(4, 4, dtype=torch.int32)}, TypeError, "x has dtype torch.int32"),
        ({"x": torch.ones(4)}, ValueError, r"must be \[..., M, K\]"),
        ({"rowwise": False, "columnwise": False}, ValueError, "ask for rowwise"),
        ({"element_dtype": torch.int8}, TypeError, "element_dtype"),
        ({"scale_rounding": "even"}, ValueError, "unknown scale_rounding"),
        ({"group_list": [2, 4]}, ValueError, "1-D tensor"),
        ({"group_list": torch.tensor([4]), "columnwise": False}, ValueError, "needs columnwise"),
        ({"group_list": torch.tensor([3, 2, 4])}, ValueError, "group 1 of group_list has -1 rows"),
        ({"group_list": torch.tensor([2, 2])}, ValueError, "covers 2 rows, but there are 4"),
        ({"group_list": torch.tensor([4]), "group_list_type": 2}, ValueError, "group_list_type must be"),
    ],
)
def test_bad_input(options, error, message):
    with pytest.raises(error, match=message):
        mxfp8_quantize(**{"x": torch.ones(4, 4), "columnwise": True} | options)


def test_a_tensor_from_bad_parts_never_reaches_a_kernel():
    codes, scales = torch.zeros(4, 64, dtype=E4M3), torch.zeros(4, 1, dtype=torch.uint8)
    with pytest.raises(ValueError, match="at least two axes"):
        MXFP8Tensor(dtype=torch.float32, rowwise_data=codes, rowwise_scale=scales[0])
    with pytest.raises(ValueError, match=r"shape \[4, 1\], but must be \[4, 2\]"):
        MXFP8Tensor(dtype=torch.float32, rowwise_data=codes, rowwise_scale=scales).dequantize()
    with pytest.raises(ValueError, match="cannot have blocks of 1 by 24"):
        dequantize(QuantizedWeight(codes, scales, "e4m3_e8m0", (1, 24)), torch.float32)
