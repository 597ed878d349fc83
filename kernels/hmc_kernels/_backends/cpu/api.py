"""Reads csrc/api.h, which is installed beside the libraries that were compiled from it."""

import ctypes
import functools
import re
from typing import NamedTuple

import torch

from hmc_kernels._backends.cpu import library

#: Their names in `hmc::Dtype`.
DTYPES = {torch.float32: "f32", torch.bfloat16: "bf16", torch.float16: "f16"}


class Member(NamedTuple):
    """`type` is as the header spells it, without `const`, `std::` or a pointer's star."""

    type: str
    pointer: bool
    word: int


class Api(NamedTuple):
    """
    Attributes:
        entry_points: The name of each one's struct.
    """

    enums: dict[str, list[str]]
    constants: dict[str, int]
    structs: dict[str, type[ctypes.Structure]]
    members: dict[str, dict[str, Member]]
    entry_points: dict[str, str]


def parse(header: str) -> Api:
    header = re.sub(r"//.*|\bconst\b|std::", "", header)
    enums = {
        name: re.findall(r"\w+", body)
        for name, body in re.findall(r"enum class (\w+) : i64 {(.*?)}", header, re.S)
    }
    constants = {name: int(value) for name, value in re.findall(r"constexpr i64 (\w+) = (\d+);", header)}
    api = Api(enums, constants, {}, {}, dict(re.findall(r"^HMC_KERNEL\((\w+), (\w+)\);", header, re.M)))
    types: dict[str, type] = {"double": ctypes.c_double} | dict.fromkeys(("i64", *enums), ctypes.c_int64)
    for struct, body in re.findall(r"struct (\w+) {(.*?)};", header, re.S):
        found = [
            (name, kind, bool(star))
            for kind, names in re.findall(r"(\w+)([^;]*);", body)
            for star, name in re.findall(r"(\*?)\s*(\w+)", names)
        ]
        fields = [(name, ctypes.c_void_p if pointer else types[kind]) for name, kind, pointer in found]
        made = type(struct, (ctypes.Structure,), {"_fields_": fields, "__slots__": ()})
        types[struct] = api.structs[struct] = made
        api.members[struct] = {
            name: Member(kind, pointer, getattr(made, name).offset // 8) for name, kind, pointer in found
        }
    return api


@functools.cache
def read() -> Api:
    return parse(library.find("api.h").read_text(encoding="utf-8"))
