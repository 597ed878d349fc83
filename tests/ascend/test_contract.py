"""The backend's calls beside the real wheel's schemas and meta kernels, at the sizes of real models.

Meta tensors have no values, so a call that passes here cannot have waited for the device either. Only lists
are read, and meta ones pass for full: `test_unused_slots.py` shows which calls read them.
"""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from hmc_kernels import Activation, Layout, Mixing, Routing, _reference
from hmc_kernels._ascend.runtime import CHIPS as CHIPS_BY_OPERATOR
from hmc_kernels._keys import MainAttention, Queries
from hmc_kernels._low_rank import LowRank
from hmc_kernels._packed import COLUMNWISE, ROWWISE, Packed, empty_mxfp8, grouped_scale_rows
from hmc_kernels._streams import Inputs, Outputs
from tests.ascend.contract import supported_aten

pytestmark = pytest.mark.filterwarnings("ignore::hmc_hf.FallbackWarning")
T, H, I, E, K = 4096, 4096, 2048, 256, 6  # noqa: E741


def half(*shape):
    return torch.empty(shape, dtype=torch.bfloat16, device="meta")


def wide(*shape):
    return half(*shape).float()


def ids(*shape):
    return half(*shape).long()


def packed(block, *shape):
    return Packed(*empty_mxfp8(half(), shape, block), block)


def grouped(*shape):
    return Packed(
        packed(COLUMNWISE, *shape).codes, half(grouped_scale_rows(T, E), shape[1]).byte(), COLUMNWISE
    )


def gates():
    sigmoid = Routing(top_k=8, score="sigmoid", groups=8, top_groups=4)
    for routing in (sigmoid, Routing(top_k=8)):
        yield "route", (half(T, E), wide(E), None, None, None, None, torch.bfloat16, routing)
    yield "route_backward", (half(T, 8), half(T, E), ids(T, 8), sigmoid)


def experts():
    stacks, routes = (half(E, 2 * I, H), half(E, H, I)), (half(T, H), ids(T, K), wide(T, K))
    lora = LowRank(wide(E, 16, H), wide(2 * I, 16, E).permute(2, 1, 0), 2.0, wide(T * K, 16))
    grads = [
        half(T, H),
        None,
        wide(T, K),
        *stacks,
        None,
        None,
        wide(E, 16, H),
        wide(E, 16, 2 * I),
        None,
        None,
    ]
    for activation, mxfp8 in ((Activation(), False), (Activation(limit=10.0), False), (Activation(), True)):
        kept = packed(ROWWISE, T * K, 2 * I) if mxfp8 else half(T * K, 2 * I)
        operands = (*routes, *stacks, None, None, (lora, None), mxfp8)
        yield "moe_ffn", (*operands, kept, activation)
        yield "moe_ffn_backward", (half(T, H), kept, *operands, activation, grads)
    frozen = packed(ROWWISE, E, 2 * I, H), packed((128, 128), E, H, I)
    yield "moe_ffn", (*routes, *frozen, None, None, (None, None), False, None, Activation())


def streams():
    x, mixes, mixing = half(T, 4, H), (wide(T, 4), wide(T, 4, 4)), Mixing(clamp_max=30.0)
    inputs = Inputs(x, half(T, H), None, *mixes, wide(24, 4 * H), wide(3), wide(24), wide(H))
    outputs = Outputs(x, wide(T, 4), *mixes, half(T, H), wide(T, 25))
    yield "mhc", (x, inputs, mixing, outputs)
    yield "mhc_backward", (x, outputs.cache, inputs, mixing, outputs._replace(pre=None), inputs)


