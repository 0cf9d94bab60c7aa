import ast
import subprocess
import sys

import pytest

from tests.cli.commands import run


def test_the_job_imports_only_what_pyflinks_environment_has(tmp_path):
    run("flink", f"output={tmp_path}/job.py")
    nodes = list(ast.walk(ast.parse((tmp_path / "job.py").read_text())))
    modules = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    modules += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    assert {module.partition(".")[0] for module in modules} - sys.stdlib_module_names == {"py4j", "pyflink"}


def test_an_edited_copy_is_replaced_only_on_request(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    run("flink")
    run("flink")
    job = (path := tmp_path / "flink_join.py").read_text()
    path.write_text("# mine")
    with pytest.raises(SystemExit):
        run("flink")
    assert "overwrite=true" in capsys.readouterr().err and path.read_text() == "# mine"
    run("flink", "overwrite=true")
    assert path.read_text() == job


def test_without_pyflink_the_job_says_what_to_install(tmp_path):
    run("flink", f"output={tmp_path}/job.py")
    # -S hides every installed package.
    ended = subprocess.run([sys.executable, "-S", tmp_path / "job.py"], capture_output=True, text=True)
    [line] = ended.stderr.splitlines()
    assert ended.returncode == 1 and "pip install apache-flink" in line
