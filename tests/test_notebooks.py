import os
import shutil
import sysconfig
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from tests.stand_ins import write_stand_ins

FOLDER = Path(__file__).parents[1] / "notebooks"

# Run as a last cell: what each notebook's text tells its reader to expect.
CLAIMS = {
    "movielens": """
assert replay.metrics["auc"] > replay.metrics["frozen_auc"] + 0.005 > 0.74
assert len(model.tables["user_id"]) == 6040
assert figures["recall@10"] > 1.3 * figures["popular_recall@10"]
ratings = data.to_frame().astype({"user_id": int, "movie_id": int})
assert len(by_title(best)) == 10 and not set(best.movie_id) & set(ratings.movie_id[ratings.user_id == 196])
assert ratings.liked[ratings.movie_id.isin(best.movie_id)].mean() > 0.75
""",
    "criteo": """
assert (summary.rows.drop("keep all") < summary.rows["keep all"] / 3).all()
assert (summary.MiB.drop("keep all") < summary.MiB["keep all"] / 2).all()
assert summary.auc.min() > 0.7
""",
    "custom_model": """
assert losses["in this process"] == losses["on two servers"]
assert scores.auc.min() > 0.65 and scores.auc.max() - scores.auc.min() < 0.005
""",
}


@pytest.fixture(params=sorted(path.stem for path in FOLDER.glob("*.ipynb")))
def name(request):
    return request.param


@pytest.fixture
def notebook(name):
    return nbformat.read(FOLDER / f"{name}.ipynb", as_version=4)


def test_it_is_stored_without_outputs(notebook):
    nbformat.validate(notebook)
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in notebook.cells)


@pytest.mark.slow
def test_it_runs_and_shows_what_it_says(name, notebook, data_folder, tmp_path, monkeypatch):
    """Without the real data it runs on stand-ins, of which the text claims nothing."""
    monkeypatch.setenv("PATH", sysconfig.get_path("scripts"), prepend=os.pathsep)
    write_stand_ins(tmp_path)
    if data_folder.is_dir():
        shutil.copyfile(data_folder / "ml-1m.zip", tmp_path / "ml-1m.zip")
        shutil.copyfile(data_folder / "criteo" / "train-10k.txt", tmp_path / "train.txt")
    if data_folder.is_dir() or name == "custom_model":
        notebook.cells.append(nbformat.v4.new_code_cell(CLAIMS[name]))
    client = NotebookClient(notebook, startup_timeout=300, resources={"metadata": {"path": tmp_path}})
    client.execute()
    assert any(
        "image/png" in output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", [])
    )
