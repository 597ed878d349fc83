"""Hyper-connections, the indexer and sparse attention in Triton, beyond the parity tests of all backends."""

import copy
from functools import partial

import numpy as np
import pytest
import torch

from hmc_kernels import FallbackWarning, lightning_indexer, mhc_boundary
from hmc_kernels._core.keys import Keys
from hmc_kernels._ops.attention import Attended
from hmc_kernels._ops.mla import Mla, latent_attention
from tests import tiny_models
from tests.gpu.backend import triton_backend
from tests.gpu.compiling import TARGETS
from tests.gpu.interpreter import interpret_only_if, watch_memory
from tests.kernels import test_indexer, test_mhc, test_mla
from tests.model_parity import assert_same, patch, tokens, train_step
from tests.parity import TOLERANCE, assert_matches, assert_near, with_gradients

OURS = {"mhc", "mhc_backward", "indexer", "mla", "mla_backward"}
ON_A_GPU = torch.cuda.is_available()
#: The first four go through memory on purpose, behind a barrier.
WITH_BARRIERS = {
    "mix reads what it writes",
    "mix_backward reads what it writes",
    "_streams_backward reads what it writes",
    "_streams_backward writes an address twice",
    "_claim writes an address twice",  # with the same value, from each query that reads a slot
}


def without_fallbacks(monkeypatch, checks_itself):
    with triton_backend(monkeypatch, checks_itself) as backend:
        yield backend
    assert not OURS & backend.fallbacks.keys(), backend.fallbacks


@pytest.fixture
def kernels(monkeypatch):
    yield from without_fallbacks(monkeypatch, checks_itself=False)


@pytest.fixture
def checked_kernels(monkeypatch):
    yield from without_fallbacks(monkeypatch, checks_itself=True)


def watch_barriers(monkeypatch):
    """On a GPU, another thread may be the one to load what a program has stored."""
    from triton.runtime.interpreter import interpreter_builder as builder

    stored, load, store = [], builder.create_masked_load, builder.create_masked_store
    set_program = builder.set_grid_idx

    def addresses(pointers, mask):
        return pointers.data[np.broadcast_to(mask.data != 0, pointers.data.shape)]

    def checked_load(pointers, mask, *rest):
        assert not stored or not np.isin(addresses(pointers, mask), np.hstack(stored)).any(), "no barrier"
        return load(pointers, mask, *rest)

    def noted_store(pointers, values, mask, *rest):
        stored.append(addresses(pointers, mask))
        return store(pointers, values, mask, *rest)

    monkeypatch.setattr(builder, "create_masked_load", checked_load)
    monkeypatch.setattr(builder, "create_masked_store", noted_store)
    monkeypatch.setattr(builder, "create_barrier", stored.clear)
    monkeypatch.setattr(builder, "set_grid_idx", lambda *index: stored.clear() or set_program(*index))


