"""Where a run starts, and what becomes of each setting that has changed since then.

Only the first process calls these functions.
"""

import dataclasses
import datetime
import re
from pathlib import Path
from typing import Any, NamedTuple

from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME

from hmc_hf._finetune import folder
from hmc_hf._finetune.options import Settings, in_effect
from hmc_hf._finetune.ranks import say, wants_fsdp
from hmc_hf._finetune.record import RECORD, Record, step_of, verify
from hmc_hf._finetune.trainer_flags import IDLE, OPTIMIZER
from hmc_hf._finetune.yaml_flags import dashed

_BATCH = ("per_device_train_batch_size", "gradient_accumulation_steps")
#: Flags that leave what is learned alone, or that are judged by a fingerprint or by the global batch.
_HARMLESS = re.compile(
    r"(logging|log|save|hub|ddp|trackio|do)_.*|eval_(?!fraction).*|.*_eval.*|dataloader_(?!drop_last).*|"
    r"output_dir|overwrite_output_dir|resume_from_checkpoint|data|split|chat_template|model|report_to|run_name|"
    r"project|disable_tqdm|push_to_hub|use_cpu|threads|expert_parallel|fsdp.*|local_rank|fused_loss|debug|"
    r".*_checkpointing.*|torch_(compile|empty_cache).*|enable_jit_checkpoint|ignore_data_skip|"
    r"skip_memory_metrics|include_num_input_tokens_seen|max_resident|" + "|".join((*_BATCH, *IDLE))
)
_ADAPTER = ("lora_r", "lora_alpha", "lora_target_modules", "lora_target_parameters")
#: What a checkpoint's weights and optimizer are made for.
_FIXED = ("method", "quantize", "format", *_ADAPTER, *OPTIMIZER)
#: These schedules take the next learning rate from the last.
_ADAPTIVE = ("reduce_lr_on_plateau", "greedy")
#: What decides which examples a step has, beside the data and the global batch.
_ORDER = ("seed", "data_seed", "packing", "max_length", "eval_fraction", "train_sampling_strategy")
_PARTS = {"config": "settings in its config.json"}
_BEST = re.compile("eval_(data|split|fraction)|metric_for_best_model|greater_is_better")


class Start(NamedTuple):
    """
    Attributes:
        record: Of the run that starts, with the batch that it must use.
        changed: The flags that differ from the checkpoint's.
    """

    record: Record
    checkpoint: str | None = None
    changed: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def forgets_best(self) -> bool:
        """Earlier evaluations cannot be compared with the next."""
        return any(map(_BEST.fullmatch, self.changed))


def _named(settings: Settings) -> Path | None:
    name = settings.training.resume_from_checkpoint
    return None if name is None or name.lower() in ("true", "false") else Path(name).expanduser()


def _recorded(settings: Settings) -> dict[str, Any]:
    left_out = ("hub_token",) if _named(settings) else ("hub_token", "resume_from_checkpoint")
    return {name: value for name, value in settings.given.items() if name not in left_out}


def _began_alike(settings: Settings, earlier: Record) -> bool:
    """Whether the earlier run started from the named checkpoint, which it may since have removed."""
    return earlier.settings.get("resume_from_checkpoint") == settings.training.resume_from_checkpoint


def _check_named(named: Path) -> None:
    if not (named / RECORD).is_file() or not (named / SCHEDULER_NAME).is_file():
        lacks = SCHEDULER_NAME if (named / RECORD).is_file() else RECORD
        raise ValueError(
            f"{named} is not a checkpoint of this command with its optimizer, since it has no {lacks}: "
            "name a checkpoint-N"
        )


def first_record(settings: Settings) -> Record:
    """Refuses at once what is sure to be refused, and finds the date with which to read the data."""
    training, output = settings.training, Path(settings.training.output_dir)
    earlier, named = Record.read(output), _named(settings)
    saved = [output / name for name in earlier.checkpoints + earlier.outdated] if earlier else []
    if Path(str(settings.options.model)).resolve() in (path.resolve() for path in (output, *saved)):
        raise ValueError(f"training would replace --model, which is in {output}: name another --output-dir")
    source = earlier if earlier and not earlier.finished and folder.checkpoints(output) else None
    if source is None and not settings.options.overwrite_output_dir:
        foreign = folder.foreign_files(output, earlier) + folder.foreign_checkpoints(output, earlier)
        if foreign or (earlier and (earlier.finished or earlier.unchanged(output))):
            is_ours = earlier and (earlier.finished or not foreign)
            what = "a finished run" if is_ours else f"{foreign[0]}, which is of no run of this command"
            raise FileExistsError(
                f"{output} holds {what}: name another --output-dir, or add --overwrite-output-dir"
            )
    if named and not (source and _began_alike(settings, source)):
        _check_named(named)
        source = Record.read(named)
    date = source.date if source else str(datetime.date.today())
    batch = [getattr(training, name) for name in _BATCH]
    return Record(_recorded(settings), training.world_size, date, batch=batch)


