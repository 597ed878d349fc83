"""Loads the model, patches it, and chooses what trains."""

from pathlib import Path
from typing import Any

import peft
import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.distributed import DistributedConfig

from hmc_hf import patch_model, quantize_model
from hmc_hf._finetune.options import Options, Settings
from hmc_hf._finetune.ranks import on_first, read_weights_everywhere, say, wants_fsdp
from hmc_hf._from_pretrained import load_unpatched, with_adapter
from hmc_hf._named import Named
from hmc_hf._on_disk import choice
from hmc_hf._quantized.quantizer import quantized_modules
from hmc_patches.compat.fsdp import is_fsdp
from hmc_patches.core.sharded import gathered
from hmc_patches.core.swap import stock_class
from hmc_patches.core.weights import unquantized_class
from hmc_patches.modules import expert_parallel, experts, precision
from hmc_patches.modules.sparse import is_indexer
from hmc_patches.quantized.targets import read_by_parents


def _placement(settings: Settings) -> dict[str, Any]:
    training, group = settings.training, settings.options.expert_parallel
    if group == 1:
        return (
            {} if training.device.type == "cpu" or wants_fsdp(training) else {"device_map": training.device}
        )
    if wants_fsdp(training):
        raise ValueError("--expert-parallel shards the other weights itself: launch it with a DDP config")
    sizes = {"fsdp_size": training.world_size, "ep_size": group}
    return {
        "distributed_config": DistributedConfig(**sizes, ep_implementation=expert_parallel.IMPLEMENTATION)
    }


def _short_names(chosen: list[str], every: list[str]) -> list[str]:
    """Ends of the chosen names that fit no other. A single part could be taken for that of an expert."""
    others = set(every) - set(chosen)
    ends: set[str] = set()
    for name in chosen:
        if not any(f".{name}".endswith(f".{end}") for end in ends):
            parts = name.split(".")
            tails = (".".join(parts[-size:]) for size in range(2, len(parts)))
            ends.add(next((t for t in tails if not any(o.endswith(f".{t}") for o in others)), name))
    return sorted(ends)


def _usual_targets(model: PreTrainedModel) -> tuple[list[str], list[str]]:
    """The language model's linear layers and expert stacks, apart from gates, heads and indexers."""
    model = gathered(model)
    kept, exposed = precision.high_precision(model, ()), read_by_parents(model)
    modules = dict(model.named_modules())
    decoder = {id(module) for module in model.get_decoder().modules()}
    linears, stacks = [], []
    for name, module in modules.items():
        if name in kept or id(module) not in decoder:
            continue
        if nn.Linear in (stock_class(module), unquantized_class(module)) and f"{name}.weight" not in exposed:
            linears.append(name)
        elif experts.recognises(module):
            own = module.named_parameters(name, recurse=False, remove_duplicate=False)
            stacks += [key for key, weight in own if key.endswith("_proj") and weight.ndim > 2]
    return _short_names(linears, list(modules)), _short_names(stacks, list(dict(model.named_parameters())))


def add_adapters(model: PreTrainedModel, options: Options) -> tuple[Any, list[str]]:
    """The PEFT model, and its targets."""
    asked = (options.lora_target_modules, options.lora_target_parameters)
    modules, stacks = (
        usual if names is None else [] if names == ["none"] else names
        for names, usual in zip(asked, _usual_targets(model), strict=True)
    )
    known = [f".{name}" for name, _ in (*model.named_modules(), *model.named_parameters())]
    for name in (*modules, *stacks):
        if not any(other.endswith(f".{name}") for other in known):
            usual = ", ".join(name for names in _usual_targets(model) for name in names)
            raise ValueError(f"this model has no {name} to adapt. The usual targets are {usual}")
    if not modules and not stacks:
        raise ValueError("there is nothing to adapt: name --lora-target-modules or --lora-target-parameters")
    indexers = {name.rpartition(".")[2] for name, module in model.named_modules() if is_indexer(module)}
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=options.lora_r,
        lora_alpha=options.lora_alpha or 2 * options.lora_r,
        target_modules=modules,
        target_parameters=stacks or None,
        modules_to_save=sorted(indexers) if options.train_indexer else None,
    )
    return peft.get_peft_model(model, config), [*modules, *stacks]


