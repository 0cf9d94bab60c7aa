"""What keeps the source easy to find one's way in."""

import ast
import os
import re
from collections import defaultdict
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "monolith_torch"
SOURCES = {
    Path(folder).relative_to(PACKAGE) / name: (Path(folder) / name).read_text()
    for folder, _, names in os.walk(PACKAGE, followlinks=True)
    for name in names
    if name.endswith(".py")
}


def test_no_folder_has_more_than_15_files():
    folders = [path.parent for path in SOURCES]
    assert Path("kernels") in folders
    assert {folder for folder in folders if folders.count(folder) > 15} == set()


def test_no_two_classes_share_a_name():
    homes = defaultdict(list)
    for path, source in SOURCES.items():
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.ClassDef):
                homes[node.name].append(path)
    assert {name: paths for name, paths in homes.items() if len(paths) > 1} == {}


def test_only_io_commits_and_locks_files():
    commits = re.compile(r"\b(os\.(fsync|link|rename|replace)|shutil\.move|fcntl\.flock)\b")
    assert {path.parent for path, source in SOURCES.items() if commits.search(source)} == {Path("io")}