def _continued(record: Record, earlier: Record) -> Record:
    """With the adapters' shape unless one is given, and with the global batch unless another is asked for."""
    inherited = {name: earlier.settings[name] for name in _ADAPTER if name in earlier.settings}
    if "resume_from_checkpoint" in record.settings:
        record = dataclasses.replace(record, settings=inherited | record.settings)
    now, then = in_effect(record.settings), in_effect(earlier.settings)
    rows, left = divmod(earlier.global_batch, record.processes)
    if left or any(now[name] != then[name] for name in _BATCH):
        return record
    size = next(size for size in range(min(rows, record.batch[0]), 0, -1) if rows % size == 0)
    return dataclasses.replace(record, batch=[size, rows // size])


def _changed(record: Record, earlier: Record) -> list[str]:
    now, then = in_effect(record.settings), in_effect(earlier.settings)
    return [name for name in now if now[name] != then[name]]


def _was(name: str, earlier: Record) -> str:
    value = in_effect(earlier.settings)[name]
    return f"{dashed(name)} was {'not given' if value is None else value}"


def _data_changes(record: Record, earlier: Record) -> list[str]:
    found = []
    if record.global_batch != earlier.global_batch:
        found.append(
            f"the global batch was {earlier.global_batch} and would be {record.global_batch}, which is "
            f"{' x '.join(map(dashed, _BATCH))} x the number of processes"
        )
    passes = [one.batch[0] * one.processes for one in (earlier, record)]
    if record.settings.get("dataloader_drop_last") and passes[0] != passes[1]:
        found.append(f"--dataloader-drop-last dropped what did not fill {passes[0]} rows")
    if record.data != earlier.data:
        relabelled = ", or an earlier hmc_hf labelled it otherwise" * (earlier.format_version == 1)
        found.append(f"the training data was different{relabelled}")
    return found


def _conflicts(settings: Settings, record: Record, earlier: Record, checkpoint: Path) -> list[str]:
    """What no resume can apply."""
    now, then = in_effect(record.settings), in_effect(earlier.settings)
    fixed = set(_FIXED)
    if bool(now["train_indexer"]) != bool(then["train_indexer"]):
        fixed.add("train_indexer")
    if now["lr_scheduler_type"] in _ADAPTIVE or then["lr_scheduler_type"] in _ADAPTIVE:
        fixed |= {"learning_rate", "lr_scheduler_type", "lr_scheduler_kwargs"}
    if {now["optim"], then["optim"]} <= {"adamw_torch", "adamw_torch_fused"}:
        fixed.remove("optim")
    found = [_was(name, earlier) for name in _changed(record, earlier) if name in fixed]
    if Path(now["model"]).resolve() != checkpoint.resolve():
        parts = (part for part, digest in earlier.base.items() if record.base.get(part) != digest)
        found += [
            f"the base model had other {_PARTS.get(part, part)} than --model {now['model']}" for part in parts
        ]
    if earlier.settings.get("save_only_model") and not (checkpoint / SCHEDULER_NAME).is_file():
        found.append("it has no optimizer, because of --save-only-model")
    elif earlier.format_version == 1:
        sharded = wants_fsdp(settings.training) or now["expert_parallel"] > 1
        name = f"rank0-of-{record.processes}-" * sharded + OPTIMIZER_NAME
        if not (checkpoint / name).is_file() or now["expert_parallel"] != then["expert_parallel"]:
            found.append(
                f"it has format 1, and no {name} for this sharding. Until the next checkpoint, use the same "
                f"sharding on {earlier.processes} processes"
            )
    return found


def _differences(record: Record, earlier: Record) -> list[str]:
    """What changes the weights that the run ends with."""
    names = [name for name in _changed(record, earlier) if not _HARMLESS.fullmatch(name)]
    if not earlier.base and "model" in _changed(record, earlier):
        names.append("model")
    return [_was(name, earlier) for name in names] + _data_changes(record, earlier)


def _resumed(record: Record, earlier: Record, checkpoint: Path, asked: list[int]) -> Start:
    changed, differences = _changed(record, earlier), _differences(record, earlier)
    notes = [f"Resuming from {checkpoint}."]
    if differences:
        notes.append(f"The new settings apply from here on: {'; '.join(differences)}.")
    if record.batch != asked:
        flags = " ".join(f"{dashed(name)} {size}" for name, size in zip(_BATCH, record.batch, strict=True))
        notes.append(f"To keep the global batch of {record.global_batch}, it runs with {flags}.")
    reordered = {*_ORDER, "dataloader_drop_last"} & set(changed) or _data_changes(record, earlier)
    if reordered or record.settings.get("ignore_data_skip"):
        notes.append("The examples come in another order than before, so some may be repeated or skipped.")
    if record.processes != earlier.processes:
        notes.append(
            f"It was saved by {earlier.processes} processes. On {record.processes}, dropout draws other "
            "numbers and sums round otherwise."
        )
    if record.batch[0] != earlier.batch[0]:
        notes.append("A balancing loss is that of each batch, so it changes with their size.")
    if not earlier.base:
        notes.append("Format 1 has no fingerprint of the base model, so see to it that --model is the same.")
    return Start(record, str(checkpoint), tuple(changed), tuple(notes))


def has_finished(settings: Settings) -> bool:
    """Whether the folder has the result of this very command."""
    earlier = Record.read(Path(settings.training.output_dir))
    return bool(earlier and earlier.finished and _recorded(settings).items() <= earlier.settings.items())


def _own_start(settings: Settings, record: Record, earlier: Record, last: Path) -> Start | None:
    """Goes on with the unfinished run in the folder. None if it is to be left."""
    continued, asked = _continued(record, earlier), str(settings.training.resume_from_checkpoint).lower()
    conflicts = _conflicts(settings, continued, earlier, last)
    causes, named = list(dict.fromkeys(conflicts + _differences(continued, earlier))), _named(settings)
    if asked == "false" or (named and not _began_alike(settings, earlier)):
        causes.append(f"--resume-from-checkpoint is {named or 'false'}, but it has got to {last.name}")
    if not causes:
        verify(last)
        return _resumed(continued, earlier, last, record.batch)
    if named and named.resolve() == last.resolve():
        return None
    if settings.options.overwrite_output_dir:
        say(f"This run will replace the unfinished one in {last.parent}: {'; '.join(causes)}.")
        return None
    applies = "" if conflicts else f"apply the changes with --resume-from-checkpoint {last}, "
    raise ValueError(
        f"{last.parent} holds an unfinished run that this one cannot resume: {'; '.join(causes)}. "
        f"Repeat its command, {applies}name another --output-dir, or add --overwrite-output-dir"
    )


def _named_start(settings: Settings, record: Record, named: Path) -> Start:
    _check_named(named)
    earlier = verify(named)
    continued = _continued(record, earlier)
    if conflicts := _conflicts(settings, continued, earlier, named):
        raise ValueError(
            f"{named} cannot be resumed with these settings: {'; '.join(conflicts)}. "
            "Give them as they were, or start a new run"
        )
    return _resumed(continued, earlier, named, record.batch)


def choose_start(settings: Settings, record: Record) -> Start:
    """The record that it returns takes over the earlier run's files, to replace them in the end."""
    output, named = Path(settings.training.output_dir), _named(settings)
    earlier, saved, start = Record.read(output), folder.checkpoints(output), None
    if earlier and not earlier.finished and saved:
        start = _own_start(settings, record, earlier, saved[-1])
    if start is None and named:
        start = _named_start(settings, record, named)
    elif start is None:
        asked = str(settings.training.resume_from_checkpoint).lower() == "true"
        start = Start(record, notes=(f"{output} has nothing to resume, so the run starts anew.",) * asked)
    if earlier:
        resumed = Path(start.checkpoint or "").resolve()
        reached = next((step_of(path.name) for path in saved if path.resolve() == resumed), -1)
        start.record.files = earlier.files
        start.record.checkpoints = [path.name for path in saved if step_of(path.name) <= reached]
        start.record.outdated = earlier.outdated + [
            path.name for path in saved if step_of(path.name) > reached
        ]
    return start
