"""The samples in the README and the docs run on shaders, and what the docs list is what the project has."""

import collections
import json
import re
import runpy
from pathlib import Path

import pytest

import torch_vkops

ROOT = Path(__file__).parent.parent
SAMPLES = [
    pytest.param(code, id=f"{page.stem}-{index}")
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if page.stem != "recipes"  # tests/libraries runs those
    for index, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL))
]


@pytest.mark.parametrize("code", SAMPLES)
def test_sample(code):
    with torch_vkops.profile() as profile:
        exec(code, {})
    assert profile.kernels and not profile.fallbacks


def test_the_support_table_is_fresh():
    generator = runpy.run_path(str(ROOT / "scripts" / "support_table.py"))
    assert generator["PAGE"].read_text(encoding="utf-8") == generator["page"](), "run python scripts/support_table.py"


def test_the_performance_page_is_the_stored_runs():
    generator = runpy.run_path(str(ROOT / "scripts" / "performance_tables.py"))
    run = json.loads(generator["RUN"].read_bytes())
    assert generator["PAGE"].read_text(encoding="utf-8") == generator["page"](run), "run scripts/performance_tables.py"


def test_the_architecture_page_lists_the_package_and_each_family_has_its_folders():
    page = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")

    def first_column(header):
        rows = page.partition(f"\n| {header} |")[2].partition("\n\n")[0].splitlines()[2:]
        return {name.rstrip("/") for row in rows for name in re.findall("`(.+?)`", row.split("|")[1])}

    def listing(folder, pattern):
        return {path.relative_to(ROOT / folder).parts[0] for path in (ROOT / folder).glob(pattern)}

    assert first_column("folder or module") == listing("torch_vkops", "**/*.py")
    for folder, pattern in [
        ("torch_vkops/ops", "*/conformance.py"),
        ("csrc_shaders", "*/*.comp"),
        ("tests/ops", "*/samples.py"),
    ]:
        assert first_column("family") == listing(folder, pattern) - {"common"}, folder


def test_no_two_classes_share_a_name():
    sources = (path.read_text(encoding="utf-8") for path in (ROOT / "torch_vkops").rglob("*.py"))
    names = collections.Counter(name for text in sources for name in re.findall(r"(?m)^ *class _?(\w+)[(:]", text))
    assert names and [name for name, count in names.items() if count > 1] == []
