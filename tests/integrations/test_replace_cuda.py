"""`replace_cuda` and `vkops run`."""

import json

import cuda_habits
import isolation
import pytest

pytestmark = pytest.mark.no_device


def test_the_habits_of_cuda_programs():
    """It is one test, because each parallel worker that got a part would start the process."""
    results = json.loads(isolation.call(cuda_habits.report).stdout.splitlines()[-1])
    assert results.keys() == cuda_habits.HABITS.keys()
    assert not any(results.values()), "\n".join(filter(None, results.values()))


def run(*words, **settings):
    return isolation.python("-c", "import torch_vkops.__main__ as m; exit(m.main())", "run", *words, **settings)


PROGRAM = """
import sys, torch, neighbour
if __name__ == "__main__":
    print(sys.argv[1:], torch.ones(2).cuda().sum().item(), torch.cuda.is_available(), neighbour.__name__)
    sys.exit(3)
"""


@pytest.mark.parametrize("as_module", [False, True], ids=["file", "module"])
def test_a_program_gets_its_arguments_and_neighbours_and_sets_the_exit_status(as_module, tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    (tmp_path / "neighbour.py").touch()
    words = ["-m", "--help", "--", "two words", "--version"]
    start = f"import os; os.chdir({str(tmp_path)!r}); " * as_module + "import torch_vkops.__main__ as m; exit(m.main())"
    program = ["-m", "program"] if as_module else [tmp_path / "program.py"]
    assert isolation.python("-c", start, "run", *program, *words, status=3).stdout == f"{words} 2.0 True neighbour\n"


LATE = """
import atexit, os, pickle
class Own: pass
atexit.register(lambda: print(os.path.exists(__file__), type(pickle.loads(pickle.dumps(Own()))) is Own))
os.chdir(os.sep)
"""


@pytest.mark.parametrize("program", ["__main__.py", "."])
def test_a_program_stays_the_main_module_until_the_process_ends(program, tmp_path):
    (tmp_path / "__main__.py").write_text(LATE)
    start = f"import os; os.chdir({str(tmp_path)!r}); import torch_vkops.__main__ as m; exit(m.main())"
    assert isolation.python("-c", start, "run", program).stdout == "True True\n"


def test_a_programs_exception_is_its_own(tmp_path):
    (program := tmp_path / "program.py").write_text("import torch\nraise torch.OutOfMemoryError('too large')")
    assert 'program.py", line 2' in run(program, status=1).stderr


@pytest.mark.parametrize(("words", "message"), [((), "name the program"), (("missing.py",), "no file 'missing.py'")])
def test_a_missing_program_is_named(words, message):
    assert message in run(*words, status=2).stderr


def test_a_program_that_finds_no_device_is_told_so(tmp_path):
    (program := tmp_path / "program.py").write_text("import torch\nprint(torch.cuda.is_available())")
    done = run(program, VKOPS_DEVICE="none", VKOPS_FALLBACK="warn")
    assert done.stdout == "False\n" and "a program that asks for CUDA runs on the CPU" in done.stderr


SPAWNING = """
import torch
def work(rank):
    print(torch.ones(1, device="cuda").device.type)
if __name__ == "__main__":
    torch.multiprocessing.spawn(work)
"""


@pytest.mark.exhaustive
def test_a_spawned_process_gets_the_device_too(tmp_path):
    (program := tmp_path / "program.py").write_text(SPAWNING)
    assert isolation.python("-m", "torch_vkops", "run", program).stdout == "vulkan\n"
