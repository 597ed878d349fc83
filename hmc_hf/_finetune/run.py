"""The command, from its flags to its output folder. Whatever can be refused is, before the model loads."""

import atexit
import contextlib
import datetime
import signal
from collections.abc import Sequence
from pathlib import Path

import peft
import torch.distributed as dist
from transformers import PreTrainedConfig, PreTrainedModel

from hmc_hf import _unloaded, patch_report
from hmc_hf._finetune import fingerprint, folder, inputs, model, packing_probe, preview, resume
from hmc_hf._finetune.batches import Batches, Collator
from hmc_hf._finetune.data import pack
from hmc_hf._finetune.loss import Loss, set_balancing
from hmc_hf._finetune.options import Options, Settings, parse
from hmc_hf._finetune.preemption import PreemptedError
from hmc_hf._finetune.ranks import on_first, say, set_threads, skip_redundant_all_gathers
from hmc_hf._finetune.record import PLOT, Record
from hmc_hf._finetune.trainer import FineTuner
from hmc_hf._loading import is_adapter, meta_model, read_config
from hmc_hf._quantized.files import Source
from hmc_hf._routing.balancing import balanced_blocks
from hmc_kernels._backends.ascend.capability import require_mxfp8
from hmc_kernels._core.dispatch import BACKENDS
from hmc_patches.compat import trainer as compat


def _read_config(options: Options) -> PreTrainedConfig:
    name = str(options.model)
    if is_adapter(Source(name, {})):
        raise ValueError(
            f"{name} is an adapter: name its base model, and a checkpoint of it in --resume-from-checkpoint, "
            "or write a whole model with hmc-hf merge"
        )
    return read_config(name)


def _batches(network: PreTrainedModel, settings: Settings, given: inputs.Inputs) -> Batches:
    options, tokenizer, rows, held_out = settings.options, given.tokenizer, given.rows, given.held_out
    pad_id = next(token for token in (tokenizer.pad_token_id, tokenizer.eos_token_id, 0) if token is not None)

    def probe() -> packing_probe.Verdict:
        # An indexer's loss would count the padding of packed rows, and one row has none.
        return packing_probe.probe(
            network, next(network.parameters()).device, flat=bool(options.train_indexer)
        )

    if options.packing:
        # Under FSDP only the first process may have the weights yet. Under expert parallelism none has all.
        own = probe() if options.expert_parallel > 1 else None
        unsupported_reason, flat = on_first(lambda: own or probe())
        if unsupported_reason is None:
            packed = pack(rows, options.max_length)
            say(f"{len(rows):,} examples are packed into {len(packed):,} rows.")
            return Batches(packed, held_out and pack(held_out, options.max_length), Collator(pad_id, flat))
        say(f"The examples are padded and not packed: {unsupported_reason}.")
    return Batches(rows, held_out, Collator(pad_id))


def _train(settings: Settings, record: Record) -> None:
    options, training, name = settings.options, settings.training, str(settings.options.model)
    config = _read_config(options)
    balances = set_balancing(config, options.router_aux_loss_coef)
    if (
        balances
        and training.activation_checkpointing
        and training.activation_checkpointing_kwargs["use_reentrant"]
    ):
        raise ValueError(
            "under use_reentrant in --activation-checkpointing-kwargs the balancing loss has no gradient: "
            "remove it, or give --router-aux-loss-coef 0"
        )
    if options.router_bias_update_rate:
        balanced_blocks(meta_model(config, 0))
    given = inputs.read(options, config, training.seed, datetime.date.fromisoformat(record.date))
    record.data, record.base = given.fingerprint, fingerprint.of_base(name, config)
    start = on_first(lambda: resume.choose_start(settings, record))
    training.per_device_train_batch_size, training.gradient_accumulation_steps = start.record.batch
    for note in start.notes:
        say(note)
    network = model.load(settings, config, start.checkpoint)
    if options.expert_parallel > 1:
        skip_redundant_all_gathers(network)
    say(str(patch_report(network)))
    say(f"{network.num_parameters(only_trainable=True):,} weights train.")
    unloaded = _unloaded.Unloaded({}) if options.method == "lora" else _unloaded.find(name, config)
    if unloaded:
        say(f"{unloaded} will be carried over.")
    batches = _batches(network, settings, given)
    if training.dataloader_drop_last and len(batches.rows) < training.train_batch_size * training.world_size:
        raise ValueError(
            f"--dataloader-drop-last would drop all {len(batches.rows)} rows: use smaller batches"
        )
    bare = network.get_base_model() if isinstance(network, peft.PeftModel) else network
    loss = Loss(
        bare, training.label_smoothing_factor, balances, options.packing and not batches.collator.flat
    )
    FineTuner(network, settings, start, given, batches, loss, unloaded).run()


def _run(settings: Settings) -> int:
    options, training, output = settings.options, settings.training, Path(settings.training.output_dir)
    for remark in settings.remarks:
        say(remark)
    if options.preview:
        given = inputs.read(options, _read_config(options), training.seed, datetime.date.today())
        on_first(lambda: preview.show(given, options.preview))
        return 0
    if training.n_gpu > 1:
        compat.use_one_device(training)
        say("Only the first device trains: start the command with accelerate launch to use them all.")
    if options.mxfp8 and training.device.type == "npu":
        require_mxfp8(BACKENDS["ascend"], experts=True)
    set_threads(options.threads)
    with contextlib.ExitStack() as stack:
        completed = on_first(lambda: stack.enter_context(folder.claimed(output)))
        if completed and on_first(lambda: resume.has_finished(settings)):
            say("The run had been stopped while its result moved into place, which is now complete.")
        else:
            try:
                _train(settings, on_first(lambda: resume.first_record(settings)))
            except PreemptedError as stop:
                say(str(stop))
                return 128 + signal.SIGTERM
        drawn = on_first(lambda: PLOT in getattr(Record.read(output), "files", ()))
    result = "adapter" if options.method == "lora" else "model"
    say(f"{output} has the {result}{f', and a plot in {PLOT}' * drawn}.")
    return 0


def finetune(argv: Sequence[str]) -> int:
    """Returns the exit status."""
    compat.require()
    settings = parse(argv)
    if not dist.is_initialized():
        return _run(settings)
    atexit.register(compat.wait_for_gloo_threads)
    status = _run(settings)
    dist.destroy_process_group()  # not after an error, when NCCL might wait for a process that is stuck
    return status
