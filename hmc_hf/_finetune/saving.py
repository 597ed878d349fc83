"""A Trainer whose checkpoints and result are whole or absent, however its model is sharded."""

import contextlib
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import peft
import torch
from peft.utils import SAFETENSORS_WEIGHTS_NAME
from transformers import GenerationConfig, PreTrainedModel
from transformers.distributed.utils import is_dtensor
from transformers.trainer import TRAINER_STATE_NAME

from hmc_hf._finetune import folder, hub, optimizer_state, plot
from hmc_hf._finetune.adapter_names import make_loadable
from hmc_hf._finetune.inputs import Inputs
from hmc_hf._finetune.ranks import all_reduce, on_each, on_first, say
from hmc_hf._finetune.record import PLOT, RECORD, verify
from hmc_hf._finetune.resuming_trainer import ResumingTrainer
from hmc_hf._publish import SHARDED_WEIGHTS, Stage, explained
from hmc_hf._unloaded import Unloaded
from hmc_hf._versions import problem
from hmc_patches.quantized.key_mappings import keep_names

_WEIGHTS = "*model*.safetensors*"


def _gathered(model: PreTrainedModel, keeps: bool) -> dict[str, Any]:
    """A weight at a time, into the host memory of the process that keeps them. Tied weights stay tied."""
    state, whole = model.state_dict(keep_vars=True), {}
    for weight in state.values():
        if id(weight) not in whole:
            values = weight.detach().full_tensor() if is_dtensor(weight) else weight.detach()
            whole[id(weight)] = values.cpu() if keeps else None
    return {name: whole[id(weight)] for name, weight in state.items()}


def _save_alone(model: PreTrainedModel, output_dir: Path, state: dict[str, Any] | None) -> None:
    """If it saw how the model is sharded, transformers would gather it again, and untie its weights."""
    model.generation_config = GenerationConfig()  # it refuses many published ones, and the file is replaced
    sharding = vars(model.config).pop("distributed_config", None)
    try:
        model.save_pretrained(output_dir, state_dict=state)
    finally:
        if sharding is not None:
            model.config.distributed_config = sharding


