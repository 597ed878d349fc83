"""`--router-bias-update-rate`."""

from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from hmc_hf._finetune.monitor import Monitor
from hmc_hf._routing import biases
from hmc_hf._routing.balancing import RouterBiasCallback
from hmc_patches.routing.calls import ModelCall

#: In a checkpoint. Loading the model in 16 bits may round the biases among its weights.
BIASES = "router_biases.safetensors"


class Balancer(RouterBiasCallback):
    def __init__(self, model: nn.Module, update_rate: float, monitor: Monitor) -> None:
        super().__init__(model, update_rate)
        self._monitor = monitor

    def _real_tokens(self, call: ModelCall) -> Tensor | None:
        """Packed rows have no attention mask, and the rows that fill a last batch are not in one."""
        return self._monitor.mask

    def save(self, folder: Path, writes: bool) -> None:
        """Every process takes part in gathering them."""
        found = {str(n): biases.whole(x) for n, x in enumerate(biases.biases_of(self._model).values())}
        if writes:
            save_file(found, folder / BIASES)

    @torch.no_grad()
    def restore(self, folder: Path) -> None:
        if (folder / BIASES).exists():  # or the flag is new to this run
            saved = load_file(folder / BIASES)
            for number, bias in enumerate(biases.biases_of(self._model).values()):
                bias.copy_(biases.like(bias, saved[str(number)]))