@pytest.fixture(params=[90, 86], ids=["sm_90", "sm_86"])
def gpu_tiles(request, kernels, monkeypatch):
    """The interpreter takes a GPU's tiles, not its own large ones. Fresh memory is junk, and is watched."""
    from hmc_kernels._backends.triton import launch

    def new_junk(like, *shape, **options):
        fresh = torch._C.TensorBase.new_empty(like, *shape, **options)
        return fresh.fill_(torch.nan if fresh.is_floating_point() else torch.iinfo(fresh.dtype).max // 2)

    interpret_only_if("triton", request.param == 90)
    monkeypatch.setattr(torch.Tensor, "new_empty", new_junk)
    faults = set()
    if not ON_A_GPU:
        properties = launch.Properties(*TARGETS[request.param], request.param)
        monkeypatch.setattr(launch, "properties", lambda device: properties)
        faults = watch_memory(monkeypatch)
    yield
    assert OURS & kernels.ran and faults <= WITH_BARRIERS


def boundary(**inputs):
    return mhc_boundary(**inputs, backend="triton")


@pytest.mark.sweep
def test_a_boundary_of_many_tiles(gpu_tiles):
    inputs = test_mhc.draw((35,), 2, 530, torch.bfloat16) | {"pre": None}
    assert_matches(boundary, test_mhc.plain_boundary, inputs, torch.bfloat16)


@pytest.mark.skipif(ON_A_GPU, reason="it looks into the interpreter")
def test_a_barrier_lies_between_a_store_and_its_load(kernels, monkeypatch):
    watch_barriers(monkeypatch)
    assert_matches(boundary, test_mhc.plain_boundary, test_mhc.draw((3,)), torch.float32)


@pytest.mark.parametrize(
    ("queries", "tokens"),
    [pytest.param(3, 1100, marks=pytest.mark.sweep), (1, 300)],
    ids=["prefill", "decoding"],
)
def test_the_indexer_at_its_real_size(gpu_tiles, queries, tokens):
    inputs = test_indexer.draw(1, queries, tokens, 64, 128, torch.bfloat16)
    test_indexer.check_top_k("triton", inputs, 512, tokens, 1)


@pytest.mark.parametrize(
    ("queries", "heads", "width", "dtype"),
    [(1, 64, 512, torch.bfloat16), (5, 16, 256, torch.float16), (2, 3, 130, torch.float32)],
    ids=["v4", "v4-mini", "in_slices"],
)
def test_attention_at_its_real_sizes(gpu_tiles, queries, heads, width, dtype):
    inputs = test_mla.draw(1, queries, 140, heads, width, slots=12, dtype=dtype) | {"window": (127, 0)}
    assert_matches(partial(test_mla.fused, "triton"), test_mla.plain, inputs, dtype)


@pytest.fixture
def launched(monkeypatch):
    """The grid and the arguments of each kernel's last launch."""
    from hmc_kernels._backends.triton import launch

    found, start = {}, launch.launch

    def note(kernel, grid, *args, **constants):
        found[kernel.__name__] = grid, args
        start(kernel, grid, *args, **constants)

    monkeypatch.setattr(launch, "launch", note)
    return found


def test_one_query_shares_its_keys_among_programs(gpu_tiles, launched):
    inputs = test_mla.draw(1, 1, 140, 16, 32, slots=12, dtype=torch.bfloat16) | {"window": (127, 0)}
    with torch.no_grad():
        assert_near(test_mla.fused("triton", **inputs), test_mla.plain(**inputs), TOLERANCE[torch.bfloat16])
    assert launched["_attend"][0][2] >= 8


@pytest.mark.parametrize("heads", [3, pytest.param(40, marks=pytest.mark.sweep)])
def test_dense_cells_and_single_slots_add_up_to_the_keys_gradient(kernels, launched, heads):
    inputs = test_mla.draw(1, 140, 140, heads, 16, slots=12) | {"window": (63, 0)}
    inputs["cmp_sparse_indices"][..., 1] = inputs["cmp_sparse_indices"][..., 0]  # it then counts twice
    oracle = partial(test_mla.fused, "reference")
    assert_matches(partial(test_mla.fused, "triton"), oracle, inputs, torch.float32)
    dense, claimed = launched["_claim"][1][:2]
    assert dense.any() and not dense.all() and claimed.any()


def latent(backend, q, kv, indices):
    return latent_attention(q, kv, indices, 512, sinks=None, scale=576**-0.5, backend=backend)[0]


def draw_latent(queries, heads, dtype):
    q, kv = torch.randn(1, queries, heads, 576).to(dtype), torch.randn(1, 90, 576).to(dtype)
    return {"q": q, "kv": kv, "indices": test_mla.pick((1, queries), 90, 88)}


def test_keys_that_are_wider_than_their_values(gpu_tiles):
    def plain(q, kv, indices):
        return test_mla.plain(q=q, ori_kv=kv, ori_sparse_indices=indices)[..., :512]

    assert_matches(partial(latent, "triton"), plain, draw_latent(1, 128, torch.bfloat16), torch.bfloat16)


def test_wide_keys_that_are_their_own_values(kernels):
    inputs = test_mla.draw(1, 3, 9, 2, 576, dtype=torch.bfloat16)
    assert_matches(partial(test_mla.fused, "triton"), test_mla.plain, inputs, torch.bfloat16)


def test_a_small_workspace_is_filled_many_times(kernels, monkeypatch):
    monkeypatch.setattr("hmc_kernels._backends.triton.keys.WORKSPACE_BYTES", 1)
    test_indexer.check_top_k("triton", test_indexer.draw(2, 20, 9), 4, 36, 4)
    inputs = test_mla.draw(2, 35, 35)
    assert_matches(partial(test_mla.fused, "triton"), test_mla.plain, inputs, torch.float32)


def test_an_index_outside_its_span_is_not_read(gpu_tiles, kernels):
    """On a GPU the check of the indices reports only later, so the kernel does get them."""
    q, rows, spans = torch.randn(1, 2, 16), torch.randn(8, 16), torch.tensor([[2, 0, 4]])
    keys = Keys(rows, spans, torch.tensor([[4, -2, 2**40, 1, -(2**40)]]), 4)
    out = Attended(out=torch.empty_like(q), log_sums=torch.empty(1, 2))
    kernels.run(Mla(q=q, original=keys, scale=1.0), out)
    assert_near(out.out, rows[3].expand(1, 2, 16), TOLERANCE[torch.float32])


def test_offsets_beyond_32_bits(kernels):
    """Only the pages that are written take memory."""
    step, indexing = 2**30 + 64, test_indexer.draw(1, 3, 3, 1, 16, torch.bfloat16)
    storage = torch.empty(2 * step + 32, dtype=torch.bfloat16)
    q = storage.as_strided((1, 3, 1, 16), (0, step, 16, 1)).copy_(indexing["q"])
    kv = storage.as_strided((1, 3, 16), (0, step, 1), 16).copy_(indexing["k"])
    test_indexer.check_top_k("triton", indexing | {"q": q, "k": kv}, 2, 3, 1)
    assert_matches(partial(test_mla.fused, "triton"), test_mla.plain, {"q": q, "ori_kv": kv}, torch.bfloat16)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.sweep
def test_the_self_check_passes_at_real_sizes(checked_kernels, dtype):
    interpret_only_if("triton", dtype == torch.bfloat16)
    with_gradients(boundary, test_mhc.draw((1,), 4, 16, dtype) | {"pre": None})
    lightning_indexer(**test_indexer.draw(1, 1, 9, 64, 128, dtype), top_k=512, backend="triton")
    with_gradients(partial(test_mla.fused, "triton"), test_mla.draw(1, 1, 9, 64, 512, dtype=dtype))
    with_gradients(partial(latent, "triton"), draw_latent(1, 16, dtype))
    assert {function for function, _ in checked_kernels.verdicts} == OURS


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda **k: mhc_boundary(**test_mhc.draw((2,), 9, 8), **k), "at most 8 streams .*, not 9"),
        (lambda **k: mhc_boundary(**test_mhc.draw((1,), 1, 16385), **k), "at most 16384 values"),
        (lambda **k: lightning_indexer(**test_indexer.draw(1, 4, 4, 129), top_k=2, **k), "not 129 of 24"),
        (lambda **k: lightning_indexer(**test_indexer.draw(1, 4, 4, 2, 257), top_k=2, **k), "not 2 of 257"),
        (lambda **k: lightning_indexer(**test_indexer.draw(1, 4, 4, 65, 128), top_k=2, **k), "32768 bytes"),
    ],
    ids=["streams", "hidden", "heads", "width", "bytes"],
)
def test_a_call_beyond_the_limits_falls_back_and_says_why(call, reason, monkeypatch):
    with triton_backend(monkeypatch), pytest.warns(FallbackWarning, match=reason):
        got = call(backend="triton")
    torch.manual_seed(0)
    torch.testing.assert_close(got, call(backend="reference"))


