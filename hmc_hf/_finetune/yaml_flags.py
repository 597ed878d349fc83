"""The file of `--config`, as flags, so that its values are checked as theirs are.

A value stays as it was typed, and its flag decides its type. YAML would read 2024_01 as 202401.
"""

import difflib
import json
from collections.abc import Collection
from pathlib import Path

import yaml

LIMIT = 100_000  # bytes of the file, and again of its values once aliases are written out
_SWITCH = {"on": "yes", "true": "yes", "off": "no", "false": "no"}


def dashed(name: str) -> str:
    return "--" + name.replace("_", "-")


class _Values:
    def __init__(self, path: str) -> None:
        self._path, self._room = path, LIMIT

    def spend(self, size: int) -> None:
        self._room -= size
        if self._room < 0:
            raise ValueError(f"{self._path} comes to more than {LIMIT:,} bytes: it should hold only flags")

    def text(self, node: yaml.Node) -> str:
        if not isinstance(node, yaml.ScalarNode):
            raise ValueError(f"{self._path}, line {node.start_mark.line + 1}: give a word or a number here")
        self.spend(len(node.value) + 1)
        return node.value

    def typed(self, node: yaml.Node) -> object:
        """For the inside of a flag that takes JSON."""
        self.spend(1)
        if isinstance(node, yaml.MappingNode):
            return {self.text(key): self.typed(value) for key, value in node.value}
        if isinstance(node, yaml.SequenceNode):
            return [self.typed(value) for value in node.value]
        text = self.text(node)
        if node.tag.endswith((":bool", ":null")):
            return yaml.safe_load(text)
        for number in () if node.style else (int, float):
            try:
                return number(text)
            except ValueError:
                continue
        return text


def read_flags(path: str, known: Collection[str], switches: Collection[str]) -> list[str]:
    """`switches` are the flags for which `on` means yes, and `false` means no."""
    values, flags, seen = _Values(path), [], set()
    try:
        with Path(path).expanduser().open("rb") as file:
            _Values(path).spend(len(content := file.read(LIMIT + 1)))
        root = yaml.compose(content, yaml.SafeLoader)
        if not isinstance(root, yaml.MappingNode):
            raise ValueError(f"{path} must hold flags and their values, such as 'learning_rate: 1e-4'")
        for key, node in root.value:
            name = values.text(key).replace("-", "_")
            if name not in known:
                close = difflib.get_close_matches(name[:100], known, 1)
                hint = f": did you mean {close[0]}?" if close else ""
                raise ValueError(f"{path}: {key.value:.100} is no setting{hint}")
            if name in seen:
                raise ValueError(f"{path}, line {key.start_mark.line + 1}: {name} is set twice. Remove one")
            seen.add(name)
            if isinstance(node, yaml.SequenceNode):
                flags += [dashed(name), *(list(map(values.text, node.value)) or ["none"])]
            elif isinstance(node, yaml.MappingNode):
                flags.append(f"{dashed(name)}={json.dumps(values.typed(node))}")
            elif not node.tag.endswith(":null"):
                text = values.text(node)
                flags.append(
                    f"{dashed(name)}={_SWITCH.get(text.lower(), text) if name in switches else text}"
                )
    except OSError as error:
        raise OSError(f"--config {path} cannot be read ({error.strerror}): name a YAML file") from error
    except yaml.YAMLError as error:
        raise ValueError(f"{path} is not valid YAML: {error}") from error
    except RecursionError:
        raise ValueError(f"{path} is nested too deeply: it should hold only flags") from None
    return flags
