"""What a user may give as `max_resident`, and what "auto" stands for."""

import re

AUTO = "auto"
HELP = "leave the experts on disk, and hold at most this much of them, such as 4GB, or auto"
#: Of the memory that the rest of the model leaves, "auto" takes this share. Activations need the other.
_AUTO_SHARE = 0.5
_SIZE = re.compile(r"(\d+(?:\.\d+)?) ?(?:([KMGT])(I?))?B?")


def parse(value: object) -> int | None:
    """In bytes, or None for "auto". As in transformers, a GB is 10^9 bytes and a GiB 2^30."""
    if value == AUTO:
        return None
    is_plain = isinstance(value, int | float | str) and not isinstance(value, bool)
    text = f"{value:.0f}" if isinstance(value, float) else str(value)
    if not (is_plain and (found := _SIZE.fullmatch(text.strip().upper())) and float(found[1])):
        raise ValueError(
            f'max_resident must be "auto", a size such as "4GB", or a count of bytes, not {value!r}'
        )
    return int(float(found[1]) * (1024 if found[3] else 1000) ** " KMGT".index(found[2] or " "))


def spare_bytes(available: int, other_weights: float) -> int:
    """Beside this many bytes of weights that are loaded whole."""
    return int(_AUTO_SHARE * (available - other_weights))
