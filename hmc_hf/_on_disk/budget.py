"""What a `max_resident` of "auto" stands for."""

#: Of the memory that the rest of the model leaves, "auto" takes this share. Activations need the other.
_AUTO_SHARE = 0.5


def spare_bytes(available: int, other_weights: float) -> int:
    """Beside this many bytes of weights that are loaded whole."""
    return int(_AUTO_SHARE * (available - other_weights))