def test_no_atomics_where_torch_is_deterministic(monkeypatch):
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    with triton_backend(monkeypatch) as backend, pytest.warns(FallbackWarning, match="no fixed order"):
        assert_matches(partial(test_mla.fused, "triton"), test_mla.plain, test_mla.draw(), torch.float32)
    assert backend.ran == {"mla"}


@pytest.mark.parametrize("function", ["mhc", "mhc_backward", "mla"])
def test_either_pass_may_fall_back_alone(monkeypatch, function):
    with triton_backend(monkeypatch) as backend, pytest.warns(FallbackWarning, match="taken away"):
        backend.toolkit.kernels[function] = "taken away"
        if function == "mla":
            assert_matches(partial(test_mla.fused, "triton"), test_mla.plain, test_mla.draw(), torch.float32)
        else:
            assert_matches(boundary, test_mhc.plain_boundary, test_mhc.draw(), torch.float32)
    assert len(backend.ran) == 1


@pytest.mark.parametrize(
    ("model_type", "functions"),
    [
        pytest.param("deepseek_v4", OURS, marks=pytest.mark.sweep),
        ("deepseek_v32", {"indexer", "mla", "mla_backward"}),
    ],
)
def test_a_patched_model_trains_as_stock_does(kernels, model_type, functions):
    """The other operators have their own tests, and would only cost the interpreter time."""
    stock = tiny_models.build(model_type)
    others = dict.fromkeys(("gates", "experts", "dense"), ON_A_GPU)
    patched, ids = patch(copy.deepcopy(stock), backend="triton", **others), tokens(1, 24)
    assert_same(train_step(patched, ids), train_step(stock, ids))
    assert OURS & kernels.ran == functions


@pytest.mark.skipif(not ON_A_GPU, reason="only a GPU can tell when the host waits for it")
def test_the_host_never_waits():
    def on_the_gpu(inputs):
        return {name: t.cuda() if isinstance(t, torch.Tensor) else t for name, t in inputs.items()}

    mixing, attending = on_the_gpu(test_mhc.draw()), on_the_gpu(test_mla.draw())
    indexing = on_the_gpu(test_indexer.draw(entries=30))
    leaves = [mixing["x"].requires_grad_(), attending["q"].requires_grad_()]

    def step():
        lightning_indexer(**indexing, top_k=4, backend="triton")
        total = boundary(**mixing)[4].sum() + test_mla.fused("triton", **attending).sum()
        return torch.autograd.grad(total, leaves)

    want = step()  # with the self-check, which does wait
    torch.cuda.set_sync_debug_mode("error")
    try:
        got = step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(got, want)
