"""A Trainer that takes a checkpoint's state, and the new run's settings."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import Trainer
from transformers.trainer import OPTIMIZER_NAME

from hmc_hf._finetune import optimizer_state
from hmc_hf._finetune.balancer import Balancer
from hmc_hf._finetune.monitor import Monitor
from hmc_hf._finetune.ranks import on_each, say
from hmc_hf._finetune.record import RECORD
from hmc_hf._finetune.resume import Start
from hmc_patches.compat.fsdp import is_fsdp


class ResumingTrainer(Trainer):
    start: Start
    monitor: Monitor
    balancer: Balancer | None

    def _is_sharded(self) -> bool:
        return self.is_fsdp_enabled or self.is_distributed_loading_by_transformers

    def _unwrapped(self) -> Any:
        model = self.accelerator.unwrap_model(self.model, keep_torch_compile=False)
        for module in filter(is_fsdp, model.modules()):  # evaluating leaves some weights gathered
            module.reshard()
        return model

    def _init_training_state(self, max_steps: int, *args: Any) -> tuple[int, int]:
        """Trainer would keep the checkpoint's intervals of logging, evaluating and saving."""
        place = super()._init_training_state(max_steps, *args)
        state, checkpoint = self.state, self.start.checkpoint
        state.compute_steps(self.args, max_steps)
        state.train_batch_size = self.args.train_batch_size
        if state.global_step > max_steps:
            flag = "--max-steps" if self.args.max_steps > 0 else "--num-train-epochs"
            raise ValueError(f"{checkpoint} is past the {max_steps} steps of this run: raise {flag}")
        if checkpoint and state.best_metric is not None:
            self._find_best(Path(checkpoint))
        return place

    def _find_best(self, checkpoint: Path) -> None:
        """It lies beside the one that is resumed, unless that one's run was itself resumed from elsewhere."""
        state = self.state
        places = (checkpoint.with_name(f"checkpoint-{state.best_global_step}"), state.best_model_checkpoint)
        best = next((str(path) for path in places if path and Path(path, RECORD).is_file()), None)
        lost = best is None and self.args.load_best_model_at_end
        if lost or self.start.forgets_best:
            cause = f"checkpoint-{state.best_global_step} is gone" if lost else "the evaluation has changed"
            say(f"The search for the best checkpoint starts again, since {cause}.")
            best = state.best_metric = state.best_global_step = None
        state.best_model_checkpoint = best

    def _load_optimizer_and_scheduler(self, checkpoint: str) -> None:
        rank = f"rank{self.args.process_index}-of-{self.args.world_size}-" if self._is_sharded() else ""
        parts = (self._unwrapped(), self.optimizer, self.lr_scheduler)
        on_each(lambda: optimizer_state.load(*parts, Path(checkpoint), rank + OPTIMIZER_NAME))
        self.monitor.restore(Path(checkpoint), self.state.log_history)
        if self.balancer:
            self.balancer.restore(Path(checkpoint))

    def _load_rng_state(self, checkpoint: str) -> None:
        """numpy 1 and 2 pickle an array under different names, and Trainer allows only that of its own."""
        if "seed" in self.start.changed:
            return
        rebuild: Any = np.empty(0).__reduce__()[0]
        names = (f"numpy.{core}.multiarray._reconstruct" for core in ("core", "_core"))
        with torch.serialization.safe_globals([(rebuild, name) for name in names]):
            super()._load_rng_state(checkpoint)

    def _load_from_checkpoint(self, *args: Any) -> None:
        """The model was loaded from it. Trainer would lose the experts that are saved under other names."""
