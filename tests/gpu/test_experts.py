"""What the parity tests of `tests/kernels` do not show of the Triton gate, experts and MXFP8."""

import copy
import warnings
from functools import partial
from unittest import mock

import peft
import pytest
import torch

from hmc_kernels import (
    Activation,
    FallbackWarning,
    MXFP8Tensor,
    Routing,
    moe_ffn,
    mxfp8_grouped_matmul,
    mxfp8_linear,
    mxfp8_matmul,
    mxfp8_quantize,
    route,
)
from hmc_kernels._backends.device.backend import DeviceBackend
from hmc_kernels._backends.device.toolkit import DeviceKernel, UnavailableError
from hmc_kernels._backends.triton import load
from hmc_kernels._core.dispatch import BACKENDS
from hmc_kernels._ops.linear import QuantizedLinear
from tests import tiny_models
from tests.gpu import interpreter
from tests.gpu.backend import triton_backend
from tests.kernels.test_lora import added, fused, with_factors
from tests.kernels.test_moe_ffn import ACTIVATIONS, draw, plain, transpose_stacks
from tests.kernels.test_mxfp8_training import linear_oracle
from tests.model_parity import assert_same, patch, tokens, train_step
from tests.parity import assert_matches, relative_error, with_gradients
from tests.quantized_oracle import draw_quantized, values_of

pytestmark = interpreter.NO_FALLBACK
interpreted = pytest.mark.skipif(torch.cuda.is_available(), reason="it needs Triton's interpreter")
PASSES = {"route", "route_backward", "moe_ffn", "moe_ffn_backward"}
experts = partial(moe_ffn, backend="triton")


@pytest.fixture
def triton(monkeypatch):
    with triton_backend(monkeypatch) as backend:
        yield backend


@pytest.fixture
def checking(monkeypatch):
    """The backend as users have it, with its self-check."""
    with triton_backend(monkeypatch, checks_itself=True) as backend:
        yield backend


@pytest.fixture
def tf32():
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    yield
    matmul.fp32_precision = before


def quantized_linear(**inputs):
    return QuantizedLinear(**inputs).apply("triton").y


def pretend(monkeypatch, **properties):
    from hmc_kernels._backends.triton import launch

    found = launch.properties(torch.device("cpu"))._replace(**properties)
    monkeypatch.setattr(launch, "properties", lambda device: found)


@pytest.mark.parametrize(
    ("model_type", "lora"), [("granitemoe", False), pytest.param("qwen3_moe", True, marks=pytest.mark.sweep)]
)
def test_a_patched_model_trains_as_stock_does(triton, model_type, lora):
    stock = tiny_models.build(model_type, num_hidden_layers=1)
    models, ids = (
        [stock, patch(copy.deepcopy(stock), backend="triton", dense=False, attention=False)],
        tokens(),
    )
    for place, model in enumerate(models if lora else ()):
        torch.manual_seed(0)
        stacks = ["experts.gate_up_proj", "experts.down_proj"]
        config = peft.LoraConfig(r=4, target_modules=[], target_parameters=stacks, init_lora_weights=False)
        models[place] = peft.get_peft_model(model, config)
        models[place].enable_input_require_grads()
    for _step in range(2):
        want, got = (train_step(model, ids) for model in models)
        assert_same(got, want)
        for model in models:
            torch.optim.SGD(model.parameters(), lr=0.1).step()
    assert triton.ran == PASSES


@pytest.mark.parametrize("form", [{}, {"mxfp8": True}], ids=["plain", "mxfp8"])
@pytest.mark.parametrize("declined", ["moe_ffn", "moe_ffn_backward"])
def test_either_pass_may_fall_back_alone(triton, declined, form):
    inputs = with_factors(draw(20, 40, 32, 2), (3, 0))
    inputs["indices"][::3, 0] = 2  # unused
    triton.toolkit.kernels[declined] = DeviceKernel(None, lambda *args: "it is not to")
    with pytest.warns(FallbackWarning, match="it is not to"):
        got = with_gradients(partial(fused, "triton", **form), inputs)
    want = with_gradients(partial(fused, "reference", **form), inputs)
    assert len(triton.ran) == 1
    assert all(relative_error(got[name], want[name]) < (2e-3 if form else 1e-5) for name in want)


