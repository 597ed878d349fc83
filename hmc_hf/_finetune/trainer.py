"""The Trainer of the command: how batches are drawn and weighed, and what is logged."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import torch
from accelerate.data_loader import SeedableRandomSampler
from torch import Tensor, nn
from torch.utils.data import Sampler, SequentialSampler
from transformers import PreTrainedModel
from transformers.distributed.utils import is_dtensor

from hmc_hf._finetune import ranks
from hmc_hf._finetune.balancer import Balancer
from hmc_hf._finetune.batches import REAL, Batches, FilledSampler, RowDataset, count_targets
from hmc_hf._finetune.inputs import Inputs
from hmc_hf._finetune.loss import Loss
from hmc_hf._finetune.monitor import Monitor
from hmc_hf._finetune.options import Settings
from hmc_hf._finetune.preemption import PreemptedError, Preemption
from hmc_hf._finetune.resume import Start
from hmc_hf._finetune.saving import SavingTrainer
from hmc_hf._finetune.trainer_flags import OPTIMIZER, SCHEDULER, naming_flags
from hmc_hf._on_disk.model_class import on_disk
from hmc_hf._quantized.quantizer import quantized_modules
from hmc_hf._unloaded import Unloaded
from hmc_patches.compat.trainer import hide_from_ddp
from hmc_patches.core.state import patch_of

_SUMMARY = ("train_loss", "train_runtime", "train_samples_per_second", "train_steps_per_second")


class FineTuner(SavingTrainer):
    loss_is_scaled_for_ga = True
    _replicated: Sequence[Tensor] = ()

    def __init__(
        self,
        model: PreTrainedModel,
        settings: Settings,
        start: Start,
        inputs: Inputs,
        batches: Batches,
        loss: Loss,
        unloaded: Unloaded,
    ) -> None:
        args, self._given = settings.training, settings.given
        self.start, self.inputs, self.unloaded, self._loss, self._order = start, inputs, unloaded, loss, None
        self.monitor, self._held_out = Monitor(model, args.device), torch.zeros(2, device=args.device)
        rate = settings.options.router_bias_update_rate
        self.balancer = Balancer(model, rate, self.monitor) if rate else None
        self._preemption = Preemption() if args.enable_jit_checkpoint else None
        self._fuses = any(
            getattr(getattr(patch_of(m), "detail", None), "fused", False) for m in model.modules()
        )
        args.eval_on_start &= start.checkpoint is None  # or the log would have it twice
        # Trainer refuses to checkpoint a model that was sharded as it loaded, because it could not resume it.
        only_model, args.enable_jit_checkpoint = args.save_only_model, False
        args.save_only_model = only_model or getattr(model, "is_distributed_loading_by_transformers", False)
        use_cache = getattr(model.config, "use_cache", None)
        with naming_flags(self._given, "report_to", "push_to_hub", "torch_compile_backend", "fsdp_config"):
            super().__init__(
                model,
                args,
                batches.collator,
                RowDataset(batches.rows),
                None if batches.held_out is None else RowDataset(batches.held_out),
                inputs.tokenizer,
                callbacks=list(filter(None, (self.monitor, self.balancer, self._preemption))),
            )
        args.save_only_model = only_model
        if use_cache is not None:  # Trainer turns it off, and the saved model would generate without a cache
            model.config.use_cache = use_cache

    def run(self) -> None:
        with self._preemption.listening() if self._preemption else contextlib.nullcontext():
            self.train(self.start.checkpoint)
            self.finish()

    def create_optimizer(self, *args: Any) -> torch.optim.Optimizer:
        with naming_flags(self._given, *OPTIMIZER):
            return super().create_optimizer(*args)

    def create_scheduler(self, *args: Any, **kwargs: Any) -> Any:
        with naming_flags(self._given, *SCHEDULER):
            return super().create_scheduler(*args, **kwargs)

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        ranks.shard_on_cpus_too(self.args)
        self.is_fsdp_enabled = ranks.wants_fsdp(self.args)
        if not ((absent := on_disk(self.model)) or any(quantized_modules(self.model))):
            return
        if self.is_fsdp_enabled:  # its policy would cast the codes as if they were values
            self.accelerator.state.fsdp_plugin.mixed_precision_policy = None
        # Every process has read them, and not every backend can send 8-bit floats.
        frozen = [name for name, weight in self.model.named_parameters() if weight.element_size() == 1]
        hide_from_ddp(self.model, [*frozen, *absent])

    def _get_train_sampler(self, train_dataset: RowDataset | None = None) -> Sampler[int]:
        args, order = self.args, SequentialSampler(self.train_dataset)
        if args.train_sampling_strategy == "random":
            seed = args.seed if args.data_seed is None else args.data_seed
            order = self._order = SeedableRandomSampler(self.train_dataset, data_seed=seed)
        return order if args.dataloader_drop_last else self._filled(order, args.train_batch_size)

    def _get_eval_sampler(self, eval_dataset: RowDataset) -> Sampler[int]:
        return self._filled(SequentialSampler(eval_dataset), self.args.eval_batch_size)

    def _filled(self, order: Any, batch_size: int) -> FilledSampler:
        return FilledSampler(order, batch_size * self.args.world_size)

    def _run_epoch(self, **kwargs: Any) -> None:
        if self.state.global_step >= self.state.max_steps:  # it was stopped after its last checkpoint
            self.control.should_training_stop = True
            return
        if self._order is not None:
            self._order.set_epoch(kwargs["epoch"])
        super()._run_epoch(**kwargs)

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        """An epoch's log entry and evaluation come before its last checkpoint, which must have them."""
        state, control = self.state, self.control
        ends = control.should_training_stop or float(state.epoch).is_integer()
        control.should_log |= ends and self.args.logging_strategy == "epoch"
        if self.args.eval_strategy == "epoch" and state.epoch >= self.args.eval_delay:
            done = any(
                "eval_loss" in entry and entry["step"] == state.global_step
                for entry in state.log_history[-2:]
            )
            control.should_evaluate = ends and not done
        super()._maybe_log_save_evaluate(*args, **kwargs)
        if self._preemption and self._preemption.is_due and state.global_step < state.max_steps:
            name = f"checkpoint-{state.global_step}"
            if name not in ranks.on_first(lambda: self.start.record.checkpoints):
                self._save_checkpoint(self.model, None)
            raise PreemptedError(f"SIGTERM stopped the run, and {name} has it. The same command resumes it.")

    def _sync_replicated_trainable_parameters(self, model: nn.Module) -> None:
        """For the adapters that FSDP does not know. Trainer would send their gradients one by one."""
        self._replicated = [w for w in model.parameters() if w.requires_grad and not is_dtensor(w)]
        for weight in self._replicated:
            torch.distributed.broadcast(weight.data, src=0)

    def training_step(self, *args: Any) -> Tensor:
        loss = super().training_step(*args)
        if self.accelerator.sync_gradients:
            ranks.average_gradients(self._replicated)
        return loss

    def _get_num_items_in_batch(self, batch_samples: list[dict[str, Tensor]], device: torch.device) -> Tensor:
        return ranks.all_reduce(sum(map(count_targets, batch_samples), torch.tensor(0))).to(device)

    def compute_loss(
        self,
        model: nn.Module,
        inputs: dict[str, Tensor],
        return_outputs: bool = False,
        num_items_in_batch: Any = None,
    ) -> Tensor:
        """The batch's own mean loss, times its share of the step's targets.

        Passing the count to the model would leave the balancing loss unscaled, so that it grew with the
        number of processes and of accumulated batches.
        """
        share = count_targets(inputs) / num_items_in_batch.clamp(min=1)
        self.monitor.mask = inputs[REAL]
        try:
            parts = {name: share * part for name, part in self._loss(model, inputs, trains=True).items()}
        finally:
            self.monitor.mask = None
        self.monitor.add(inputs[REAL], parts)
        return parts["loss"] * self.args.world_size  # the processes' gradients are averaged

    def _track_num_input_tokens(self, inputs: dict[str, Tensor]) -> None:
        super()._track_num_input_tokens({"input_ids": inputs["input_ids"], "attention_mask": inputs[REAL]})

    def _get_grad_norm(self, model: nn.Module, grad_norm: Tensor | None = None) -> Tensor:
        """The last moment before the optimizer's step. A float16 scaler skips an overflow by itself."""
        norm, step = super()._get_grad_norm(model, grad_norm), self.state.global_step + 1
        if not math.isfinite(loss := self.monitor.close_step()):
            raise self.diverged(f"the loss is {loss}", step)
        if self.accelerator.scaler is None and not math.isfinite(size := norm.item()):
            raise self.diverged(f"the gradient's norm is {size}", step)
        self.mark_weights_finite()
        return norm

    def prediction_step(self, model: nn.Module, inputs: dict[str, Tensor], *args: Any, **kwargs: Any) -> Any:
        inputs = self._prepare_inputs(inputs)
        count, options = count_targets(inputs), {"skip_logits": True} if self._fuses else {}
        with torch.no_grad(), self.compute_loss_context_manager():
            loss = self._loss(model, inputs, trains=False, **options)["loss"]
        self._held_out += torch.stack((loss.float() * count, count))
        return None, None, None

    def evaluation_loop(self, *args: Any, metric_key_prefix: str = "eval", **kwargs: Any) -> Any:
        """The loss is the mean over all targets, so it does not depend on how they fall into batches."""
        self._held_out.zero_()
        # A data loader draws a seed, which would change later dropout.
        with torch.random.fork_rng(devices=[]):
            output = super().evaluation_loop(*args, metric_key_prefix=metric_key_prefix, **kwargs)
        total, count = ranks.all_reduce(self._held_out).tolist()
        if not math.isfinite(total):
            raise self.diverged(f"the held-out loss is {total}", self.state.global_step)
        output.metrics[f"{metric_key_prefix}_loss"] = total / count
        return output

    def log(self, logs: dict[str, float], *args: Any) -> None:
        if "loss" in logs:
            logs = logs | self.monitor.figures()
            if "expert_load" not in logs and not self.state.log_history:
                ranks.say("There is no expert load to log: no block of this model is given expert ids.")
        elif "train_loss" in logs:  # Trainer's figures start at the last resume
            rows = len(self.train_dataset) * (self.state.epoch or 0) / max(1, self.state.global_step)
            logs = {name: logs[name] for name in logs if name not in _SUMMARY} | self.monitor.summary(rows)
        super().log(logs, *args)