def _choose_weights(model: PreTrainedModel, options: Options) -> None:
    if any(quantized_modules(model)):
        raise ValueError(f"{options.model} is quantized, and packed weights cannot train: use --method lora")
    indexers = [module for module in model.modules() if is_indexer(module)]
    if options.method == "indexer":
        model.requires_grad_(False)
    for module in indexers:
        module.requires_grad_(options.train_indexer is not None)
    if indexers and not options.train_indexer:
        say("The indexers stay as they are, since no gradient reaches them without --train-indexer.")
    if any(weight.requires_grad and weight.element_size() < 4 for weight in model.parameters()):
        say("The weights have 16 bits, which lose small updates. --dtype float32 --bf16 keeps them.")


def _trainable_dtypes(module: nn.Module) -> set[torch.dtype]:
    """Of the weights that FSDP would keep in one group with the module's own."""
    own = {weight.dtype for weight in module.parameters(recurse=False) if weight.requires_grad}
    return own.union(*(_trainable_dtypes(child) for child in module.children() if not is_fsdp(child)))


def _check_shardable(model: nn.Module, settings: Settings) -> None:
    if settings.options.expert_parallel > 1:
        groups, way_out = list(filter(is_fsdp, model.modules())), "--dtype float32 --bf16"
    elif wants_fsdp(settings.training) and settings.training.mixed_precision == "no":
        groups, way_out = [model], "--bf16, which keeps all that trains in float32"
    else:
        return
    if any(len(_trainable_dtypes(group)) > 1 for group in groups):
        raise ValueError(
            f"this model has both float32 and 16-bit weights to train, which FSDP cannot: add {way_out}"
        )


def _max_resident(settings: Settings, name: str, config: PreTrainedConfig) -> str | None:
    options, training = settings.options, settings.training
    if options.method == "lora" and options.expert_parallel == 1 and not wants_fsdp(training):
        named = Named(name, format=options.format if options.quantize else None)
        flags = options.max_resident, named, config, options.dtype, training.device
        return on_first(lambda: choice.choose(*flags, say))
    if options.max_resident:
        raise ValueError(
            "--max-resident needs whole experts in each process: use neither FSDP nor --expert-parallel"
        )
    return None


def load(settings: Settings, config: PreTrainedConfig, checkpoint: str | None) -> Any:
    """A checkpoint's weights come through `from_pretrained`, which knows their names on disk."""
    options, lora = settings.options, settings.options.method == "lora"
    name = str(options.model if lora or checkpoint is None else checkpoint)
    name = str(Path(name).absolute()) if Path(name).exists() else name  # an adapter records it
    if (options.quantize or getattr(config, "quantization_config", None)) and wants_fsdp(settings.training):
        read_weights_everywhere(settings.training)
    model = load_unpatched(
        name,
        _max_resident(settings, name, config),
        config=config,
        dtype=options.dtype,
        trust_remote_code=False,
        **_placement(settings),
    )[0]
    if options.quantize:
        quantize_model(model, format=options.format)
    patch_model(
        model,
        fused_loss=options.fused_loss,
        mxfp8=options.mxfp8,
        activations=options.activations,
        train_indexer=options.train_indexer,
        indexer_loss_coef=options.indexer_loss_coef,
    )
    if not lora:
        _choose_weights(model, options)
        _check_shardable(model, settings)
        return model
    if checkpoint is not None:
        model = with_adapter(model, checkpoint, is_trainable=True, torch_device="cpu")
        model.active_peft_config.base_model_name_or_path = name  # it may have moved
        return model
    torch.manual_seed(settings.training.seed)  # however many numbers loading drew
    model, targets = add_adapters(model, options)
    say(f"LoRA of rank {options.lora_r} on {', '.join(targets)}.")
    if options.lora_target_parameters is None and not model.active_peft_config.target_parameters:
        say("No expert stacks were found to adapt. --lora-target-parameters names other weights.")
    return model
