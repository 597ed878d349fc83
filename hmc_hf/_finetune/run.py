"""The command, from its flags to its output folder. Whatever can be refused is, before the model loads."""

import contextlib
import datetime
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hmc_hf import patch_report
from hmc_hf._finetune import folder, gathers, inputs, leak, model, preview
from hmc_hf._finetune.batches import Batches, Collator
from hmc_hf._finetune.data import pack
from hmc_hf._finetune.options import Options, Settings, parse
from hmc_hf._finetune.ranks import on_first, say, set_threads
from hmc_hf._finetune.trainer import FineTuner
from hmc_hf._loading import adapter_base, read_config
from hmc_kernels._ascend.capability import require_mxfp8
from hmc_kernels._backends import BACKENDS


def _read_config(options: Options) -> Any:
    name = str(options.model)
    if adapter_base(name):
        raise ValueError(
            f"{name} is an adapter: name its base model, and a checkpoint of it in --resume-from-checkpoint"
        )
    return read_config(name)


def _set_balancing(config: Any, coefficient: float | None) -> bool:
    """Whether there is a balancing loss."""
    text = config.get_text_config()
    if not hasattr(text, "router_aux_loss_coef"):
        if coefficient:
            raise ValueError(f"{config.model_type} has no balancing loss: leave out --router-aux-loss-coef")
        return False
    if coefficient is not None:
        text.router_aux_loss_coef = coefficient
    if text.router_aux_loss_coef:
        say(f"The balancing loss has a weight of {text.router_aux_loss_coef}.")
    return bool(text.router_aux_loss_coef)


def _batches(network: Any, settings: Settings, given: inputs.Inputs) -> Batches:
    options, tokenizer, rows, held_out = settings.options, given.tokenizer, given.rows, given.held_out
    pad_id = next(token for token in (tokenizer.pad_token_id, tokenizer.eos_token_id, 0) if token is not None)

    def probe() -> leak.Verdict:
        return leak.probe(network, next(network.parameters()).device)

    if options.packing:
        # Under FSDP only the first process may have the weights yet. Under expert parallelism none has all.
        own = probe() if options.expert_parallel > 1 else None
        obstacle, flat = on_first(lambda: own or probe())
        if obstacle is None:
            packed = pack(rows, options.max_length)
            say(f"{len(rows):,} examples are packed into {len(packed):,} rows.")
            return Batches(packed, held_out and pack(held_out, options.max_length), Collator(pad_id, flat))
        say(f"The examples are padded and not packed: {obstacle}.")
    return Batches(rows, held_out, Collator(pad_id))


def finetune(argv: Sequence[str]) -> None:
    settings = parse(argv)
    options, training, output = settings.options, settings.training, Path(settings.training.output_dir)
    if options.preview:
        given = inputs.read(options, _read_config(options), training.seed, datetime.date.today())
        return on_first(lambda: preview.show(given, options.preview))
    if training.n_gpu > 1:
        training._n_gpu = 1
        say("Only the first device trains: start the command with accelerate launch to use them all.")
    if options.mxfp8 and training.device.type == "npu":
        require_mxfp8(BACKENDS["ascend"], experts=True)
    set_threads(options.threads)
    record = on_first(lambda: folder.first_record(settings))
    config = _read_config(options)
    balances = _set_balancing(config, options.router_aux_loss_coef)
    given = inputs.read(options, config, training.seed, datetime.date.fromisoformat(record.date))
    record.data = given.fingerprint
    with contextlib.ExitStack() as stack:

        def claim() -> folder.Start:
            stack.callback(os.close, folder.lock(output))
            folder.first_record(settings)  # another run may have finished while the data was read
            return folder.choose_start(settings, record)

        start = on_first(claim)
        if start.note:
            say(start.note)
        network = model.load(settings, config, start.checkpoint)
        if options.expert_parallel > 1:
            gathers.spare(network)
        say(str(patch_report(network)))
        say(f"{network.num_parameters(only_trainable=True):,} weights train.")
        batches = _batches(network, settings, given)
        trainer = FineTuner(network, training, given, batches, record, balances)
        on_first(lambda: folder.begin(output, record, start))
        trainer.train(start.checkpoint)
        trainer.finish()
    drawn = f", and a plot in {folder.PLOT}" if (output / folder.PLOT).exists() else ""
    say(f"{output} has the {'adapter' if options.method == 'lora' else 'model'}{drawn}.")
