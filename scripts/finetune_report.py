"""Measures `hmc-hf finetune` on a real model: beside TRL, quantized, across processes, and held out.

The text is Python's own manual, in examples of 512 tokens. Each run has processes of its own.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import transformers

from hmc_cli.options import GRANITE
from hmc_hf._bench.models import manual_tokens
from hmc_hf._machine import peak_bytes

TOKENS = 512
CONFIGS = Path(__file__).parents[1] / "hmc_hf" / "configs"
QUESTIONS = ("What does Python's with statement do?", "What is a generator?", "Why is the sky blue?")


def write_data(model: str, folder: Path) -> None:
    """Each example is a little too long, so that all are cut to the same length."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    ids = manual_tokens(tokenizer)
    texts = [tokenizer.decode(chunk) for chunk in ids.split(TOKENS + 16)[:-1]]
    lines = [json.dumps({"text": text}) + "\n" for text in texts]
    (folder / "train.jsonl").write_text("".join(line for at, line in enumerate(lines) if at % 32))
    (folder / "held.jsonl").write_text("".join(lines[::32]))


def command(args: Any, name: str, *flags: object, processes: int = 1) -> list[dict[str, float]]:
    """The run's log."""
    config = CONFIGS / ("one_device.yaml" if processes == 1 else "ddp.yaml")
    launch = ["-m", "accelerate.commands.launch", "--config_file", config, "--num_processes", processes]
    usual = ["--model", args.model, "--data", args.folder / "train.jsonl", "--max-length", TOKENS]
    usual += ["--output-dir", args.folder / name, "--max-steps", args.steps, "--logging-steps", 1]
    usual += ["--per-device-train-batch-size", 1, "--save-strategy", "no"]
    words = [sys.executable, *launch, "-m", "hmc_hf.finetune", *usual, *flags]
    subprocess.run(list(map(str, words)), check=True, stdout=sys.stderr)
    return json.loads((args.folder / name / "trainer_state.json").read_text())["log_history"]


def column(log: list[dict[str, float]], key: str) -> list[float]:
    return [entry[key] for entry in log if key in entry]


def summary(args: Any, title: str, log: list[dict[str, float]]) -> float:
    """Prints and records a line, and returns the median speed after the first step."""
    speed, losses = statistics.median(column(log, "tokens_per_second")[1:]), column(log, "loss")
    peak = max(column(log, "peak_memory_gib"))
    args.runs[title] = speed, peak, losses[-1]
    print(
        f"{title}: {speed:.1f} tokens/s, {peak:.2f} GiB, losses {' '.join(f'{x:.4f}' for x in losses)}",
        flush=True,
    )
    return speed


def trl_run(args: Any) -> None:
    """Stock transformers in `SFTTrainer`, with the adapter settings and the seed of our run."""
    import datasets
    import peft
    import trl

    class Timer(transformers.TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            self.began = time.perf_counter()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            speeds.append({"tokens_per_second": TOKENS / (time.perf_counter() - self.began)})

    speeds: list[dict[str, float]] = []
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=args.stock_dtype)
    adapter = peft.LoraConfig.from_pretrained(args.folder / "same")
    adapter.inference_mode = False
    torch.manual_seed(42)
    settings = trl.SFTConfig(
        args.folder / "trl",
        max_length=TOKENS,
        max_steps=args.steps,
        learning_rate=2e-4,
        per_device_train_batch_size=1,
        logging_steps=1,
        save_strategy="no",
        bf16=False,
        gradient_checkpointing=False,
        use_cpu=not torch.accelerator.is_available(),
    )
    rows = datasets.Dataset.from_json(str(args.folder / "train.jsonl"), cache_dir=str(args.folder / "cache"))
    trainer = trl.SFTTrainer(
        peft.get_peft_model(model, adapter), settings, train_dataset=rows, callbacks=[Timer()]
    )
    trainer.train()
    log = [*trainer.state.log_history, *speeds, {"peak_memory_gib": peak_bytes(settings.device) / 2**30}]
    (args.folder / "trl.json").write_text(json.dumps(log))


def beside_trl(args: Any) -> None:
    ours = summary(
        args, f"The command in {args.stock_dtype}", command(args, "same", "--dtype", args.stock_dtype)
    )
    process = torch.multiprocessing.get_context("spawn").Process(target=trl_run, args=(args,))
    process.start()
    process.join()
    stock = summary(args, f"TRL in {args.stock_dtype}", json.loads((args.folder / "trl.json").read_text()))
    print(f"{ours / stock:.2f} times TRL's speed")


def quantized(args: Any) -> None:
    base = args.folder / "mxfp8"
    subprocess.run([Path(sys.executable).with_name("hmc-hf"), "quantize", args.model, base], check=True)
    summary(args, "The command on an MXFP8 checkpoint", command(args, "quantized", "--model", base))


def expert_parallel(args: Any) -> None:
    one = summary(
        args,
        "One process on one core",
        command(args, "one", "--gradient-accumulation-steps", 2, "--threads", 1),
    )
    two = summary(
        args,
        "Two, sharing the experts",
        command(args, "two", "--expert-parallel", 2, "--threads", 1, processes=2),
    )
    print(f"{two / one:.2f} times one process's speed")


def held_out(args: Any) -> None:
    import hmc_hf

    flags = ("--eval-data", args.folder / "held.jsonl", "--eval-on-start", "--eval-steps", args.steps)
    log = command(args, "learned", *flags, "--per-device-eval-batch-size", 1)
    summary(args, "In the checkpoint's dtype", log)
    print(f"Held-out loss: {' to '.join(f'{loss:.4f}' for loss in column(log, 'eval_loss'))}")
    tokenizer, answers = transformers.AutoTokenizer.from_pretrained(args.folder / "learned"), []
    for load in (hmc_hf.from_pretrained, transformers.AutoModelForCausalLM.from_pretrained):
        model, texts = load(args.folder / "learned", dtype=torch.float32), []  # where near-ties are rare
        for question in QUESTIONS:
            chat = [{"role": "user", "content": question}]
            inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
            texts.append(model.generate(**inputs, max_new_tokens=12, do_sample=False)[0].tolist())
        answers.append(texts)
        del model
    same = sum(ours == stock for ours, stock in zip(*answers, strict=True))
    print(f"{same} of {len(QUESTIONS)} answers are the same in stock transformers")


PARTS = {"trl": beside_trl, "quantized": quantized, "expert-parallel": expert_parallel, "held-out": held_out}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--model", default=GRANITE)
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument(
        "--stock-dtype", default="bfloat16", help="float32 where the processor lacks bfloat16"
    )
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        args.folder, args.runs = Path(folder), {}
        write_data(args.model, args.folder)
        for part in args.parts:
            PARTS[part](args)


if __name__ == "__main__":
    main()
