"""Settings for every test. Nothing here opens a device."""

import atexit
import gc
import os
import shutil
import tempfile
import zlib

import hypothesis
import pytest
import torch

if os.environ.get("TEST_PRIVATEUSE1") == "1":  # for this process alone, and not for those that tests start
    import force_privateuse1  # noqa: F401

hypothesis.settings.register_profile(
    "vkops", derandomize=True, deadline=None, database=None, suppress_health_check=list(hypothesis.HealthCheck)
)
hypothesis.settings.load_profile("vkops")
pytest.register_assert_rewrite("comparison", "ops.oracles", "support")


def pytest_configure(config):
    """Keeps the user's caches out of it. Collection may open the device, so a fixture would be too late."""
    folder = os.environ["VKOPS_CACHE_DIR"] = tempfile.mkdtemp(prefix="vkops-tests-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)  # runs after the device has saved its pipelines
    hypothesis.configuration.set_hypothesis_home_dir(os.path.join(folder, "hypothesis"))
    if hasattr(config, "workerinput"):  # pytest-xdist already has a process for each core
        torch.set_num_threads(1)


def pytest_collection_finish():
    gc.set_threshold(50_000)


@pytest.fixture(autouse=True, scope="module")
def _frozen_heap():
    """Takes the millions of objects made so far out of the garbage collector's walks, which many tests ask for."""
    gc.collect()
    gc.freeze()


def _is_property(node):
    return node.get_closest_marker("property") or hypothesis.is_hypothesis_test(getattr(node, "obj", None))


def pytest_itemcollected(item):
    if _is_property(item):
        item.add_marker("property")
    if posix := item.get_closest_marker("posix"):
        item.add_marker(pytest.mark.skipif(os.name != "posix", reason=f"needs POSIX, for {posix.args[0]}"))


def pytest_generate_tests(metafunc):
    """TEST_EXAMPLES_SCALE repeats each property test with other seeds, as items that workers can share."""
    scale = int(os.environ.get("TEST_EXAMPLES_SCALE", "1"))
    if scale > 1 and _is_property(metafunc.definition):
        metafunc.parametrize("seed", range(scale), indirect=True)


@pytest.fixture(autouse=True)
def seed(request):
    """Which repetition of a property test this is."""
    repetition = getattr(request, "param", 0)
    if repetition and hypothesis.is_hypothesis_test(request.function):
        hypothesis.seed(zlib.crc32(request.node.name.encode()))(request.function)
    return repetition


@pytest.fixture(autouse=True)
def _strict_and_seeded(monkeypatch):
    """A test that expects a CPU fallback has to allow it."""
    monkeypatch.setenv("VKOPS_FALLBACK", "error")
    torch.default_generator.manual_seed(0)