def test_a_layer_reads_no_value_on_the_host(triton, monkeypatch):
    """A CUDA graph could not hold one that did. Meta tensors have no values, so reading one is an error."""
    from hmc_kernels._backends.triton import launch

    started, found = [], launch.properties(torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    monkeypatch.setattr(launch, "properties", lambda device: found)
    monkeypatch.setattr(launch, "launch", lambda kernel, *args, **constants: started.append(kernel.__name__))
    backend = DeviceBackend("triton", lambda: triton.toolkit._replace(device_types=("meta",)))
    monkeypatch.setitem(BACKENDS, "triton", backend)
    inputs = {name: t.to("meta") for name, t in with_factors(draw(bias=True)).items()}
    for name in PASSES:  # the dispatcher would hand meta tensors to the fake kernels
        definition = torch._library.custom_ops.OPDEFS[f"hmc::{name}"]
        monkeypatch.setattr(definition, "_abstract_fn", definition._init_fn)

    def layer(x, indices, weights, **rest):
        weights, indices = route(x[:, :5], Routing(top_k=2), backend="triton")
        return fused("triton", x=x, indices=indices, weights=weights, **rest)

    for mxfp8 in (False, True):
        with_gradients(partial(layer, mxfp8=mxfp8), inputs)
    assert backend.ran == PASSES and started[:2] == ["_route", "_sort"]
    with pytest.raises((NotImplementedError, RuntimeError), match=r"[Mm]eta"):  # the reference does read
        monkeypatch.setitem(backend.toolkit.kernels, "moe_ffn", DeviceKernel(BACKENDS["reference"].run))
        layer(**inputs)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a GPU")
def test_a_cuda_graph_replays_a_layer_under_another_routing():
    inputs = {name: t.cuda() for name, t in draw(dtype=torch.bfloat16).items()}
    x, stacks = inputs["x"].requires_grad_(), [inputs[name].requires_grad_() for name in ("gate_up", "down")]

    def step():
        weights, indices = route(x[:, :5], Routing(top_k=2), backend="triton")
        y = experts(x, indices, weights, *stacks)
        return y.detach(), *torch.autograd.grad(y.sum(), (x, *stacks))

    with torch.cuda.stream(stream := torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.default_stream())
        step()  # compiles, and runs the self-check
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        replayed = step()
    x.detach().normal_()
    graph.replay()
    torch.testing.assert_close(replayed, step(), rtol=0, atol=0)


@interpreted
@pytest.mark.parametrize(
    ("name", "tokens", "form"),
    [
        pytest.param("swiglu", 150, "plain", marks=pytest.mark.sweep),
        ("gpt_oss", 5, "fp4"),
        ("limited", 40, "mxfp8"),
    ],
)
def test_a_gpus_tiles_stay_in_bounds_and_race_for_nothing(triton, monkeypatch, name, tokens, form):
    """The interpreter otherwise takes larger tiles than any GPU does."""
    from hmc_kernels._backends.triton import product_tiles

    tiles = product_tiles._tiles
    monkeypatch.setattr(
        product_tiles, "_tiles", lambda gpu, *rest: tiles(gpu._replace(interpreted=False), *rest)
    )
    faults, (activation, formula) = interpreter.watch_memory(monkeypatch), ACTIVATIONS[name]
    inputs = with_factors(draw(tokens, 96, 160, 2, dtype=torch.bfloat16, bias=tokens < 100), (3, 0))
    inputs["indices"][::7, 0], inputs["x"] = 2, inputs["x"] / 8
    if "gate_up_bias" in inputs:
        inputs["gate_up_bias"] /= 8  # below the activation's limit, at which the gradient jumps
    quantized = {
        n: draw_quantized(form, *inputs.pop(n).shape) for n in ("gate_up", "down") if form != "plain"
    }
    values = {n: values_of(stack) for n, stack in quantized.items()}
    run = partial(fused, "triton", activation=activation, **quantized)
    assert_matches(run, partial(added, formula=formula, **values), inputs, torch.bfloat16)
    route(torch.randn(3, 24), Routing(top_k=4, groups=3, top_groups=2), backend="triton")
    assert not faults


@interpreted
def test_the_watch_sees_a_race_and_a_stray_address(triton, monkeypatch):
    from hmc_kernels._backends.triton import block_scaled, launch

    faults, scales = interpreter.watch_memory(monkeypatch), torch.zeros(128, 4, dtype=torch.uint8)
    args = (block_scaled.describe(scales), *scales.shape)
    launch.launch(block_scaled._swizzle, (1, 2), scales.new_empty(512), *args)
    assert faults == {"_swizzle writes an address twice"}
    with pytest.raises(launch.LaunchError, match="stray address"):
        launch.launch(block_scaled._swizzle, (1,), scales.new_empty(512)[:500], *args)


def test_float32_is_multiplied_as_tf32_only_if_the_user_allows_it(triton, request):
    inputs = draw(3, experts=2)
    want = plain(**{name: t.double() if t.is_floating_point() else t for name, t in inputs.items()})
    assert relative_error(experts(**inputs), want) < 1e-5
    request.getfixturevalue("tf32")
    assert 1e-4 < relative_error(experts(**inputs), want) < 1e-2


def test_sorting_many_slots(triton):
    from hmc_kernels._backends.triton.dispatch import sort

    device = "cuda" if torch.cuda.is_available() else "cpu"
    indices, weights = torch.randint(6, (3000, 3), device=device), torch.rand(3000, 3, device=device)
    rows, (ids, order) = sort(indices, weights, 5), indices.flatten().sort(stable=True)
    assert rows.ends.tolist() == ids.bincount().cumsum(0)[:5].tolist()
    assert torch.equal(rows.slots.long(), order) and torch.equal(rows.tokens.long(), order // 3)
    assert torch.equal(rows.weights, weights.flatten()[order])
    assert torch.equal(rows.places.long(), order.argsort())


@interpreted
@pytest.mark.parametrize("outcome", ["faster", "slower", "wrong"])
def test_torchs_grouped_matmul_is_taken_where_it_is_faster_and_right(triton, monkeypatch, outcome):
    from hmc_kernels._backends.triton import grouped_mm, launch

    calls, multiply = [], grouped_mm.grouped_mm

    def milliseconds(run, device):
        before = len(calls)
        run()
        return (1 if outcome != "slower" else 3) if len(calls) > before else 2

    def noted(*operands):
        calls.append(1)
        return multiply(*operands) * (2 if outcome == "wrong" else 1)

    for name, value in {"choices": {}, "LEAST_ROWS": 1, "grouped_mm": noted}.items():
        monkeypatch.setattr(grouped_mm, name, value)
    monkeypatch.setattr(launch, "can_time", lambda device: True)
    monkeypatch.setattr(launch, "milliseconds", milliseconds)
    inputs = draw(16, 32, 16, 3, 2, torch.bfloat16)
    inputs["indices"] = torch.tensor([[0, 2]] * 8 + [[2, 3]] * 8)  # one expert is idle, and some slots unused
    assert_matches(experts, plain, inputs, torch.bfloat16)
    assert list(grouped_mm.choices.values()) == [outcome == "faster"] * 4
    calls.clear()
    assert_matches(
        experts, plain, transpose_stacks(inputs) if outcome == "faster" else inputs, torch.bfloat16
    )
    assert bool(calls) == (outcome == "faster")


@interpreted
@pytest.mark.parametrize("transposed", [False, True])
def test_aligned_operands_come_by_tma_and_programs_take_turns(triton, monkeypatch, transposed):
    from hmc_kernels._backends.triton import launch, product_tiles

    tiles, start, seen = product_tiles._tiles, launch.launch, {}
    monkeypatch.setattr(
        product_tiles, "_tiles", lambda gpu, *rest: tiles(gpu._replace(interpreted=False), *rest)
    )

    def note(kernel, grid, *args, **constants):
        seen[kernel.__name__] = grid, sum(type(arg).__name__ == "TensorDescriptor" for arg in args)
        start(kernel, grid, *args, **constants)

    monkeypatch.setattr(launch, "launch", note)
    inputs = draw(150, 144, 80, 2, dtype=torch.bfloat16)
    assert_matches(experts, plain, transpose_stacks(inputs) if transposed else inputs, torch.bfloat16)
    assert seen["_multiply"] == ((4,), 2) and seen["_project_backward"][1] == 1
    assert seen["_project"][1] == (not transposed)


@interpreted
@pytest.mark.parametrize("kind", ["int4_zero_128", "nvfp4"])
def test_one_token_shares_its_sums_among_programs(triton, monkeypatch, kind):
    pretend(monkeypatch, processors=132)
    faults, weight = interpreter.watch_memory(monkeypatch), draw_quantized(kind, 70, 4200)
    from hmc_kernels._backends.triton import product

    with mock.patch.object(product, "count_splits", wraps=product.count_splits) as counted:
        x, bias = torch.randn(1, 4200), torch.randn(70)
        got = quantized_linear(x=x, weight=weight, bias=bias)
    assert product.count_splits(*counted.call_args.args) == 4 and not faults
    assert relative_error(got, x.double() @ values_of(weight).T + bias) < 1e-5


def test_more_groups_than_a_program_looks_through_at_once(triton):
    inputs = draw(6, 16, 16, 300, 2)
    inputs["indices"] = torch.tensor([[0, 255], [256, 299], [299, 300], [255, 3], [257, 256], [300, 300]])
    with torch.no_grad():
        assert relative_error(experts(**inputs), moe_ffn(**inputs, backend="reference").double()) < 1e-5


def test_the_self_check_has_the_calls_own_widths_and_tiles(checking, monkeypatch):
    """A fault that only one binary has is found at its first call, though another has passed."""
    right = checking.toolkit.kernels["moe_ffn"].run

    def wrong(call, out):
        right(call, out)
        out.y *= 2 if call.x.shape[1] == 48 and call.indices.numel() // len(call.gate_up) > 64 else 1

    checking.toolkit.kernels["moe_ffn"] = DeviceKernel(wrong)
    with torch.no_grad():
        experts(**draw(70, 32, 16, 2, 2)), experts(**draw(8, 48, 16, 2, 2))
        with pytest.warns(FallbackWarning, match="failed the self-check"):
            experts(**draw(70, 48, 16, 2, 2))
    assert [bool(verdict) for verdict in checking.verdicts.values()] == [False, False, True]
    checking.verdicts.clear()


def test_many_rows_decode_a_weight_once(triton, monkeypatch):
    monkeypatch.setattr("hmc_kernels._backends.triton.mxfp8.MANY_ROWS", 8)
    weight, tensors = draw_quantized("fp8", 40, 64), {"x": torch.randn(2, 5, 64), "bias": torch.randn(40)}
    run = partial(quantized_linear, weight=weight)
    assert_matches(run, lambda x, bias: x @ values_of(weight).T + bias, tensors, torch.float32)
    tensors["weight"] = torch.randn(40, 64)
    assert_matches(partial(mxfp8_linear, backend="triton"), linear_oracle, tensors, torch.float32)


def emulated_scaled_mm(left, right, left_scales, right_scales, bias, out_dtype, out):
    """torch checks the operands. The scales lie in tiles of 128 rows by 4, as cuBLAS has them."""
    operands = (t if t is None else t.to("meta") for t in (left, right, left_scales, right_scales, bias))
    assert torch.ops.aten._scaled_mm.default(*operands, out_dtype=out_dtype).shape == out.shape

    def decoded(codes, scales):
        row, block = torch.arange(len(codes))[:, None], torch.arange(codes.shape[1]) // 32
        tile = row // 128 * -(-codes.shape[1] // 128) + block // 4
        return codes.float() * scales.float()[512 * tile + row % 32 * 16 + row % 128 // 32 * 4 + block % 4]

    out.copy_(decoded(left, left_scales) @ decoded(right.T, right_scales).T + (0 if bias is None else bias))


@interpreted
@pytest.mark.parametrize(("rows", "on_torch"), [(160, 3), (7, 2)])
def test_blackwell_runs_linear_layers_on_torchs_block_scaled_matmul(triton, monkeypatch, rows, on_torch):
    pretend(monkeypatch, capability=100)
    calls = []
    monkeypatch.setattr(torch, "_scaled_mm", lambda *a, **k: calls.append(emulated_scaled_mm(*a, **k)))
    sizes = 2.0 ** torch.randint(-3, 3, (rows, 160))
    tensors = {"x": torch.randn(rows, 160) * sizes, "weight": torch.randn(64, 160), "bias": torch.randn(64)}
    tensors = {name: t.bfloat16() for name, t in tensors.items()}
    assert_matches(partial(mxfp8_linear, backend="triton"), linear_oracle, tensors, torch.bfloat16)
    assert len(calls) == on_torch


@interpreted
@pytest.mark.parametrize("quantized", [False, True])
def test_blackwell_multiplies_the_experts_codes(triton, monkeypatch, quantized):
    pretend(monkeypatch, capability=100)
    faults, inputs = interpreter.watch_memory(monkeypatch), with_factors(draw(45, 72, 40, 2), (3, 0))
    inputs["indices"][::7, 0] = 2
    # Its blocks do not run along the axis that backward contracts.
    stack = {"down": draw_quantized("mxfp8", *inputs.pop("down").shape)} if quantized else {}
    got, want = (
        with_gradients(partial(fused, b, mxfp8=True, **stack), inputs) for b in ("triton", "reference")
    )
    assert all(relative_error(got[name], want[name]) < 2e-3 for name in want) and not faults


@pytest.mark.parametrize(
    ("dtype", "name", "form"),
    [
        (torch.bfloat16, "limited", "lora"),
        pytest.param(torch.bfloat16, "gpt_oss", "mxfp8", marks=pytest.mark.sweep),
        (torch.float16, "gpt_oss", "fp4"),
        (torch.float32, "swiglu", "tf32"),
    ],
)
def test_the_self_check_passes_the_experts(checking, request, dtype, name, form):
    inputs = draw(1, 32, 32, 1, 1, dtype, bias=name == "gpt_oss")
    options = {"activation": ACTIVATIONS[name][0], "mxfp8": form == "mxfp8"}
    if form == "lora":
        inputs = transpose_stacks(with_factors(inputs))
    elif form == "fp4":
        options |= {stack: draw_quantized(form, *inputs.pop(stack).shape) for stack in ("gate_up", "down")}
    elif form == "tf32":
        request.getfixturevalue("tf32")
    with_gradients(partial(fused, "triton", **options), inputs)
    assert list(checking.verdicts.values()) == [None, None]


@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float32, marks=pytest.mark.sweep)])
def test_the_self_check_passes_the_other_kernels(checking, dtype):
    x, ends = torch.randn(4, 32).to(dtype), {"group_list": torch.tensor([4]), "backend": "triton"}
    for routing in (Routing(top_k=8), Routing(top_k=6, score="sqrtsoftplus", round_scores=True)):
        with_gradients(lambda x: route(x, routing, bias=torch.ones(32), backend="triton")[0], {"x": x})  # noqa: B023
    with_gradients(partial(mxfp8_linear, backend="triton"), {"x": x, "weight": x})
    quantized_linear(x=x, weight=draw_quantized("fp8", 8, 32))
    both = mxfp8_quantize(x, columnwise=True, **ends)
    both.dequantize(direction="columnwise", backend="triton")
    mxfp8_grouped_matmul(both, both, "TN", group_type=2, **ends)
    mxfp8_grouped_matmul(both, mxfp8_quantize(x[None], backend="reference"), "NT", **ends)
    assert len(checking.ran) == 9 and not checking.fallbacks


