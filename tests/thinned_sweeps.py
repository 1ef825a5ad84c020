"""A pytest plugin (`-p thinned_sweeps --keep RULE`) that runs only some of each test's cases.

Cases that are marked `never_thinned` always run. The others are considered in the order of their ids' checksums, so
every run keeps the same ones. With `TEST_WHOLE_SWEEPS=1` the plugin does nothing.
"""

import collections
import os
import zlib

import pytest


def _checksum(item):
    return zlib.crc32(item.nodeid.encode())


def _parameters(item):
    return item.callspec.params if hasattr(item, "callspec") else {}


def _values(item):
    """Returns the values of a case's parameters. An operator's sample counts as its name, its dtype and its layout."""
    parameters = dict(_parameters(item))
    parameters.pop("example", None)
    if hasattr(parameters.get("case"), "operator"):
        case, side = parameters.pop("case"), str(parameters.pop("device", None))
        parameters = {field: getattr(case, field) for field in ("name", "dtype", "channels_last")}
        return {(case.operator, side, *pair) for pair in parameters.items()}
    return {(name, repr(value)) for name, value in parameters.items()}


def each_value(cases):
    """Keeps enough cases to give every value to every parameter, and the first half of the drawn examples."""
    if "example" in _parameters(cases[0]):
        last = max(_parameters(case)["example"] for case in cases)
        return [case for case in cases if _parameters(case)["example"] <= last // 2] or cases
    kept, seen, values = [], set(), {case: _values(case) for case in cases}
    for least in range(max(map(len, values.values())), 0, -1):  # first those that bring the most
        for case in cases:
            if len(values[case] - seen) >= least:
                kept.append(case)
                seen |= values[case]
    return kept or cases


def most_values(cases):
    """Like `each_value`, but keeps every third case of a test in which each case has a value of its own."""
    kept = each_value(cases)
    return kept if len(kept) < len(cases) else cases[::3]


def a_tenth(cases):
    """Keeps a tenth of the cases, and so none of many tests. This is for a repeat in which few tests can differ."""
    return [case for case in cases if _checksum(case) % 10 == 0]


_RULES = {"each-value": each_value, "most-values": most_values, "a-tenth": a_tenth}


def pytest_addoption(parser):
    parser.addoption("--keep", choices=_RULES, default="each-value", help="which cases of a test to run")


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    yield  # -k, -m and the other plugins choose first
    if os.environ.get("TEST_WHOLE_SWEEPS") == "1":
        return
    sweeps = collections.defaultdict(list)
    for item in sorted(items, key=_checksum):
        if not item.get_closest_marker("never_thinned"):
            sweeps[item.nodeid.partition("[")[0]].append(item)
    rule = _RULES[config.getoption("keep")]
    dropped = {case for cases in sweeps.values() for case in {*cases} - {*rule(cases)}}
    config.hook.pytest_deselected(items=[item for item in items if item in dropped])
    items[:] = [item for item in items if item not in dropped]
