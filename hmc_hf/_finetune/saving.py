"""A Trainer whose checkpoints are whole or absent, and resume exactly, however its model is sharded."""

import shutil
from pathlib import Path
from typing import Any

import numpy as np
import peft
import torch
from transformers import Trainer
from transformers.distributed.utils import is_dtensor
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME, TRAINER_STATE_NAME

from hmc_hf._finetune import folder, plot
from hmc_hf._finetune.adapter_names import make_loadable
from hmc_hf._finetune.inputs import Inputs
from hmc_hf._finetune.monitor import Monitor
from hmc_hf._finetune.ranks import on_first, say
from hmc_hf._versions import problem
from hmc_patches.sharded import is_fsdp

_WEIGHTS = "*model*.safetensors*"


def _placed_like(weight: Any, value: Any) -> Any:
    """A sharded weight's moments are saved as this process's parts of them."""
    if not (is_dtensor(weight) and torch.is_tensor(value) and value.shape == weight.to_local().shape):
        return value
    return type(weight).from_local(
        value.to(weight.device),
        weight.device_mesh,
        weight.placements,
        shape=weight.shape,
        stride=weight.stride(),
    )


def _gathered(model: Any, keeps: bool) -> dict[str, Any]:
    """A weight at a time, into the host memory of the process that keeps them. Tied weights stay tied."""
    state, whole = model.state_dict(keep_vars=True), {}
    for weight in state.values():
        if id(weight) not in whole:
            values = weight.detach().full_tensor() if is_dtensor(weight) else weight.detach()
            whole[id(weight)] = values.cpu() if keeps else None
    return {name: whole[id(weight)] for name, weight in state.items()}


def _save_alone(model: Any, output_dir: Any, state: dict[str, Any] | None) -> None:
    """If it saw how the model is sharded, transformers would gather it again, and untie its weights."""
    sharding = vars(model.config).pop("distributed_config", None)
    try:
        model.save_pretrained(output_dir, state_dict=state)
    finally:
        if sharding is not None:
            model.config.distributed_config = sharding


class SavingTrainer(Trainer):
    record: folder.Record
    monitor: Monitor
    inputs: Inputs

    def _stage(self) -> Path:
        return on_first(lambda: folder.stage(Path(self.args.output_dir)))

    def _is_sharded(self) -> bool:
        return self.is_fsdp_enabled or self.is_distributed_loading_by_transformers

    def _optimizer_file(self) -> str:
        rank = f"rank{self.args.process_index}-of-{self.args.world_size}-"
        return rank + OPTIMIZER_NAME if self._is_sharded() else OPTIMIZER_NAME

    def save_model(self, output_dir: Any = None, _internal_call: bool = False) -> None:
        """Always as an ordinary model or adapter. Every process takes part in gathering it."""
        output_dir, first = output_dir or self.args.output_dir, self.args.should_save
        if not (first or self._is_sharded()):
            return
        model = self.accelerator.unwrap_model(self.model, keep_torch_compile=False)
        for module in model.modules():
            if is_fsdp(module):  # evaluating leaves some weights gathered
                module.reshard()
        if isinstance(model, peft.PeftModel):
            model.save_pretrained(output_dir, is_main_process=first)
            if first:
                make_loadable(model.get_base_model(), Path(output_dir))
        else:
            state = _gathered(model, first) if self._is_sharded() else None
            if first:
                _save_alone(model, output_dir, state)
        if first:
            self.inputs.save(Path(output_dir), model)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        state, staged = self.state, self._stage()
        target = Path(self.args.output_dir, f"checkpoint-{state.global_step}")
        best = target.with_name(f"checkpoint-{state.best_global_step}")
        if best == target or best.is_dir():
            state.best_model_checkpoint = str(best)
        self.store_flos()
        self.monitor.gather()
        self.save_model(staged)
        if not self.args.save_only_model:
            self._save_optimizer_and_scheduler(staged)
            self._save_scaler(staged)
            self._save_rng_state(staged)
        self.accelerator.wait_for_everyone()

        def publish() -> None:
            state.save_to_json(staged / TRAINER_STATE_NAME)
            self.monitor.save(staged)
            limit = self.args.save_total_limit
            folder.publish_checkpoint(staged, target, self.record, limit, state.best_model_checkpoint)

        on_first(publish)
        if self.args.push_to_hub:
            self._push_from_checkpoint(str(target))

    def _save_optimizer_and_scheduler(self, output_dir: Path) -> None:
        if self.args.should_save or self._is_sharded():
            saved = self.optimizer.state_dict()
            saved["state"] = {
                index: {
                    key: value.to_local() if is_dtensor(value) else value for key, value in moments.items()
                }
                for index, moments in saved["state"].items()
            }
            torch.save(saved, output_dir / self._optimizer_file())
        if self.args.should_save:
            torch.save(self.lr_scheduler.state_dict(), output_dir / SCHEDULER_NAME)

    def _load_optimizer_and_scheduler(self, checkpoint: str) -> None:
        if not (path := Path(checkpoint, self._optimizer_file())).is_file():
            raise FileNotFoundError(
                f"{checkpoint} has no {path.name}: resume with the processes and sharding that saved it"
            )
        saved = torch.load(path, map_location="cpu", weights_only=True)
        weights = [weight for group in self.optimizer.param_groups for weight in group["params"]]
        saved["state"] = {
            index: {key: _placed_like(weights[index], value) for key, value in moments.items()}
            for index, moments in saved["state"].items()
        }
        self.optimizer.load_state_dict(saved)
        self.lr_scheduler.load_state_dict(torch.load(Path(checkpoint, SCHEDULER_NAME), weights_only=True))
        self.monitor.restore(Path(checkpoint))

    def _load_rng_state(self, checkpoint: str) -> None:
        """numpy 1 and 2 pickle an array under different names, and Trainer allows only that of its own."""
        rebuild: Any = np.empty(0).__reduce__()[0]
        names = (f"numpy.{core}.multiarray._reconstruct" for core in ("core", "_core"))
        with torch.serialization.safe_globals([(rebuild, name) for name in names]):
            super()._load_rng_state(checkpoint)

    def _load_from_checkpoint(self, *args: Any) -> None:
        """The model was loaded from it. Trainer would lose the experts that are saved under other names."""

    def _load_best_model(self) -> None:
        """`finish` copies its files instead."""

    def _finalize_training(self, *args: Any) -> Any:
        """Under a limit of one, Trainer would delete the last checkpoint before the result is safe."""
        limit, self.args.save_total_limit = self.args.save_total_limit, None
        try:
            return super()._finalize_training(*args)
        finally:
            self.args.save_total_limit = limit

    def finish(self) -> None:
        staged, best = self._stage(), self.args.load_best_model_at_end and self.state.best_model_checkpoint
        self.monitor.gather()
        self.save_model(staged)
        self.accelerator.wait_for_everyone()

        def publish() -> None:
            if best:
                say(f"The weights are those of {best}, which was the best.")
                for path in staged.glob(_WEIGHTS):
                    shutil.copyfile(Path(best, path.name), path)
            self.state.save_to_json(staged / TRAINER_STATE_NAME)
            self.monitor.save(staged)
            if lack := problem("matplotlib"):
                say(f"{folder.PLOT} is skipped, since it {lack}")
            else:
                plot.draw(self.state.log_history, self.monitor.load, staged / folder.PLOT)
            folder.finish(staged, self.record)

        on_first(publish)
        if self.args.push_to_hub:
            self.push_to_hub(revision=self.args.hub_revision)