def test_the_self_check_catches_a_wrong_kernel(checking, monkeypatch):
    from hmc_kernels._backends.triton import launch

    def wrongly(*args, start=launch.launch, **constants):
        start(
            *args, **constants | ({"ACTIVATION": Activation(alpha=1.1)} if "ACTIVATION" in constants else {})
        )

    monkeypatch.setattr(launch, "launch", wrongly)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_matches(experts, plain, draw(3), torch.float32)
    assert len(caught) == 2 and all("its kernel failed the self-check" in str(w.message) for w in caught)
    assert not checking.ran
    checking.verdicts.clear()


@pytest.mark.parametrize("in_self_check", [True, False])
def test_a_kernel_that_does_not_compile_falls_back_and_says_why(checking, monkeypatch, in_self_check):
    """The second is one that fails only in the real call, after others have written their results."""
    from triton.runtime.errors import OutOfResources

    from hmc_kernels._backends.triton import dispatch

    def start(grid, *args, kernel=dispatch._combine, **constants):
        if in_self_check or args[-1] == 3:
            raise OutOfResources(300000, 232448, "shared memory")
        kernel[grid](*args, **constants)

    failing = mock.MagicMock(__name__="_combine")
    failing.__getitem__.side_effect = lambda grid: partial(start, grid)
    monkeypatch.setattr(dispatch, "_combine", failing)
    inputs = draw(3, experts=2)
    with pytest.warns(FallbackWarning, match="moe_ffn is .* OutOfResources in _combine: .* shared memory"):
        torch.testing.assert_close(experts(**inputs), plain(**inputs))
    assert not checking.ran
    checking.verdicts.clear()


