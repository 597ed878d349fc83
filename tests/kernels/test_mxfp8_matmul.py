from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hmc_kernels import mxfp8_grouped_matmul, mxfp8_matmul, mxfp8_quantize
from tests.gpu.interpreter import NO_FALLBACK, interpret_one_in, interpret_only_if
from tests.parity import assert_near
from tests.quantized_oracle import E5M2, rounded

pytestmark = [pytest.mark.accelerators, NO_FALLBACK]
both = partial(mxfp8_quantize, columnwise=True)
#: One rounding of the result, beside float32 sums.
TOLERANCE = {torch.float32: 2e-6, torch.float16: 2**-11 + 2e-6, torch.bfloat16: 2**-8 + 2e-6}
sizes = st.sampled_from([0, 1, 3, 33, 64, 130, 301])


def operands(layout, m, k, n, dtype=torch.float32):
    left, right = torch.randn(m, k).to(dtype), torch.randn(k, n).to(dtype)
    want = rounded(left) @ rounded(right, 0)
    return left.T if layout == "TN" else left, right.T if layout == "NT" else right, want


@pytest.mark.parametrize("layout", ["NN", "NT", "TN"])
@given(sizes, sizes, sizes, st.sampled_from(list(TOLERANCE)))
@interpret_one_in(3)
def test_layouts(backend, layout, m, k, n, dtype):
    left, right, want = operands(layout, m, k, n, dtype)
    got = mxfp8_matmul(both(left), both(right), layout, backend=backend)
    assert got.dtype == dtype
    assert_near(got, want, TOLERANCE[dtype])


@pytest.mark.parametrize("layout", ["NN", "NT", "TN"])
@pytest.mark.parametrize("m", [2, 290])
def test_transposed_views_mixed_elements_and_long_sums(backend, layout, m):
    interpret_only_if(backend, m == 2)
    left, right, _ = operands(layout, m, 4200, 70, torch.bfloat16)
    one, other = both(left.T, element_dtype=E5M2).mT, both(right.T, scale_rounding="floor").mT
    a = one.dequantize(torch.float64, direction="columnwise" if layout == "TN" else "rowwise")
    b = other.dequantize(torch.float64, direction="rowwise" if layout == "NT" else "columnwise")
    got = mxfp8_matmul(one, other, layout, output_dtype=torch.float32, backend=backend)
    assert_near(got, (a.T if layout == "TN" else a) @ (b.T if layout == "NT" else b), 5e-6)


def test_leading_axes_and_a_nan(backend):
    x, weight = torch.randn(2, 3, 64), torch.randn(5, 64)
    x[1, 2, 40] = weight[3, 0] = torch.nan
    got = mxfp8_matmul(both(x), both(weight), "NT", backend=backend)
    torch.testing.assert_close(
        got.double(), rounded(x) @ rounded(weight).T, atol=1e-5, rtol=0, equal_nan=True
    )
    assert got.isnan().sum() == 10


groups = st.lists(st.sampled_from([0, 1, 4, 33, 300]), min_size=1, max_size=4)


def listed(counts, as_counts):
    counts = torch.tensor(counts)
    return {"group_list": counts if as_counts else counts.cumsum(0), "group_list_type": int(as_counts)}


@given(groups, st.booleans(), st.sampled_from(["NN", "NT"]), st.booleans(), st.sampled_from(list(TOLERANCE)))
@interpret_one_in(3)
def test_groups_of_rows(backend, counts, as_counts, layout, biased, dtype):
    x, stack = torch.randn(sum(counts), 72).to(dtype), torch.randn(len(counts), 72, 90).to(dtype)
    bias = torch.randn(len(counts), 90) * biased
    want = torch.cat(
        [rounded(part) @ rounded(stack[g], 0) + bias[g] for g, part in enumerate(x.split(counts))]
    )
    right = both(stack.mT if layout == "NT" else stack)
    options = listed(counts, as_counts) | {"bias": bias if biased else None, "backend": backend}
    assert_near(mxfp8_grouped_matmul(both(x), right, layout, **options), want, TOLERANCE[dtype])


@given(groups, st.booleans(), st.sampled_from(list(TOLERANCE)))
@interpret_one_in(3)
def test_groups_of_the_contracted_axis(backend, counts, as_counts, dtype):
    sides, options = (
        [torch.randn(sum(counts), width).to(dtype) for width in (70, 33)],
        listed(counts, as_counts),
    )
    pairs = zip(*(side.split(counts) for side in sides), strict=True)
    want = torch.stack([rounded(one, 0).T @ rounded(other, 0) for one, other in pairs])
    left, right = (both(side, **options) for side in sides)
    got = mxfp8_grouped_matmul(left, right, "TN", group_type=2, **options, backend=backend)
    assert_near(got, want, TOLERANCE[dtype])


SQUARE, STACK, ENDS = torch.ones(4, 4), torch.ones(2, 4, 4), torch.tensor([1, 4])


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (lambda: (SQUARE, both(SQUARE)), TypeError, "left must be a hmc_kernels.MXFP8Tensor"),
        (lambda: (both(SQUARE), both(SQUARE), "TT"), ValueError, "unknown layout 'TT'"),
        (lambda: (both(SQUARE), mxfp8_quantize(SQUARE)), ValueError, "right has no columnwise data"),
        (lambda: (both(SQUARE, rowwise=False), both(SQUARE)), ValueError, "left has no rowwise data"),
        (lambda: (both(SQUARE), both(SQUARE[:3])), ValueError, "contracts 4 values of left"),
        (lambda: (both(SQUARE), both(STACK)), ValueError, "right has shape .* needs 2 axes"),
        (lambda: (both(SQUARE, group_list=ENDS), both(SQUARE), "TN"), ValueError, "left has other groups"),
    ],
)
def test_bad_operands(arguments, error, message):
    with pytest.raises(error, match=message):
        mxfp8_matmul(*arguments())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"group_list": [1, 4]}, "1-D tensor"),
        ({"group_list": ENDS[None]}, "1-D tensor"),
        ({"group_type": 1}, "group_type must be"),
        ({"group_list_type": 2}, "group_list_type must be"),
        ({"group_list": torch.tensor([4])}, "1 groups, but right has 2"),
        ({"group_list": torch.tensor([5, -1]), "group_list_type": 1}, "has -1 rows"),
        ({"group_list": torch.tensor([5, 4])}, "has -1 rows"),
        ({"group_list": torch.tensor([1, 3])}, "covers 3 rows"),
        ({"layout": "TN"}, "needs group_type 2"),
        ({"group_type": 2}, "needs group_type 0"),
        ({"group_type": 2, "layout": "TN", "bias": SQUARE}, "takes no bias"),
        ({"bias": SQUARE}, r"bias has shape \[4, 4\]"),
    ],
)
def test_bad_groups(options, message):
    with pytest.raises(ValueError, match=message):
        mxfp8_grouped_matmul(both(SQUARE), both(STACK), **{"group_list": ENDS} | options)


@pytest.mark.parametrize("own", [None, torch.tensor([2, 4]), torch.tensor([4])])
def test_an_operand_with_other_groups_is_refused(own):
    left, right = both(SQUARE, group_list=ENDS), both(SQUARE, group_list=own)
    with pytest.raises(ValueError, match="right has other groups"):
        mxfp8_grouped_matmul(left, right, "TN", group_list=ENDS, group_type=2)