def attention():
    queries, q, sums, picks = (
        Queries(half(2, T // 2, 1, 1), Layout()),
        half(T, 128, 576),
        wide(T, 128),
        ids(T, 2048),
    )
    latent = queries.original(half(2, T // 2, 576), picks, -1, 0)._replace(values=512)
    entries = Queries(half(2, T // 2, 1, 1), Layout(ratio=4)).compressed(
        half(2, T // 8, 512), "", ids(T, 512)
    )
    window = queries.original(half(2, T // 2, 512), None, 127, 0)
    for heads, parts, sinks in ((q, (latent, None), None), (half(T, 128, 512), (window, entries), wide(128))):
        yield "mla", (heads, *parts, sinks, 0.1, heads, sums)
        of_keys = [keys and keys.rows for keys in parts]
        yield "mla_backward", (*[heads] * 4, sums, parts, sinks, 0.1, of_keys, (None, None), wide(128))

    index_q, weights, keys = half(T, 64, 128), wide(T, 64), queries.compressed(half(2, T // 2, 128), "", None)
    end_to_end = Queries(index_q, Layout(cu_seq_lens_q=ids(9))).compressed(half(T, 128), "", None)
    for given in (keys, end_to_end):
        yield "indexer", (index_q, given, weights), {"picks": picks.int(), "scores": picks.float()}
    yield "indexer", (index_q, keys, weights), {"largest": wide(T), "mass": wide(T)}
    for width, indices in ((576, picks), (576, None), (192, None)):
        main = MainAttention(half(T, 128, width), half(T, width), sums, 0.1, 1)
        outputs = (index_q, keys.rows, weights, wide(), None)
        yield "indexer_kl", (index_q, keys._replace(indices=indices), weights, main, None, None, *outputs)


def mxfp8():
    x, rows, columns, ends = half(T, H), packed(ROWWISE, T, H), packed(COLUMNWISE, T, H), ids(E)
    yield "quantize", (x, None, True, rows, columns)
    yield "quantize", (x, ends, False, rows, grouped(T, H))
    yield "mxfp8_matmul", (rows, packed(ROWWISE, I, H).mT, None, None, half(T, I))
    yield "mxfp8_matmul", (rows, packed(COLUMNWISE, E, H, I), ends, wide(E, I), half(T, I))
    yield "mxfp8_outer", (columns, packed(COLUMNWISE, T, I), None, half(H, I))
    yield "mxfp8_outer", (grouped(T, H), grouped(T, I), ends, half(E, H, I))
    yield "mxfp8_linear", (x, half(I, H), half(I), columns, half(T, I))
    yield "mxfp8_linear_backward", (half(T, I), columns, half(I, H), x, half(I, H))
    yield "packed_linear", (x, packed(ROWWISE, I, H), None)


class Recorder(TorchDispatchMode):
    """Notes each operator, and each that an NPU may lack or would have to run on float64 or 8-bit floats."""

    def __init__(self):
        super().__init__()
        self.seen, self.unfit, self.supported = set(), set(), {n.partition(".")[0] for n in supported_aten()}

    def _has_kernel(self, operator, name):
        composite = any(operator.has_kernel_for_dispatch_key(key) for key in _COMPOSITE)
        return composite or {name, name.removesuffix("_"), f"{name}_"} & self.supported

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result, name = operator(*args, **kwargs or {}), operator._opname
        self.seen.add(name)
        if operator.namespace == "aten" and not operator.is_view and "empty" not in name:
            tensors = [t for t in torch.utils._pytree.tree_leaves((args, result)) if torch.is_tensor(t)]
            dtypes = {t.dtype for t in tensors if t.is_floating_point() and t.element_size() in (1, 8)}
            if dtypes or not self._has_kernel(operator, name):
                self.unfit.add((name, *dtypes))
        return result


_COMPOSITE = (torch._C.DispatchKey.CompositeExplicitAutograd, torch._C.DispatchKey.CompositeImplicitAutograd)


def test_every_call_passes_the_schemas_and_never_waits(ascend, chip, monkeypatch):
    for function in _reference.__all__:  # it would read values, and is not under test
        monkeypatch.setattr(_reference, function, lambda *args, **kwargs: None)
    _reference.codes._table(torch.float8_e4m3fn, torch.device("meta"))  # made once, on the host
    calls = [call for group in (gates, experts, streams, attention, mxfp8) for call in group()]
    with Recorder() as recorder:
        for function, args, *keywords in calls:
            getattr(ascend, function)(*args, **keywords[0] if keywords else {})
    assert not any(ascend.verdicts.values())
    wanted = {name for name, chips in CHIPS_BY_OPERATOR.items() if chip in chips and name.startswith("npu_")}
    assert {name for name in recorder.seen if name.startswith("npu_")} == wanted
    assert all("needs an Ascend" in reason for reasons in ascend.fallbacks.values() for reason in reasons)
    assert recorder.unfit <= {("_assert_async",)}  # which stands in here for the deferred refusal
