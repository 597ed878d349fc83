"""The few classes by which a kernel's binary may depend on the rows of a call.

Kernels choose their tiles by these alone, so a sample of the same class runs the same binary.
"""

from hmc_kernels._keys import Keys

#: Each tile of rows decodes a packed weight anew. From this many rows on it is decoded once.
MANY_ROWS = 1024
#: Up to this many queries leave processors idle, unless each gets a large program.
FEW_QUERIES = 128


def tile_rows(rows: int) -> int:
    """The height of a product's tile, for this many rows in a typical group."""
    return 16 if rows <= 16 else 64 if rows <= 64 else 128


def is_decoding(keys: Keys) -> bool:
    """Neighbouring queries then have no key in common."""
    return len(keys.spans) * keys.longest <= len(keys.rows)
