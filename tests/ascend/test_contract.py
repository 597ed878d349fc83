"""The backend's calls beside the real wheel's schemas and meta kernels, at the sizes of real models.

Meta tensors have no values, so a call that passes here cannot have waited for the device either. Only lists
are read, and meta ones pass for full: `test_unused_slots.py` shows which calls read them.
"""

from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from hmc_kernels import Activation, Layout, Mixing, Routing
from hmc_kernels._backends.ascend.runtime import CHIPS as CHIPS_BY_OPERATOR
from hmc_kernels._core import decode
from hmc_kernels._core.kernel import KERNELS
from hmc_kernels._core.keys import MainAttention, Queries
from hmc_kernels._core.lora import LoRAWeights
from hmc_kernels._core.quantized import COLUMNWISE, FORMATS, MXFP8, ROWWISE
from hmc_kernels._core.records import by_name
from hmc_kernels._core.strides import EMPTY
from hmc_kernels._ops.attention import Attended
from hmc_kernels._ops.head_loss import CrossEntropy, Scored
from hmc_kernels._ops.indexer import Indexer, Picks
from hmc_kernels._ops.indexer_kl import IndexerKl, KlOutputs
from hmc_kernels._ops.linear import QuantizedLinear
from hmc_kernels._ops.mhc import Mhc, MhcBackward
from hmc_kernels._ops.mla import Mla, MlaBackward, MlaGradients
from hmc_kernels._ops.moe_ffn import MoeFfn, MoeFfnBackward
from hmc_kernels._ops.mxfp8_linear import Mxfp8Linear, Mxfp8LinearBackward
from hmc_kernels._ops.mxfp8_matmul import Mxfp8Matmul, Mxfp8Outer, Product, Sums
from hmc_kernels._ops.quantize import Quantize
from hmc_kernels._ops.rms_norm import RmsNorm, RmsNormBackward
from hmc_kernels._ops.rotary import PairRotary, Rotary
from hmc_kernels._ops.route import Route, RouteBackward
from hmc_kernels._options import Norm, Scoring
from tests.ascend.contract import supported_aten

pytestmark = pytest.mark.filterwarnings("ignore::hmc_hf.FallbackWarning")
T, H, I, E, K = 4096, 4096, 2048, 256, 6  # noqa: E741


def half(*shape):
    return torch.empty(shape, dtype=torch.bfloat16, device="meta")


def wide(*shape):
    return half(*shape).float()


def ids(*shape):
    return half(*shape).long()


def quantized(block, *shape, groups=None):
    return EMPTY.quantized(half(), shape, block, groups=groups)


def trained(call):
    """The call, with the outputs that it has when all its inputs need a gradient."""
    call.check()
    return call, call.outputs(EMPTY, [name for name, value in by_name(call).items() if value is not None])


def gates():
    sigmoid = Routing(top_k=8, score="sigmoid", groups=8, top_groups=4)
    for routing in (sigmoid, Routing(top_k=8)):
        yield trained(Route(logits=half(T, E), bias=wide(E), dtype=torch.bfloat16, routing=routing))
    yield trained(
        RouteBackward(logits=half(T, E), indices=ids(T, 8), grad_weights=half(T, 8), routing=sigmoid)
    )


def experts():
    plain = MoeFfn(
        x=half(T, H), indices=ids(T, K), weights=wide(T, K), gate_up=half(E, 2 * I, H), down=half(E, H, I)
    )
    lora = LoRAWeights(wide(E, 16, H), wide(2 * I, 16, E).permute(2, 1, 0), 2.0)
    needs = ["x", "weights", "gate_up", "down", "gate_up_adapter_lora_a", "gate_up_adapter_lora_b"]
    for activation, mxfp8 in ((Activation(), False), (Activation(limit=10.0), False), (Activation(), True)):
        call, out = trained(replace(plain, gate_up_adapter=lora, activation=activation, mxfp8=mxfp8))
        yield call, out
        backward = MoeFfnBackward(**vars(call), saved=out.saved, grad_y=out.y)
        yield backward, backward.outputs(EMPTY, needs)
    frozen = replace(plain, gate_up=quantized(ROWWISE, E, 2 * I, H), down=quantized((128, 128), E, H, I))
    yield frozen, frozen.outputs(EMPTY, ())


