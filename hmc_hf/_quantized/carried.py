"""Has a quantized model's `save_pretrained` also write the tensors that its class never loaded."""

import copy
import logging
import re
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path

from torch import Tensor
from transformers import PreTrainedModel

from hmc_hf import _unloaded
from hmc_hf._errors import cause
from hmc_hf._loading import load_config
from hmc_hf._quantized import compressed, formats, other_files
from hmc_hf._quantized.files import Source, read_tensors
from hmc_hf._quantized.matrices import Matrices
from hmc_kernels._core.quantized import MXFP8, ROWWISE, QuantizedWeight
from hmc_patches.compat.transformers import CONVERSIONS
from hmc_patches.core.weights import SCALE
from hmc_patches.quantized import key_mappings

#: The attribute in which `hmc_hf.from_pretrained` notes options such as the revision and the subfolder.
HUB_OPTIONS = "_hmc_hub_options"
_STAND_IN = "hmc_unloaded_"
_log = logging.getLogger("hmc_hf")


class _StandIns(key_mappings.Aliases):
    """The keys already are as on disk, so they pass through the family's renamings as numbers."""

    def __init__(self, keys: Iterable[str]) -> None:
        super().__init__({str(number): key for number, key in enumerate(keys)})

    def rename_source_key(self, source_key: str) -> tuple[str, str | None]:
        found = re.search(rf"{_STAND_IN}(\d+)$", source_key)
        return self.names[found[1]] if found else source_key, None

    def reverse_transform(self) -> "_StandIns":
        return self


class Carried:
    """The tensors are mapped, so they take no memory, and outlive their files."""

    #: The quantized matrices among them, if they are held as compressed-tensors.
    forms: Mapping[str, compressed.Form] = {}
    published: tuple[str, ...] = ()

    def __init__(self, unloaded: _unloaded.Unloaded) -> None:
        self.tensors, self.description = dict(read_tensors(unloaded.entries, "mmap")), str(unloaded)
        self.published = unloaded.published

    def convert(self, matrices: Matrices, to_mxfp8: bool) -> None:
        """Puts its quantized matrices in the layout in which the model will be saved."""
        forms = {}
        for key in [key for key, codes in matrices.codes.items() if codes in self.tensors]:
            matrix = matrices.describe(key)
            parts = {name: part.read(matrices.reader).contiguous() for name, part in matrix.parts.items()}
            weight = QuantizedWeight(parts["qdata"], parts["scale"], matrix.format, matrix.block).with_parts(
                parts
            )
            for old in (*matrix.keys, *matrix.skipped):
                del self.tensors[old]
            if to_mxfp8:
                self.tensors |= {key: weight.qdata, key + SCALE: weight.scale}
            else:
                self.tensors |= compressed.write(key, weight)
                forms[key] = compressed.Form.of(weight)
        self.forms = forms

    def as_compressed(self) -> "Carried":
        """From our MXFP8 format."""
        other = copy.copy(self)
        other.tensors, forms = dict(self.tensors), dict(self.forms)
        for key in [key for key in self.tensors if key + SCALE in self.tensors]:
            weight = QuantizedWeight(other.tensors.pop(key), other.tensors.pop(key + SCALE), MXFP8, ROWWISE)
            other.tensors |= compressed.write(key, weight)
            forms[key] = compressed.Form.of(weight)
        other.forms = forms
        return other

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {key: tuple(tensor.shape) for key, tensor in self.tensors.items()}

    def attach(self, model: PreTrainedModel) -> None:
        if self.tensors:
            others = (one for one in vars(model)[CONVERSIONS] if not isinstance(one, _StandIns))
            vars(model)[CONVERSIONS] = [_StandIns(self.tensors), *others]

    def state_dict(self, model: PreTrainedModel, converted: bool) -> dict[str, Tensor] | None:
        """What to save, or None for the model's own. Unless it is `converted`, nothing will be renamed."""
        if not self.tensors:
            return None
        _log.warning("hmc_hf: the saved model also gets, unchanged, %s.", self.description)
        stand_ins = {f"{_STAND_IN}{number}": tensor for number, tensor in enumerate(self.tensors.values())}
        return dict(stand_ins if converted else self.tensors) | model.state_dict()


def source_of(model: PreTrainedModel) -> Source | None:
    """None if it was not loaded from files."""
    if not hasattr(model, CONVERSIONS) or model.name_or_path in (None, "", "None"):
        return None
    return Source(model.name_or_path, vars(model).get(HUB_OPTIONS, {}))


def add_other_files(model: PreTrainedModel, folder: Path) -> None:
    """Its checkpoint's tokenizer and processor, unless the folder has its own."""
    if (source := source_of(model)) is None:
        return
    try:
        found = other_files.of_tokenizer_and_processor(source)
    except (OSError, ValueError) as error:
        _log.warning("hmc_hf: the saved model gets no tokenizer from %s: %s", source.name, cause(error))
        return
    has_tokenizer = (folder / "tokenizer_config.json").exists()
    for name, path in found.items():
        if not (folder / name).exists() and (name in other_files.PROCESSOR_FILES or not has_tokenizer):
            (folder / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(path, folder / name)


NOTHING = Carried(_unloaded.Unloaded({}))


def of_plain(model: PreTrainedModel) -> Carried:
    """By the checkpoint's own config and class, so that what the user has cut from the model stays out."""
    if (source := source_of(model)) is None:
        return NOTHING
    source.options["local_files_only"] = True
    try:
        config = load_config(source.name, trust_remote_code=False, **source.options)[0]
        unloaded = _unloaded.in_source(source, config)
        if unloaded and formats.detect(source, config):
            raise ValueError(f"{unloaded} are quantized in its own format")
        return Carried(unloaded)
    except (OSError, ValueError) as error:
        message = "hmc_hf: if %s has draft layers or the like, saving this model will leave them out: %s"
        _log.warning(message, source.name, cause(error))
        return NOTHING
