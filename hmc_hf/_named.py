"""What a user named as a model: a checkpoint, or an adapter on one."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from hmc_cli.options import DTYPES, FORMATS
from hmc_hf import _file_checks
from hmc_hf._errors import CheckpointError
from hmc_hf._loading import is_adapter
from hmc_hf._quantized.files import Source
from hmc_hf._versions import require

_RECORD = "run.json"


class Named(NamedTuple):
    """
    Attributes:
        weights: The checkpoint's folder or hub name.
        format: What its weights are quantized to after loading, unless they are quantized already.
        dtype: The one that they are quantized from, if it is not the checkpoint's.
    """

    weights: str
    adapter: Source | None = None
    format: str | None = None
    dtype: str | None = None

    @property
    def own(self) -> Source:
        return self.adapter or Source(self.weights, {})

    @property
    def tokenizer(self) -> str:
        return (
            self.adapter.name if self.adapter and self.adapter.find("tokenizer_config.json") else self.weights
        )

    def quantized_to(self, format: str | None) -> "Named":
        """By a command's `--quantize`, if that was given."""
        return self._replace(format=format) if format else self


def _trained_on(adapter: Source) -> tuple[str | None, str | None]:
    """The format and the dtype that `hmc-hf finetune --quantize` gave the base."""
    record = adapter.read_json(_RECORD) or {}
    settings = record.get("settings") if "format_version" in record else None  # others use that name too
    if not isinstance(settings, dict) or not settings.get("quantize"):
        return None, None
    format, dtype = settings.get("format") or "mxfp8", settings.get("dtype")
    if format not in FORMATS:
        raise CheckpointError(
            f"the {_RECORD} of {adapter.name} has the format {format!r:.40}: upgrade hmc_hf, or correct it"
        )
    return format, dtype if dtype in DTYPES else None


def resolve(
    name: str | os.PathLike[str],
    base: str | os.PathLike[str] | None = None,
    options: Mapping[str, Any] | None = None,
) -> Named:
    """It refuses a faulty adapter before its base model takes minutes to load."""
    source = Source(name, options or {})
    if not is_adapter(source):
        if base is not None:
            raise ValueError(f"{source.name} is no adapter, so it has no base to replace: leave out the base")
        return Named(source.name)
    require(f"the adapter {source.name}", "peft")
    way_out = "name the base with --base, or base= in Python"
    if base is None:
        base = (_file_checks.read_adapter_config(source) or {}).get("base_model_name_or_path")
        if not base or not isinstance(base, str):
            raise CheckpointError(
                f"{source.name} is an adapter whose adapter_config.json names no base model: {way_out}"
            )
        if base.startswith(("/", ".")) and not Path(base).is_dir():
            raise CheckpointError(
                f"the adapter_config.json of {source.name} names the base model {base}, which is not there: "
                f"restore it, or {way_out}"
            )
    elif Path(base).is_dir() and is_adapter(Source(base, {})):
        raise ValueError(f"the base {base} is an adapter itself: merge it first, with hmc-hf merge")
    _file_checks.check_adapter(source)
    return Named(os.fspath(base), source, *_trained_on(source))
