"""What `import torch_vkops` adds to `import torch`."""

import json
import sys

import isolation
import pytest

import torch_vkops

pytestmark = pytest.mark.posix("fork")

# Each fork imports us afresh beside one import of torch. The first leaves bytecode, as pip does.
IMPORTS = """
import gc, json, os, sys, time
import torch
torch_seconds, before = time.process_time(), set(sys.modules)
sys.pycache_prefix, sys.dont_write_bytecode = sys.argv[1], False
for collecting in (False, *[True] * 9):
    if child := os.fork():
        os.waitpid(child, 0)
        continue
    gc.collect()  # copies the pages that the fork shares
    gc.enable() if collecting else gc.disable()
    collections = []
    gc.callbacks.append(lambda phase, info: collections.append(phase))
    start = time.process_time()
    import torch_vkops
    report = dict(seconds=time.process_time() - start, torch_seconds=torch_seconds)
    report.update(collections=collections.count("start"), collector_kept=gc.isenabled() == collecting)
    print(json.dumps(report | {"modules": sorted(set(sys.modules) - before), "names": dir(torch_vkops)}), flush=True)
    os._exit(0)
"""


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    done = isolation.python("-c", IMPORTS, tmp_path_factory.mktemp("bytecode"), fresh=True)
    assert len(done.stdout.splitlines()) == 10, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def test_nothing_is_imported_before_it_is_needed(reports):
    modules = set(reports[0]["modules"])
    foreign = {name for name in modules if name.partition(".")[0] not in {"torch_vkops", *sys.stdlib_module_names}}
    assert foreign <= {"torch.vulkan", "torch.privateuseone"}
    assert not modules & {
        f"torch_vkops.{name}" for name in ("compiler", "tools", "integrations.cuda", "runtime.loader")
    }


def test_the_import_takes_under_150_ms(reports):
    """A machine so slow or busy that torch takes more than a second gets longer in proportion."""
    assert min(report["seconds"] for report in reports) < 0.15 * max(1, reports[0]["torch_seconds"])


def test_the_collector_rests_and_is_left_as_it_was(reports):
    assert all(report["collector_kept"] and report["collections"] < 5 for report in reports)


def test_deferred_names_are_like_the_others(reports):
    assert set(torch_vkops.__all__) <= set(reports[0]["names"])
    assert all(hasattr(torch_vkops, name) for name in torch_vkops.__all__)
    assert not hasattr(torch_vkops, "compiled")
