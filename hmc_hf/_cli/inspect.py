"""Show what patch_model would do to a model, without loading its weights."""

import argparse
import warnings

from hmc_hf import FallbackWarning, patch_model, patch_report
from hmc_hf._loading import auto_class, meta_model, read_config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a hub name, a folder or a config.json")


def run(args: argparse.Namespace) -> int:
    config = read_config(args.model)
    model = meta_model(config, loader=auto_class(config))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FallbackWarning)  # the report gives the same reasons
        report = patch_report(patch_model(model))
    print(f"{type(model).__name__}, {model.num_parameters():,} parameters, as it would run on this CPU\n")
    print(report)
    if not any(row.kind in ("gate", "experts") for row in report.rows):
        print("This model has no gates or experts.")
    if getattr(config, "quantization_config", None):
        print("This checkpoint is quantized. hmc_hf.from_pretrained keeps its weights packed.")
    return 0
