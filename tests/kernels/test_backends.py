import itertools

import pytest
import torch

from hmc_kernels import FallbackWarning, moe_ffn
from hmc_kernels._backends.cpu import library, pool
from hmc_kernels._core.dispatch import choose
from tests.kernels.test_moe_ffn import draw, plain
from tests.parity import assert_matches


def test_float64_falls_back_and_says_why():
    inputs = draw(dtype=torch.float64)
    with pytest.warns(FallbackWarning, match="not torch.float64"):
        assert_matches(moe_ffn, plain, inputs, torch.float64)
    with pytest.raises(ValueError, match=r"backend 'cpu' cannot run this call.*float64"):
        moe_ffn(**inputs, backend="cpu")


@pytest.fixture
def library_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HMC_CPU_LIBRARY_DIR", str(tmp_path))
    library.load.cache_clear()
    yield tmp_path
    library.load.cache_clear()


@pytest.mark.parametrize(
    ("file", "message"),
    [("not_built.txt", r"not built \(no compiler\)"), ("libhmc_cpu_portable.so", "do not load")],
)
def test_without_kernels_the_reference_runs_and_says_why(library_folder, file, message):
    (library_folder / file).write_text("no compiler")
    with pytest.warns(FallbackWarning, match=message):
        assert_matches(moe_ffn, plain, draw(), torch.float32)


def test_an_unknown_instruction_set_is_named(monkeypatch):
    monkeypatch.setenv("HMC_CPU_ISA", "avx3")
    with pytest.raises(ValueError, match="HMC_CPU_ISA=avx3"):
        moe_ffn(**draw())


def test_auto_leaves_large_products_to_a_matrix_unit(monkeypatch):
    monkeypatch.setattr(library, "active", lambda: library.Build("avx512_bf16", None, None))
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"amx_bf16": True}, raising=False)
    assert "AMX" in choose("auto", "cpu", torch.bfloat16, "many").reason
    assert choose("auto", "cpu", torch.bfloat16, "few").name == "cpu"
    assert choose("auto", "cpu", torch.float32, "many").name == "cpu"


def test_other_devices_run_the_reference():
    assert choose("auto", "mps", torch.bfloat16) == (
        "reference",
        "there are no fused kernels for mps tensors",
    )


def test_the_pool_recycles_memory_only_once_no_view_uses_it():
    empty, like, shape = pool.Pool(), torch.empty(0), torch.Size((3, 1 << 20))
    first = empty(like, shape).fill_(7)
    address, view = first.data_ptr(), first[1]
    del first
    second = empty(like, shape).fill_(8)
    assert second.data_ptr() != address and (view == 7).all()
    del view
    assert empty(like, shape).data_ptr() == address


def test_the_pool_joins_freed_ranges_and_never_lends_one_twice():
    empty, like, held = pool.Pool(), torch.empty(0, dtype=torch.uint8), []
    whole = empty(like, [200 << 20]).data_ptr()
    for size, leaves in zip(torch.randint(8 << 20, 20 << 20, (200,)).tolist(), torch.rand(200), strict=True):
        held.append(empty(like, [size]))
        spans = sorted((x.data_ptr(), x.data_ptr() + x.nbytes) for x in held)
        assert all(one[1] <= other[0] for one, other in itertools.pairwise(spans))
        if len(held) > 5:
            del held[int(leaves * 6)]
    held.clear()
    assert empty(like, [200 << 20]).data_ptr() == whole
