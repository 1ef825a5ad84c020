"""scripts/demo and scripts/test, on a pretend machine whose programs only write down how they were called."""

import shutil
import subprocess
import sys

import isolation
import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the scripts are for Linux")

REAL_PROGRAMS = ["bash", "cksum", "cp", "dirname", "env", "grep", "mkdir", "nproc", "touch"]
PYTHON = """
case "$*" in
  "-m venv"*) mkdir -p .venv/bin && cp "$0" .venv/bin/python ;;
  *is_available*) [ -e driver ] || exit 3 ;;
esac
"""


class Machine:
    def __init__(self, root):
        self.root, self.programs, self.log = root, root / "bin", root / "calls"
        shutil.copytree(isolation.TESTS.parent / "scripts", root / "scripts")
        (root / "pyproject.toml").touch()
        self.programs.mkdir()
        for name in REAL_PROGRAMS:
            (self.programs / name).symlink_to(shutil.which(name))
        self.pretend("python3", PYTHON)
        self.pretend("id", "echo 0")

    def pretend(self, name, body):
        (self.programs / name).write_text(f'#!/bin/sh\necho "{name} $*" >>"{self.log}"\n{body}\n')
        (self.programs / name).chmod(0o755)

    def run(self, script, *arguments, status=0, **settings):
        """Returns the calls that the script made, and what it said."""
        self.log.write_text("")
        command = [self.programs / "bash", self.root / "scripts" / script, *arguments]
        environment = {"PATH": str(self.programs), **settings}
        done = subprocess.run(command, env=environment, cwd=self.programs, capture_output=True, text=True, timeout=60)
        assert done.returncode == status, done.stderr
        return self.log.read_text(), done.stderr


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path / "a clone")


@pytest.mark.parametrize(
    ("manager", "package"),
    [("apt-get", "mesa-vulkan-drivers"), ("dnf", "mesa-vulkan-drivers"), ("pacman", "vulkan-swrast")],
)
def test_lavapipe_is_installed_once_and_announced(machine, manager, package):
    machine.pretend(manager, "touch driver")
    calls, said = machine.run("demo")
    assert package in calls and "installing lavapipe" in said
    assert calls.endswith("-m torch_vkops demo\n")
    calls, said = machine.run("demo")
    assert manager not in calls and said == ""


def test_an_ordinary_user_goes_through_sudo(machine):
    machine.pretend("id", "echo 1000")
    machine.pretend("dnf", "touch driver")
    assert "as root" in machine.run("demo", status=1)[1]
    machine.pretend("sudo", '"$@"')
    assert "sudo dnf install" in machine.run("demo")[0]


def test_a_driver_that_cannot_be_had_stops_the_script(machine):
    assert "none of apt-get, dnf and pacman" in machine.run("test", status=1)[1]
    machine.pretend("apt-get", "")
    calls, said = machine.run("test", status=1)
    assert "still no usable Vulkan driver" in said and "pytest" not in calls


def test_the_shader_compiler_is_installed_if_it_can_be(machine):
    (machine.root / "driver").touch()
    calls, said = machine.run("test")
    assert "without glslc" in said and "pytest" in calls
    machine.pretend("pacman", "")
    assert "shaderc" in machine.run("test")[0]
    machine.pretend("glslc", "")
    assert "shaderc" not in machine.run("test")[0]


def test_only_all_adds_the_exhaustive_tests(machine):
    (machine.root / "driver").touch()
    assert machine.run("test", "-x")[0].endswith(" -m not large and not exhaustive -x\n")
    assert machine.run("test", "--all", "-x")[0].endswith(" -m not large -x\n")


def test_uv_installs_torch_first_when_a_build_is_named(machine):
    (machine.root / "driver").touch()
    machine.pretend("uv", "")
    calls, _ = machine.run("demo", UV_TORCH_BACKEND="cpu")
    assert calls.index("uv pip install --quiet --python .venv/bin/python torch==2.13.0") < calls.index("--editable")


def test_pip_runs_only_when_what_is_wanted_changes(machine):
    (machine.root / "driver").touch()
    calls, _ = machine.run("test", "-k", "sum")
    assert "torch==2.13.0 --editable .[test]" in calls and calls.endswith(" -k sum\n")
    assert "pip install" not in machine.run("demo")[0]
    assert "pip install" not in machine.run("test")[0]
    assert "torch==2.11.0" in machine.run("test", TORCH_VERSION="2.11.0")[0]
    assert "torch==2.13.0" in machine.run("test")[0]
    (machine.root / "pyproject.toml").write_text("changed")
    assert "pip install" in machine.run("test")[0]
