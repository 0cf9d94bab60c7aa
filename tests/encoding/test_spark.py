import os

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from monolith_torch import data
from monolith_torch.encoding import counting, encode
from monolith_torch.encoding.spark import spark_session
from monolith_torch.errors import InputError
from tests.encoding.test_job import check_against_a_counter, with_crosses

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("spark")]


@pytest.fixture(scope="module")
def spark():
    with spark_session("local[2]") as session:
        yield session


def check_both_engines(dataset, folder, **options):
    local, spark = (encode(dataset, folder / name, engine=name, **options) for name in ("local", "spark"))
    assert local == spark
    written = [
        {path.name: path.read_bytes() for path in (folder / name).iterdir()} for name in ("local", "spark")
    ]
    assert [name for name in written[0] | written[1] if written[0].get(name) != written[1].get(name)] == []
    return spark


def test_movielens_with_crosses(tmp_path, real_data):
    count = int(os.environ.get("MONOLITH_TEST_RATINGS", 150_000))
    dataset = data.movielens(real_data / "ml-1m.zip", side_features=True).head(count)
    dataset = with_crosses(dataset, ["user_id", "genres"], ["movie_id", "gender", "age"])
    check_against_a_counter(dataset, tmp_path / "spark", check_both_engines(dataset, tmp_path, min_count=2))


@pytest.mark.parametrize("name", ["train-10k.txt", "mixed-25k.txt.gz"])
def test_criteo(tmp_path, real_data, name, monkeypatch):
    monkeypatch.setattr(counting, "KEYS_A_MERGE", 30_000)
    dataset = data.criteo(real_data / "criteo" / name).split_by_time(0.1)[1]
    check_against_a_counter(dataset, tmp_path / "spark", check_both_engines(dataset, tmp_path, min_count=2))


def test_a_local_session_asks_its_peers_for_a_secret_of_its_own(spark):
    settings = spark.sparkContext.getConf()
    assert (settings.get("spark.authenticate"), settings.get("spark.authenticate.secret")) == ("true", None)


def test_libsvm(tmp_path):
    assert check_both_engines(data.synthetic(70_000), tmp_path, format="libsvm").rows == 70_000


def test_an_output_on_hdfs(hdfs):
    report = encode(data.synthetic(70_000), f"{hdfs.url}/encoded", engine="spark")
    assert len(data.files(f"{hdfs.url}/encoded")) == report.rows == 70_000


def test_a_bad_row_in_a_task_is_still_one_line(tmp_path):
    pq.write_table(pa.table({"user": [1, 2], "y": [0, 7]}), tmp_path / "log.parquet")
    with pytest.raises(InputError, match=r"log\.parquet, row 2, column 'y': .* not 7; .*kind: regression$"):
        encode(
            data.files(tmp_path / "log.parquet", ids=["user"], labels=["y"]), tmp_path / "out", engine="spark"
        )
