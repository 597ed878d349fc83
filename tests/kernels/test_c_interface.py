"""What Python reads from api.h is what a compiler reads from it."""

import ctypes
import subprocess

import pytest

from hmc_kernels._backends.cpu import api, library
from hmc_kernels._backends.cpu.launch import Launch


def compiles(parsed, header):
    lines = ["#include <cstddef>", "#include <type_traits>", f'#include "{header}"', "using namespace hmc;"]
    for struct, members in parsed.members.items():
        lines.append(f"static_assert(sizeof({struct}) == {ctypes.sizeof(parsed.structs[struct])});")
        for name, (kind, pointer, word) in members.items():
            member = f"decltype({struct}::{name})"
            element = f"std::remove_const_t<std::remove_pointer_t<{member}>>"
            lines.append(f"static_assert(offsetof({struct}, {name}) == {8 * word});")
            lines.append(f"static_assert(std::is_pointer_v<{member}> == {int(pointer)});")
            lines.append(f"static_assert(std::is_same_v<{element}, {kind}>);")
    for enum, names in parsed.enums.items():
        lines += (f"static_assert(i64({enum}::{name}) == {value});" for value, name in enumerate(names))
    command = ["c++", "-std=c++20", "-fsyntax-only", "-xc++", "-"]
    return subprocess.run(command, input="\n".join(lines), text=True, capture_output=True, check=False)


def test_every_field_has_the_compilers_type_and_offset():
    result = compiles(api.read(), library.find("api.h"))
    assert result.returncode == 0, result.stderr
    assert len(api.read().members["MoeArgs"]) > 20


def test_two_swapped_fields_would_be_noticed():
    header = library.find("api.h")
    swapped = header.read_text().replace("row_stride, column_stride", "column_stride, row_stride")
    assert "static assertion failed" in compiles(api.parse(swapped), header).stderr


def test_the_library_has_every_entry_point_and_refuses_a_stale_struct(cpu_build):
    for entry in api.read().entry_points:
        with pytest.raises(RuntimeError, match="do not match the Python package"):
            library.launch(entry, (ctypes.c_int64 * 1)())


def test_a_value_that_no_field_takes_is_an_error():
    with pytest.raises(TypeError, match="has no field zero_point"):
        Launch("hmc_linear_forward", zero_point=1)
