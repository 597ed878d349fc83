"""The Trainer of the command: how batches are drawn and weighed, and what is logged."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from accelerate.data_loader import SeedableRandomSampler
from torch import Tensor
from torch.utils.data import SequentialSampler
from transformers.distributed.utils import is_dtensor

from hmc_hf._finetune import ranks
from hmc_hf._finetune.batches import REAL, Batches, Filled, Rows, count_targets
from hmc_hf._finetune.folder import Record
from hmc_hf._finetune.inputs import Inputs
from hmc_hf._finetune.monitor import Monitor
from hmc_hf._finetune.saving import SavingTrainer
from hmc_hf._quantized.quantizer import packed_modules
from hmc_patches.state import patch_of


class FineTuner(SavingTrainer):
    loss_is_scaled_for_ga = True
    _replicated: Sequence[Tensor] = ()

    def __init__(
        self, model: Any, args: Any, inputs: Inputs, batches: Batches, record: Record, balances: bool
    ) -> None:
        self.record, self._balances, self._order = record, balances, None
        self.inputs = inputs
        self.monitor, self._held_out = Monitor(model, args.device), torch.zeros(2, device=args.device)
        self._fuses = any(
            getattr(getattr(patch_of(m), "detail", None), "fused", False) for m in model.modules()
        )
        # Trainer refuses to checkpoint a model that was sharded as it loaded, because it could not resume it.
        only_model = args.save_only_model
        args.save_only_model = only_model or getattr(model, "is_distributed_loading_by_transformers", False)
        use_cache = getattr(model.config, "use_cache", None)
        super().__init__(
            model,
            args,
            batches.collator,
            Rows(batches.rows),
            None if batches.held_out is None else Rows(batches.held_out),
            inputs.tokenizer,
            callbacks=[self.monitor],
        )
        args.save_only_model = only_model
        if use_cache is not None:  # Trainer turns it off, and the saved model would generate without a cache
            model.config.use_cache = use_cache

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        ranks.shard_on_cpus_too(self.args)
        self.is_fsdp_enabled = ranks.wants_fsdp(self.args)
        if not any(packed_modules(self.model)):
            return
        if self.is_fsdp_enabled:  # its policy would cast the codes as if they were values
            self.accelerator.state.fsdp_plugin.mixed_precision_policy = None
        # Every process has read them, and not every backend can send 8-bit floats.
        frozen = [name for name, weight in self.model.named_parameters() if weight.element_size() == 1]
        self.model._ddp_params_and_buffers_to_ignore = frozen

    def _get_train_sampler(self, train_dataset: Any = None) -> Any:
        args, order = self.args, SequentialSampler(self.train_dataset)
        if args.train_sampling_strategy == "random":
            seed = args.seed if args.data_seed is None else args.data_seed
            order = self._order = SeedableRandomSampler(self.train_dataset, data_seed=seed)
        return order if args.dataloader_drop_last else self._filled(order, args.train_batch_size)

    def _get_eval_sampler(self, eval_dataset: Any) -> Any:
        return self._filled(SequentialSampler(eval_dataset), self.args.eval_batch_size)

    def _filled(self, order: Any, batch_size: int) -> Filled:
        return Filled(order, batch_size * self.args.world_size)

    def _run_epoch(self, **kwargs: Any) -> None:
        if self.state.global_step >= self.state.max_steps:  # it was stopped after its last checkpoint
            self.control.should_training_stop = True
            return
        if self._order is not None:
            self._order.set_epoch(kwargs["epoch"])
        super()._run_epoch(**kwargs)

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        """An epoch's evaluation comes before its last step's checkpoint, so a resumed run has had it."""
        state, control = self.state, self.control
        if self.args.eval_strategy == "epoch" and state.epoch >= self.args.eval_delay:
            ends = control.should_training_stop or float(state.epoch).is_integer()
            done = any(
                "eval_loss" in entry and entry["step"] == state.global_step
                for entry in state.log_history[-2:]
            )
            control.should_evaluate = ends and not done
        super()._maybe_log_save_evaluate(*args, **kwargs)

    def _sync_replicated_trainable_parameters(self, model: Any) -> None:
        """For the adapters that FSDP does not know. Trainer would send their gradients one by one."""
        self._replicated = [w for w in model.parameters() if w.requires_grad and not is_dtensor(w)]
        for weight in self._replicated:
            torch.distributed.broadcast(weight.data, src=0)

    def training_step(self, *args: Any) -> Tensor:
        loss = super().training_step(*args)
        if self.accelerator.sync_gradients:
            ranks.average_gradients(self._replicated)
        return loss

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: torch.device) -> Tensor:
        return ranks.combined(sum(map(count_targets, batch_samples), torch.tensor(0))).to(device)

    def compute_loss(
        self, model: Any, inputs: dict[str, Any], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Tensor:
        """The batch's own mean loss, times its share of the step's targets.

        Passing the count to the model would leave the balancing loss unscaled, so that it grew with the
        number of processes and of accumulated batches.
        """
        share, inputs = count_targets(inputs) / num_items_in_batch.clamp(min=1), dict(inputs, use_cache=False)
        if self._balances:
            inputs["output_router_logits"] = True
        mask = self.monitor.mask = inputs.pop(REAL)
        try:
            loss, outputs = super().compute_loss(model, inputs, return_outputs=True)
        finally:
            self.monitor.mask = None
        parts = {name: outputs.get(name) for name in ("aux_loss", "indexer_loss")}
        self.monitor.add(mask, {name: share * part for name, part in parts.items() if torch.is_tensor(part)})
        return loss * share * self.args.world_size  # the processes' gradients are averaged

    def prediction_step(self, model: Any, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        inputs = self._prepare_inputs(inputs)
        count, call = count_targets(inputs), {name: value for name, value in inputs.items() if name != REAL}
        if self._fuses:
            call["skip_logits"] = True
        if self._balances:
            call["output_router_logits"] = False
        with torch.no_grad(), self.compute_loss_context_manager():
            self._held_out += torch.stack((model(**call, use_cache=False).loss.float() * count, count))
        return None, None, None

    def evaluation_loop(self, *args: Any, metric_key_prefix: str = "eval", **kwargs: Any) -> Any:
        """The loss is the mean over all targets, so it does not depend on how they fall into batches."""
        self._held_out.zero_()
        # A data loader draws a seed, which would change later dropout.
        with torch.random.fork_rng(devices=[]):
            output = super().evaluation_loop(*args, metric_key_prefix=metric_key_prefix, **kwargs)
        total, count = ranks.combined(self._held_out).tolist()
        output.metrics[f"{metric_key_prefix}_loss"] = total / count if count else math.nan
        return output

    def log(self, logs: dict[str, float], *args: Any) -> None:
        if "loss" in logs:
            logs = logs | self.monitor.figures()
            if "expert_load" not in logs and not self.state.log_history:
                ranks.say("There is no expert load to log: no block of this model is given expert ids.")
        super().log(logs, *args)
