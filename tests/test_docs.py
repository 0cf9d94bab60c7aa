"""Runs the `python` and `sh` blocks of each page, in order, in a folder with the files that pages name."""

import dataclasses
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from monolith_torch.cli.main import COMMANDS, config_class
from tests.stand_ins import write_stand_ins

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(set(ROOT.glob("docs/*.md")) - {ROOT / "docs/index.md"})]


def program_of(page):
    blocks = re.findall(r"^```(python|sh)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    shell = "import subprocess\nsubprocess.run(['bash', '-euc', {!r}], check=True)\n"
    return "".join(code if language == "python" else shell.format(code) for language, code in blocks)


# The tutorial has a test of its own.
WITH_EXAMPLES = [page for page in PAGES if program_of(page) and page.stem != "tutorial"]


@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path):
    write_stand_ins(tmp_path)
    (tmp_path / "page.py").write_text(program_of(page))
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    environment = os.environ | {"PATH": path, "MPLBACKEND": "agg"}
    subprocess.run([sys.executable, "page.py"], cwd=tmp_path, env=environment, check=True)


@pytest.mark.parametrize(
    "page", [*PAGES, ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md"], ids=lambda page: page.name
)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in PAGES[0].read_text()] == []


def keys_of(config):
    for field in dataclasses.fields(config):
        value = getattr(config, field.name)
        yield from keys_of(value) if dataclasses.is_dataclass(value) else [field.name]


@pytest.mark.parametrize("command", COMMANDS)
def test_every_config_key_is_documented(command):
    manual = "".join(page.read_text() for page in PAGES)
    keys = keys_of(config_class(command)())
    assert [key for key in keys if not re.search(rf"[`.]{key}\b|\b{key}=", manual)] == []
