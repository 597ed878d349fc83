"""What becomes of each flag, given on the command line or in a YAML file."""

import json

import pytest
import torch

from hmc_hf._cli import main
from hmc_hf._finetune import options, trainer_flags
from tests.finetuning import flags, history, save_chats, save_model, weights

pytestmark = pytest.mark.usefixtures("fresh_accelerate", "no_plot")

NEEDED = ["--model", "m", "--data", "d", "--output-dir", "o"]


def test_every_flag_of_transformers_has_been_given_one_fate():
    for name in trainer_flags.DEFAULTS:
        fates = (
            trainer_flags.WORKING.fullmatch(name),
            name in trainer_flags.REFUSED,
            name in trainer_flags.IDLE,
        )
        assert sum(map(bool, fates)) == 1, name


def test_a_flag_from_a_later_transformers_is_refused(monkeypatch):
    monkeypatch.setitem(trainer_flags.DEFAULTS, "novelty", 0)
    with pytest.raises(ValueError, match="does not take --novelty 1: it is newer"):
        trainer_flags.check_given({"novelty": 1})


@pytest.mark.parametrize(
    "words",
    [
        "--do-predict",
        "--bf16-full-eval",
        "--average-tokens-across-devices False",
        "--label-names answers",
        "--optim adalomo",
        "--metric-for-best-model accuracy",
        "--debug tpu_metrics_debug",
        "--dataloader-in-order False",
    ],
)
def test_a_flag_that_would_not_do_what_it_says_is_refused_by_name(words):
    with pytest.raises(ValueError, match=f"does not take {words}: "):
        options.parse([*NEEDED, *words.split()])


def test_a_flag_with_nothing_to_act_on_is_reported():
    idle = "--use-cache --adam-beta1=0.5 --warmup-steps=2 --hub-revision=a --ddp-backend=gloo --eval-steps=2"
    usual = [*NEEDED, "--optim=sgd", "--lr-scheduler-type=constant", "--do-train", "--use-liger-kernel=no"]
    assert options.parse(usual).remarks == []
    remarks = options.parse([*usual, *idle.split()]).remarks
    assert {remark.split()[0] for remark in remarks} == {word.partition("=")[0] for word in idle.split()}


def test_flags_have_their_effect(tmp_path):
    usual = {"model": save_model(tmp_path / "model", num_hidden_layers=1), "max_steps": 2}
    usual |= {"data": save_chats(tmp_path / "chats.jsonl"), "save_strategy": "no"}

    def run(**more):
        assert main(flags(output_dir=tmp_path / "out", overwrite_output_dir=True, **usual | more)) == 0
        return torch.cat([weight.flatten() for weight in weights(tmp_path / "out").values()])

    plain = run()
    assert torch.equal(run(dataloader_num_workers=1, include_num_input_tokens_seen=True), plain)
    assert history(tmp_path / "out", "num_input_tokens_seen")[0] > 0
    for more in (
        {"weight_decay": 0.5},
        {"neftune_noise_alpha": 5},
        {"data_seed": 1},
        {"max_grad_norm": 1e-7},
    ):
        assert not torch.equal(run(**more), plain), more


def from_yaml(tmp_path, text, *more):
    (tmp_path / "run.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return options.parse(["--config", str(tmp_path / "run.yaml"), *more])


def test_a_yaml_file_dashes_and_underscores_say_the_same(tmp_path):
    text = (
        "model: m\ndata: [a, b]\noutput-dir: o\nlearning_rate: 1e-4\nsave_strategy: no\npacking: on\nseed:\n"
    )
    text += (
        "fused_loss: false\nlora_r: 4\nlr_scheduler_type: polynomial\nlr_scheduler_kwargs: {lr_end: 1e-5}\n"
    )
    words = (
        "--model m --data a b --output_dir o --learning-rate 1e-4 --save-strategy no --packing --lora-r=8 "
    )
    words += "--no-fused-loss --lr-scheduler-type polynomial --lr-scheduler-kwargs"
    from_flags = options.parse([*words.split(), json.dumps({"lr_end": 1e-5})])
    for content in (text, text.replace("\n", "\r\n").encode("utf-8-sig"), text.encode("utf-16")):
        from_file = from_yaml(tmp_path, content, "--lora_r", "8")
        assert from_file.given == from_flags.given and from_file.options == from_flags.options
    assert (from_file.training.learning_rate, from_file.options.lora_r) == (1e-4, 8)


@pytest.mark.parametrize(
    "text", ["2024_01", "010", "1.10", "1e3", "no", "On", "12:30", "0x1F", "2024-1-5", "="]
)
def test_yaml_keeps_text_as_typed(tmp_path, text):
    given = from_yaml(tmp_path, f"model: {text}\ndata: [{text}]\noutput_dir: {text}\nseed: 010\n").given
    assert given == {"model": text, "data": [text], "output_dir": text, "seed": 10}


DOUBLING = "a0: &a0 [x, x]\n" + "".join(f"  a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 1\nseed: 2", "line 2: seed is set twice"),
        ("data: [[a]]", "line 1: give a word or a number"),
        ("fsdp_config:\n  " + DOUBLING, "more than 100,000 bytes"),
        ("fsdp_config: &a {a: *a}", "nested too deeply"),
        ("data: " + "[" * 2000, "nested too deeply"),
        ("#" * 100_001, "more than 100,000 bytes"),
        (b"model: \xff", "is not valid YAML"),
        ("", "must hold flags"),
    ],
    ids=range(8),
)
def test_a_bad_yaml_file_is_named(tmp_path, text, message):
    with pytest.raises(ValueError, match=f"run.yaml.* {message}"):
        from_yaml(tmp_path, text)
