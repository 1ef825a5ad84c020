"""The Python samples in the README and the docs run, on shaders, and the generated tables are fresh."""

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
