"""The API reference, which `make docs` builds from the docstrings."""

import inspect
import re
import subprocess
import sys
from pathlib import Path

import docstring_parser
import pytest

from tests.test_public_api import PINNED_NAMES, returned, shown

ROOT = Path(__file__).parents[1]


def public():
    """Each function, class and pinned method of ours that the manual shows."""
    for name, value in [*shown(), *returned().items()]:
        yield name, value
        # Every model's `forward_dense` takes what `Model.dense_inputs` describes.
        for member in sorted(set(dir(value)) - {"forward_dense"}) if inspect.isclass(value) else ():
            found = getattr(value, member, None)
            if (
                f"{name}.{member}" in PINNED_NAMES
                and callable(found)
                and "monolith_torch" in found.__module__
            ):
                yield f"{name}.{member}", found


def test_docstrings_describe_every_argument():
    lacking = {}
    for name, value in public():
        if name not in returned() and not (inspect.isclass(value) and issubclass(value, Exception)):
            text, function = inspect.getdoc(value) or "", value.__init__ if inspect.isclass(value) else value
            described = {each.arg_name.lstrip("*") for each in docstring_parser.parse(text).params}
            lacking[name] = (
                set(inspect.signature(function).parameters) - described - {"self", "args", "kwargs"}
            )
    assert len(lacking) > 200 and {name: own for name, own in lacking.items() if own} == {}


@pytest.mark.slow
def test_it_builds_without_a_warning_and_has_every_public_name(tmp_path):
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path]
    built = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert built.returncode == 0 and "WARNING" not in built.stderr, built.stderr
    pages = "".join(page.read_text() for page in tmp_path.glob("reference/*.html"))
    names = set(re.findall(r'<h\d id="monolith_torch[\w.]*\.(\w+)"', pages))
    assert {name for name, _ in public() if name.rpartition(".")[2] not in names} == set()
