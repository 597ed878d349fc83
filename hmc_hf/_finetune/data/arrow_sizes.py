"""How large Arrow's values will be as Python objects, found before any is made."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc


def as_numbers(array: pa.Array) -> np.ndarray:
    return pc.fill_null(array, 0).to_numpy().astype(np.int64)


def is_valid(array: pa.Array) -> np.ndarray:
    return array.is_valid().to_numpy(zero_copy_only=False)


def inside(values: pa.Array, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The sizes of lists, which are these ranges of `values`."""
    if pa.types.is_primitive(values.type) or pa.types.is_null(values.type):  # nulls take no room in a file
        return lengths
    totals = np.concatenate([[0], np.cumsum(sizes(values))])
    return totals[starts + lengths] - totals[starts] + lengths


def sizes(array: pa.Array) -> np.ndarray:
    """The characters of each element, its keys included, and one more for each item of a list."""
    kind, types, none = array.type, pa.types, np.zeros(len(array), np.int64)
    if not len(array):
        return none
    if isinstance(array, pa.ExtensionArray):
        return sizes(array.storage)
    if types.is_dictionary(kind):
        return np.append(sizes(array.dictionary), 0)[as_numbers(array.indices)] * is_valid(array)
    if types.is_run_end_encoded(kind):
        runs = np.searchsorted(array.run_ends.to_numpy(), array.offset + np.arange(len(array)), "right")
        return sizes(array.values)[runs]
    if types.is_struct(kind):
        children = zip(kind, array.flatten(), strict=True)
        return sum((sizes(child) + len(field.name) * is_valid(child) for field, child in children), none)
    if types.is_map(kind):
        offsets = as_numbers(array.offsets)
        return inside(array.values, offsets[:-1], np.diff(offsets))
    if str(kind).startswith(("list_view", "large_list_view")):  # its lists may overlap
        return inside(array.values, as_numbers(array.offsets), as_numbers(array.sizes))
    if types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
        lengths = as_numbers(pc.list_value_length(array))
        return inside(array.flatten(), np.cumsum(lengths) - lengths, lengths)
    if str(kind) in ("string_view", "binary_view"):  # each has 16 bytes, and starts with its length
        views = np.frombuffer(array.buffers()[1], np.int32, 4 * len(array), 16 * array.offset)
        return views[::4].astype(np.int64) * is_valid(array)
    if types.is_string(kind) or types.is_large_string(kind):
        return as_numbers(pc.utf8_length(array))
    if types.is_binary(kind) or types.is_large_binary(kind) or types.is_fixed_size_binary(kind):
        return as_numbers(pc.binary_length(array))
    return none
