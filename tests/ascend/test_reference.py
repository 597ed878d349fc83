"""The reference is every call's fallback on an NPU, so it must use only what an NPU has."""

from unittest import mock

import pytest
import torch

from hmc_hf._verify.cases import cases
from hmc_hf._verify.run import _Call
from hmc_kernels._core import decode
from hmc_kernels._core.dispatch import BACKENDS
from hmc_kernels._core.quantized import FORMATS, FP8, fp8_format
from hmc_kernels._reference.common import argsort_ids
from tests.ascend.test_contract import Recorder
from tests.quantized_oracle import draw_quantized, values_of


@pytest.fixture
def without_fp8(monkeypatch):
    monkeypatch.setattr(decode, "_casts_fp8", lambda tensor: False)


def test_it_uses_no_float64_no_8_bit_arithmetic_and_no_operator_that_torch_npu_lacks(
    without_fp8, monkeypatch
):
    recorder, reference = Recorder(), BACKENDS["reference"].run

    def recorded(call, out):
        """A mode does not see inside our operators unless it is entered there."""
        with recorder:
            return reference(call, out)

    calls = [_Call(case, torch.device("cpu")) for case in cases(32)]
    for spec in FORMATS.values():  # made once, on the host
        decode._table(spec, torch.device("cpu"))
    monkeypatch.setattr(BACKENDS["reference"], "run", recorded)
    for call in calls:
        call("reference")
    assert {"mm", "bmm", "embedding", "sort"} <= recorder.seen and not recorder.unfit


@pytest.mark.parametrize("kind", ["int4_zero", "int8_zero_48", "nvfp4"])
def test_integers_and_nvfp4_decode_likewise(without_fp8, kind):
    weight = draw_quantized(kind, 5, 96)
    decode.values(weight, torch.float32)  # which makes the tables
    with Recorder() as recorder:
        got = decode.values(weight, torch.float32)
    assert not recorder.unfit
    torch.testing.assert_close(got, values_of(weight).float())


def test_the_recorder_sees_what_is_unfit():
    with Recorder() as recorder:
        torch.ones(2).double(), torch.ones(2).to(FP8[0]), torch.ones(2).digamma()
    assert recorder.unfit == {("_to_copy", torch.float64), ("_to_copy", FP8[0]), ("digamma",)}


@pytest.mark.parametrize("element", FP8)
def test_codes_as_bytes_equal_torchs_casts(without_fp8, element):
    every = torch.arange(256).byte().view(element)
    torch.testing.assert_close(
        decode.decode(every, FORMATS[fp8_format(element)]), every.float(), rtol=0, atol=0, equal_nan=True
    )
    exact = every.float()[every.float().isfinite()].sort().values
    ties = (exact[1:] + exact[:-1]) / 2
    values = torch.cat((exact, ties, ties.nextafter(exact[1:]), ties.nextafter(exact[:-1]), torch.randn(999)))
    assert torch.equal(decode.encode(values, element), values.to(element).view(torch.uint8))


def test_ids_are_sorted_as_floats_on_a_device():
    """Only integers go to an NPU's slow AI CPU."""
    with mock.patch.object(torch.Tensor, "argsort", lambda ids, stable: ids.dtype):
        assert argsort_ids(torch.empty(5, dtype=torch.int64, device="meta")) == torch.float32