def test_a_gate_with_too_many_experts_falls_back(triton):
    logits = torch.randn(2, 8193)
    with pytest.warns(FallbackWarning, match="at most 8192 experts, not 8193"):
        assert torch.equal(route(logits, Routing(top_k=2), backend="triton")[1], logits.topk(2).indices)


def test_a_product_under_float32_scales_falls_back(triton):
    codes, scales = torch.ones(2, 32).to(torch.float8_e4m3fn), torch.full((2, 1), 1.001)
    both = MXFP8Tensor(dtype=torch.float32, rowwise_data=codes, rowwise_scale=scales)
    with pytest.warns(FallbackWarning, match="takes E8M0 scales"):
        got = mxfp8_matmul(both, both, "NT", backend="triton")
    torch.testing.assert_close(got, torch.full((2, 2), 32 * 1.001**2))


@interpreted
def test_a_kernel_starts_on_its_tensors_device(triton, monkeypatch):
    entered, device = [], torch.cuda.device
    monkeypatch.setattr(torch.Tensor, "get_device", lambda tensor: 3)
    monkeypatch.setattr(torch.cuda, "device", lambda index: entered.append(index) or device(-1))
    experts(**draw(1, experts=2))
    assert entered == [3] * 4


def test_a_triton_that_is_too_old_is_named(monkeypatch):
    monkeypatch.setattr(pytest.importorskip("triton"), "__version__", "3.4.0")
    with pytest.raises(UnavailableError, match=r"Triton 3\.4\.0 is too old: the kernels need 3\.5 or newer"):
        load()