class SavingTrainer(ResumingTrainer):
    """
    Attributes:
        unloaded: What a saved model must get from the base's files.
    """

    inputs: Inputs
    unloaded: Unloaded
    #: The steps after which the weights were last saved, and last gave a finite loss and gradient.
    _saved_step = _tried_step = -1

    def _retention(self) -> tuple[int | None, str | None]:
        return self.args.save_total_limit, self.state.best_model_checkpoint

    def mark_weights_finite(self) -> None:
        """They have given a finite loss and gradient. Only now may their checkpoint push out an older one."""
        if self._saved_step == self.state.global_step == self._tried_step + 1 and self.args.save_total_limit:
            on_first(lambda: folder.rotate(Path(self.args.output_dir), self.start.record, *self._retention()))
        self._tried_step = self.state.global_step

    def diverged(self, what: str, step: int) -> ValueError:
        names = on_first(lambda: self.start.record.checkpoints)
        saved, resumed = [Path(self.args.output_dir, name) for name in names], self.start.checkpoint
        if resumed and Path(resumed).resolve() not in map(Path.resolve, saved) and Path(resumed).exists():
            saved.insert(0, Path(resumed))
        told = [f"{what} at step {step}, so the run has stopped."]
        if saved and self._tried_step < self._saved_step:
            told.append(f"{saved.pop()} has the weights that gave it.")
        told.append(f"The last good checkpoint is {saved[-1]}." if saved else "It has no good checkpoint.")
        return ValueError(f"{' '.join(told)} Try a lower --learning-rate, and another dtype than float16")

    def _check_weights(self) -> None:
        """The step before a save has not been tried by a loss."""
        weights = (weight.detach() for weight in self._unwrapped().parameters() if weight.requires_grad)
        parts = (weight.to_local() if is_dtensor(weight) else weight for weight in weights)
        ends = [torch.stack(torch.aminmax(part)).float() for part in parts if part.numel()]
        if all_reduce(torch.tensor(int(bool(ends) and not torch.cat(ends).isfinite().all()))):
            raise self.diverged("weights are no longer finite", self.state.global_step)

    @contextlib.contextmanager
    def _staging(self, name: str) -> Iterator[tuple[Any, Path, Callable[[Callable[[], object]], None]]]:
        """The first process's stage, the place of `name` in it, and a way to write there.

        If a write fails in one process, all hear of it.
        """
        self._check_weights()
        self.monitor.gather()
        stages: list[Stage] = []
        with contextlib.ExitStack() as stack:

            def begin() -> Path:
                stages.append(stack.enter_context(Stage(Path(self.args.output_dir))))
                (stages[0].path / name).mkdir(exist_ok=True)
                return stages[0].path

            root, adapts = on_first(begin), isinstance(self._unwrapped(), peft.PeftModel)
            weights = SAFETENSORS_WEIGHTS_NAME if adapts else SHARDED_WEIGHTS

            def write(work: Callable[[], object]) -> None:
                on_each(lambda: explained(root, Path(self.args.output_dir), str(Path(name, weights)))(work)())

            yield stages[0] if stages else None, root / name, write

    def save_model(self, output_dir: Path) -> None:
        """Always as an ordinary model or adapter. Every process takes part in gathering it."""
        first = self.args.should_save
        if not (first or self._is_sharded()):
            return
        model = self._unwrapped()
        if isinstance(model, peft.PeftModel):
            model.save_pretrained(output_dir, is_main_process=first)
            if first:
                make_loadable(model.get_base_model(), output_dir)
        else:
            state = _gathered(model, first) if self._is_sharded() else None
            if first:
                keep_names(model, self.unloaded.published)
                _save_alone(model, output_dir, state)
                self.unloaded.carry_over(output_dir)
        if first:
            self.inputs.save(output_dir)

    def _save_checkpoint(self, model: PreTrainedModel, trial: object) -> None:
        args, state = self.args, self.state
        target = Path(args.output_dir, f"checkpoint-{state.global_step}")
        if state.best_global_step == state.global_step:
            state.best_model_checkpoint = str(target)
        self.store_flos()
        with self._staging(target.name) as (stage, staged, write):

            def publish() -> None:
                state.save_to_json(staged / TRAINER_STATE_NAME)
                self.monitor.save_load(staged)
                self.monitor.save_progress(staged)
                folder.publish_checkpoint(stage, target.name, self.start.record)

            write(lambda: self.save_model(staged))
            if not args.save_only_model:
                parts = (self._unwrapped(), self.optimizer, self.lr_scheduler)
                write(lambda: optimizer_state.save(*parts, staged, args.should_save))
                write(lambda: (self._save_scaler(staged), self._save_rng_state(staged)))
                if balancer := self.balancer:
                    write(lambda: balancer.save(staged, args.should_save))
            write(publish if stage else lambda: None)
        self._saved_step = state.global_step
        if args.push_to_hub:
            on_first(lambda: hub.push_checkpoint(args, self.hub_model_id, target))

    def _prepare_for_training(self, *args: Any) -> Any:
        prepared = super()._prepare_for_training(*args)
        self._saved_step = self.state.global_step if self.start.checkpoint else -1
        on_first(lambda: folder.begin(Path(self.args.output_dir), self.start.record))
        return prepared

    def _load_best_model(self) -> None:
        """`finish` copies its files instead."""

    def _get_output_dir(self, trial: object) -> str:
        """Where Trainer looks, in the end, for checkpoints to delete. There are none in a file."""
        return str(Path(self.args.output_dir, RECORD))

    def _take_best(self, best: Path, staged: Path) -> None:
        say(f"The weights are those of {best}, which was the best.")
        verify(best)
        for path in staged.glob(_WEIGHTS):
            path.unlink()
        for path in best.glob(_WEIGHTS):
            shutil.copyfile(path, staged / path.name)
        self.unloaded.carry_over(staged)  # format 1 lacks them

    def _write_model_card(self, staged: Path) -> None:
        output, self.args.output_dir = self.args.output_dir, str(staged)
        try:
            self.create_model_card(model_name=self.hub_model_id.rpartition("/")[2])
        finally:
            self.args.output_dir = output

    def finish(self) -> None:
        getattr(self.optimizer, "eval", lambda: None)()  # a schedule-free one then puts in its averages
        with self._staging("") as (stage, staged, write):

            def publish() -> None:
                if best := self.args.load_best_model_at_end and self.state.best_model_checkpoint:
                    self._take_best(Path(best), staged)
                self.state.save_to_json(staged / TRAINER_STATE_NAME)
                self.monitor.save_load(staged)
                if lack := problem("matplotlib"):
                    say(f"{PLOT} is skipped, since it {lack}")
                else:
                    plot.draw(self.state.log_history, self.monitor.load, staged / PLOT)
                if self.args.push_to_hub:
                    self._write_model_card(staged)
                folder.publish_result(stage, self.start.record, *self._retention())

            write(lambda: self.save_model(staged))
            write(publish if stage else lambda: None)
        if self.args.push_to_hub:
            on_first(lambda: hub.push_result(self.args, self.hub_model_id))
