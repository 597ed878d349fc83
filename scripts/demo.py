"""Patches a model, generates, fine-tunes on a few chats, and generates again. Run with accelerate launch."""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers

import hmc_hf


def answer(model: Any, tokenizer: Any, question: list[dict[str, str]]) -> None:
    inputs = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt")
    print(f"\n> {question[-1]['content']}")
    streamer = transformers.TextStreamer(
        tokenizer, skip_prompt=True, skip_special_tokens=True, clean_up_tokenization_spaces=False
    )
    options = {"max_new_tokens": 48, "do_sample": False, "use_cache": True}
    model.eval().generate(**inputs.to(model.device), **options, streamer=streamer)
    print()


def encode(tokenizer: Any, chat: list[dict[str, str]]) -> dict[str, list[int]]:
    """Only the last turn is learned."""
    prompt = tokenizer.apply_chat_template(chat[:-1], add_generation_prompt=True)["input_ids"]
    ids = tokenizer.apply_chat_template(chat)["input_ids"]
    return {"input_ids": ids, "labels": [-100] * len(prompt) + ids[len(prompt) :]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--learning-rate", type=float, default=1e-4)
    args = parser.parse_args()

    lines = Path(__file__).with_name("demo_chats.jsonl").read_text().splitlines()
    chats = [json.loads(line)["messages"] for line in lines]
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16)
    hmc_hf.patch_model(model)

    with tempfile.TemporaryDirectory() as folder:
        settings = transformers.TrainingArguments(
            folder,
            max_steps=args.steps,
            learning_rate=args.learning_rate,
            per_device_train_batch_size=4,
            logging_steps=1,
            save_strategy="no",
            dataloader_pin_memory=False,
        )
        trainer = transformers.Trainer(
            model,
            settings,
            train_dataset=[encode(tokenizer, chat) for chat in chats],
            data_collator=transformers.DataCollatorForSeq2Seq(tokenizer),
        )
        print(hmc_hf.patch_report(model))  # now that the Trainer has moved the model to its device
        answer(model, tokenizer, chats[0][:-1])
        trainer.train()
    answer(model, tokenizer, chats[0][:-1])


if __name__ == "__main__":
    main()
