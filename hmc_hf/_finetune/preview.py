"""Prints examples as the model will see them."""

from hmc_hf._finetune.inputs import Inputs


def show(inputs: Inputs, count: int) -> None:
    for row in inputs.rows.take(min(count, len(inputs.rows))):
        print(inputs.tokenizer.decode(row["input_ids"]))
