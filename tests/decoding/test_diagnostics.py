"""Profiles, dumps and the watch see the stages of a step."""

import pytest
import torch

import hmc_hf
from hmc_kernels._diagnostics.dumps import files, replay
from tests.decoding.steps import Session
from tests.model_parity import patch, twins


def test_a_profile_has_the_kernels_inside_the_launch_and_the_experts_load(launches):
    loads = []
    for decoding in (False, True):
        session = Session(patch(twins("granitemoe")[0], decoding=decoding), 2)
        session.step()
        launches.clear()
        with hmc_hf.profile(session.model) as profile:
            for _ in range(3):
                session.step()
        loads.append(profile.expert_load)
    assert launches == {"step": 3}
    calls = {row.kernel: row.calls for row in profile.rows}
    assert (calls["step"], calls["moe_ffn"], calls["attention"], calls["gather"]) == (3, 12, 12, 3)
    assert sum(row.seconds + row.waiting for row in profile.rows) == pytest.approx(profile.seconds)
    torch.testing.assert_close(*loads)


def test_the_step_that_is_recorded_counts_once_in_the_experts_load():
    session = Session(twins("granitemoe")[1])
    with hmc_hf.profile(session.model) as profile:
        session.step()
    assert {int(load.sum()) for load in profile.expert_load.values()} == {
        session.model.config.num_experts_per_tok
    }


@pytest.mark.parametrize(
    ("model_type", "kernels"),
    [
        ("deepseek_v3", {"attention", "batched_linear"}),
        ("deepseek_v4", {"compress", "indexer", "mla", "mhc"}),
    ],
)
def test_a_dump_has_each_stage_under_its_layer_with_the_bits_of_the_launch(model_type, kernels, tmp_path):
    model = twins(model_type)[1]
    launched, dumped = Session(model), Session(model)
    launched.step(), dumped.step()
    with hmc_hf.dump(model, tmp_path, layer="model.layers.3"):
        logits = dumped.step()
    assert torch.equal(logits, launched.step())
    dumps = [files.read(path) for path in sorted(tmp_path.glob("*.safetensors"))]
    assert {dump.kernel.name for dump in dumps} >= {"elementwise", "linear", "moe_ffn", *kernels}
    assert all(dump.manifest["layer"].startswith("model.layers.3") for dump in dumps)
    for dump in dumps:
        again, _ = replay.rerun(recorded := replay.restore(dump), "reference", torch.device("cpu"))
        for name in recorded.outputs.keys() - {"picks"}:
            torch.testing.assert_close(
                again.outputs[name].value, recorded.outputs[name].value, rtol=1e-3, atol=1e-4
            )


def test_the_watch_names_the_layer_in_a_step(tmp_path):
    session = Session(twins("granitemoe")[1])
    session.step()
    session.model.model.layers[2].self_attn.o_proj.weight.data[0, 0] = torch.nan
    with pytest.raises(hmc_hf.NonFiniteError) as caught, hmc_hf.watch_non_finite(session.model, tmp_path):
        session.step()
    assert caught.value.layer == "model.layers.2.self_attn.o_proj"
