"""A pytest plugin that leaves the sweeps out, unless `--all`, `-k` or a node id asks for them.

Of each test function, the quick run takes:

- no case that is marked `sweep`;
- only its first case on each backend, if it is marked `slow`;
- two of its families, or `FAMILIES` if it has more than `MANY`;
- enough cases for each value of each parameter to run, on `reference` and again on the best C++ build;
- one case on another C++ build, one on an Ascend chip and one on Triton.

`--all` takes every case, but for two kinds that only `--exhaustive` or naming the test runs in full:

- of a test that is marked `sampled`, the cases whose id has one of the mark's words;
- without words, and on each C++ build but the best, enough cases for each value of each parameter to run.
"""

import collections
import itertools
import zlib

import pytest

MANY = 12
#: Softmax and grouped sigmoid gates, biased and transposed experts, sparse attention, and a vision tower.
FAMILIES = ("qwen3_moe", "deepseek_v3", "gpt_oss", "deepseek_v4", "glm_moe_dsa", "qwen3_vl_moe")
BACKEND = ("backend", "cpu_build")


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also run the sweeps")
    parser.addoption("--exhaustive", action="store_true", help="run every case of every sweep")


def pytest_configure(config):
    config.addinivalue_line("markers", "sweep: runs only with --all, or when it is named")
    config.addinivalue_line("markers", "sampled(*words): its cases are slow and alike, so --all runs some")


def _parameters(case):
    return case.callspec.params if hasattr(case, "callspec") else {}


def _backend(case):
    return next((_parameters(case)[name] for name in BACKEND if name in _parameters(case)), None)


def _few_families(cases, turn):
    if not cases or all(mark.args[0] != "model_type" for mark in cases[0].iter_markers("parametrize")):
        return cases  # in a table of cases, each family is there for a feature
    families = [_parameters(case)["model_type"] for case in cases]
    first, *others = dict.fromkeys(families)
    chosen = {first, others[turn % len(others)]} if others else {first}
    if len(others) >= MANY:
        chosen = set(FAMILIES).intersection(families) or chosen
    return [case for case, family in zip(cases, families, strict=True) if family in chosen]


def _cover(cases):
    """Greedily. Values need not be hashable, and the cases of a grid share each one."""
    unseen = {case: {(name, id(value)) for name, value in _parameters(case).items()} for case in cases}
    while unseen:
        yield (best := max(unseen, key=lambda case: len(unseen[case])))
        seen = unseen.pop(best)
        unseen = {case: rest for case, values in unseen.items() if (rest := values - seen)}


def _quick(cases, turn, other_builds):
    """`turn` counts the functions, so that each family, build and chip has its share of them."""
    cases = _few_families([case for case in cases if not case.get_closest_marker("sweep")], turn)
    by_backend, sliced = collections.defaultdict(list), collections.defaultdict(list)
    for case in cases:
        if not (by_backend[_backend(case)] and case.get_closest_marker("slow")):
            by_backend[_backend(case)].append(case)
    for backend in sorted(by_backend, key=str):
        # Or the first value of each parameter, which is often the empty input, would fill most cases.
        by_backend[backend].sort(key=lambda case: zlib.crc32(case.name.encode()))
        kind = "build" if backend in other_builds else str(backend).partition("_")[0]
        if kind in ("build", "ascend", "triton"):
            sliced[kind].append(by_backend[backend][0])
        else:
            yield from _cover(by_backend[backend])
    yield from (one_each[turn % len(one_each)] for one_each in sliced.values())


def _sampled(cases, turn, other_builds):
    if (mark := cases[0].get_closest_marker("sampled")) and mark.args:
        chosen = [case for case in cases if any(word in case.callspec.id for word in mark.args)]
        assert chosen, f"no case of {cases[0].originalname} has any of {mark.args}"
        yield from chosen
        return
    for backend in dict.fromkeys(map(_backend, cases)):
        own = [case for case in cases if _backend(case) == backend]
        own.sort(key=lambda case: zlib.crc32(case.name.encode()))
        yield from _cover(own) if mark or backend in other_builds else own


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if config.option.exhaustive or config.option.keyword:
        return
    from hmc_kernels._backends.cpu import library

    other_builds = [name for name in library.BUILDS if name != library.active().name]
    named = {arg.partition("::")[2].partition("[")[0] for arg in config.args}
    functions = itertools.groupby(items, lambda case: case.nodeid.partition("[")[0])
    kept = set()
    for turn, (function, cases) in enumerate(functions):
        thin = _sampled if config.option.all else _quick
        kept.update(cases if function.partition("::")[2] in named else thin(list(cases), turn, other_builds))
    config.hook.pytest_deselected(items=[case for case in items if case not in kept])
    items[:] = [case for case in items if case in kept]