def streams():
    state = {"x": half(T, 4, H), "y": half(T, H), "last_post": wide(T, 4), "last_comb": wide(T, 4, 4)}
    parameters = {"phi": wide(24, 4 * H), "alpha": wide(3), "bias": wide(24), "gain": wide(H)}
    call, out = trained(Mhc(**state, **parameters, mixing=Mixing(clamp_max=30.0)))
    yield call, out
    grads = {f"grad_{name}": getattr(out, name) for name in ("x_out", "post", "comb", "out")}
    yield trained(MhcBackward(**vars(call), mixed=out.x_out, cache=out.cache, **grads))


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
    for call in (
        Mla(q=q, original=latent, scale=0.1),
        Mla(q=half(T, 128, 512), original=window, compressed=entries, sinks=wide(128), scale=0.1),
    ):
        out = Attended(out=call.q, log_sums=sums)
        yield call, out
        of_keys = {"grad_original": call.original.rows, "grad_compressed": call.compressed and entries.rows}
        grads = MlaGradients(grad_q=call.q, **of_keys, grad_sinks=call.sinks)
        yield MlaBackward(**vars(call), forward=out, grad_out=call.q), grads

    index_q, weights, keys = half(T, 64, 128), wide(T, 64), queries.compressed(half(2, T // 2, 128), "", None)
    end_to_end = Queries(index_q, Layout(cu_seq_lens_q=ids(9))).compressed(half(T, 128), "", None)
    for given in (keys, end_to_end):
        yield Indexer(q=index_q, keys=given, weights=weights), Picks(picks=picks.int(), scores=picks.float())
    yield Indexer(q=index_q, keys=keys, weights=weights), Picks(largest=wide(T), mass=wide(T))
    for width, indices in ((576, picks), (576, None), (192, None)):
        main = MainAttention(half(T, 128, width), half(T, width), sums, 0.1, 1)
        out = KlOutputs(grad_q=index_q, grad_keys=keys.rows, grad_weights=weights, loss=wide())
        yield IndexerKl(q=index_q, keys=keys._replace(indices=indices), weights=weights, main=main), out


def mxfp8():
    x, rows, columns, ends = half(T, H), quantized(ROWWISE, T, H), quantized(COLUMNWISE, T, H), ids(E)
    yield trained(Quantize(x=x, columnwise=True))
    yield trained(Quantize(x=x, ends=ends, ceil=False, columnwise=True))
    y = Product(out=half(T, I))
    yield Mxfp8Matmul(left=rows, right=quantized(ROWWISE, I, H).mT), y
    yield Mxfp8Matmul(left=rows, right=quantized(COLUMNWISE, E, H, I), ends=ends, bias=wide(E, I)), y
    yield Mxfp8Outer(left=columns, right=quantized(COLUMNWISE, T, I)), Sums(out=half(H, I))
    left, right = (quantized(COLUMNWISE, T, width, groups=E) for width in (H, I))
    yield Mxfp8Outer(left=left, right=right, ends=ends), Sums(out=half(E, H, I))
    yield trained(Mxfp8Linear(x=x, weight=half(I, H), bias=half(I)))
    backward = Mxfp8LinearBackward(grad_y=half(T, I), x_by_column=columns, weight=half(I, H))
    yield backward, backward.outputs(EMPTY, ("x", "weight"))
    yield trained(QuantizedLinear(x=x, weight=quantized(ROWWISE, I, H)))


def integers():
    def by_row(bits, *shape):
        return EMPTY.quantized(half(), shape, (1, shape[-1]), f"uint{bits}_float32")

    for bits, int8, tokens in ((8, True, T), (4, True, 1), (4, False, T)):
        routes = {"x": half(tokens, H), "indices": ids(tokens, K), "weights": wide(tokens, K)}
        stacks = {"gate_up": by_row(bits, E, 2 * I, H), "down": by_row(bits, E, H, I)}
        call, out = trained(MoeFfn(**routes, **stacks, int8_activations=int8))
        yield call, out
        backward = MoeFfnBackward(**vars(call), saved=out.saved, grad_y=out.y)
        yield backward, backward.outputs(EMPTY, ("x", "weights"))
        yield trained(QuantizedLinear(x=call.x, weight=by_row(bits, I, H), int8_activations=int8))


def dense():
    call, out = trained(RmsNorm(x=half(2, T, H), weight=half(H), norm=Norm(epsilon=1e-6)))
    yield call, out
    yield trained(RmsNormBackward(**vars(call), inverse_rms=out.inverse_rms, grad_y=out.y))
    tables, x = {"cos": half(1, T, 64), "sin": half(1, T, 64)}, half(2, T, 64, 512)
    yield trained(Rotary(q=half(2, 32, T, 128), k=half(2, 4, T, 128), **tables, transposed=True))
    yield trained(PairRotary(x=x, **tables, epsilon=1e-6))
    yield trained(PairRotary(x=x, grad=x, **tables, epsilon=1e-6))
    call = CrossEntropy(logits=half(T, 129280), labels=ids(T), scoring=Scoring(scale=0.5))
    yield call, Scored(losses=wide(T), log_sums=wide(T), grad_logits=call.logits)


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
    for kernel in KERNELS.values():  # the reference would read values, and is not under test
        monkeypatch.setattr(kernel, "reference", lambda call, out: None)
    decode._table(FORMATS[MXFP8], torch.device("meta"))  # made once, on the host
    calls = [
        call for group in (gates, experts, streams, attention, mxfp8, integers, dense) for call in group()
    ]
    with Recorder() as recorder:
        for call, out in calls:
            ascend.run(call, out)
    assert not any(ascend.verdicts.values())
    wanted = {name for name, chips in CHIPS_BY_OPERATOR.items() if chip in chips and name.startswith("npu_")}
    assert {name for name in recorder.seen if name.startswith("npu_")} == wanted
    assert all("needs an Ascend" in reason for reasons in ascend.fallbacks.values() for reason in reasons)
    assert recorder.unfit <= {("_assert_async",)}  # which stands in here for the deferred refusal
