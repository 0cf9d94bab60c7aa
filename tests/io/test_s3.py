import io
import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import monolith_torch as mt
from monolith_torch.data.kafka.sink import open_sink
from monolith_torch.errors import InputError, StorageError, TransientError
from monolith_torch.io import StoragePath, failures
from tests.training.runs import assert_same_weights, deepfm, stream, trainer_of

COLUMNS = {"ids": ["user", "item"], "labels": ["y"]}
CONTENT = np.random.default_rng(0).bytes(300_000)


def store_parquet(path, rows, group_rows):
    random = np.random.default_rng(0)
    columns = {name: random.integers(0, 2**40, rows) for name in COLUMNS["ids"]}
    content = io.BytesIO()
    pq.write_table(pa.table(columns | {"y": random.integers(0, 2, rows)}), content, group_rows)
    path.write_bytes(content.getvalue())
    return content.tell()


@pytest.mark.parametrize(("files", "rows", "group_rows"), [(1, 160_000, 10_000), (8, 4_000, 4_000)])
def test_a_pass_over_parquet_fetches_little_more_than_its_size(bucket, s3_proxy, files, rows, group_rows):
    folder = StoragePath(f"{bucket}/data")
    size = sum(store_parquet(folder / f"{number}.parquet", rows, group_rows) for number in range(files))
    before = s3_proxy.fetched
    data = mt.data.files(folder.url, **COLUMNS)
    trainer = trainer_of(deepfm(data), batch_size=4096).fit(data)
    print(f"fetched {(s3_proxy.fetched - before) / size:.3f} times {size:,} bytes")
    assert trainer.metrics["examples"] == files * rows
    assert 0.9 * size < s3_proxy.fetched - before <= 1.2 * size


def test_s3a_is_s3(bucket):
    StoragePath(f"{bucket}/log.csv").write_bytes(b"user,item,y\n1,2,1\n")
    assert len(mt.data.files(bucket.replace("s3:", "s3a:"), **COLUMNS)) == 1


def test_a_mistyped_bucket_is_named_and_not_created(bucket):
    typo, data = f"{bucket}x", stream(100)
    for use in (
        lambda: trainer_of(deepfm(data), run_dir=f"{typo}/run").fit(data),
        lambda: StoragePath(f"{typo}/scores.csv").write_bytes(b""),
        lambda: open_sink(f"{typo}/log.jsonl", append=False),
        lambda: mt.data.files(f"{typo}/log.csv", **COLUMNS),
        lambda: mt.load(f"{typo}/run"),
    ):
        with pytest.raises(InputError, match=f"{typo}.*bucket does not exist"):
            use()


def test_the_log_of_a_job_without_end_is_refused(bucket):
    with pytest.raises(InputError, match="a killed job would lose"):
        open_sink(f"{bucket}/features.jsonl")


def test_a_policy_for_one_prefix_is_enough(bucket, s3_proxy):
    name = bucket.removeprefix("s3://")

    def allows(method, target):
        is_listing = method == "GET" and re.match(rf"/{name}/?\?(.*&)?prefix=team/", target)
        return is_listing or target.startswith(f"/{name}/team/")

    with s3_proxy.policy(allows):
        store_parquet(StoragePath(f"{bucket}/team/day=1/0.parquet"), 200, 100)
        for path in ("team", "team/day=1", "team/day=*/*.parquet"):
            data = mt.data.files(f"{bucket}/{path}", **COLUMNS)
            assert len(data) == 200
        for options in ({}, {"overwrite": True}):
            trainer = trainer_of(deepfm(data), run_dir=f"{bucket}/team", **options).fit(data)
        assert_same_weights(mt.load(f"{bucket}/team").model, trainer.model)
        with pytest.raises(FileNotFoundError):
            StoragePath(f"{bucket}/team/absent").read_bytes()
        with pytest.raises(InputError, match="no such file"):
            mt.data.files(f"{bucket}/team/absent.csv", **COLUMNS)
        with pytest.raises(StorageError, match=r"other/run.* Access Denied"):
            trainer_of(deepfm(data), run_dir=f"{bucket}/other/run", resume=True)


def test_a_file_that_may_be_listed_but_not_read_is_not_taken_for_absent(bucket, s3_proxy):
    file = StoragePath(f"{bucket}/data/log.csv")
    file.write_bytes(b"x")
    with s3_proxy.policy(lambda _, target: "prefix=" in target), pytest.raises(StorageError, match="denied"):
        file.exists()


def test_an_outage_that_lasts_is_transient_and_never_an_empty_folder(bucket, s3_proxy, no_retries):
    data = stream(100)
    with s3_proxy.outage(), pytest.raises(TransientError, match=f"{bucket}/run/tickets cannot be listed"):
        trainer_of(deepfm(data), run_dir=f"{bucket}/run", resume=True)


def test_a_download_that_breaks_goes_on(bucket, s3_proxy):
    file, faults = StoragePath(f"{bucket}/file"), s3_proxy.faults
    file.write_bytes(CONTENT)
    s3_proxy.break_after(len(CONTENT) // 2)
    assert file.read_bytes() == CONTENT and s3_proxy.faults == faults + 1


def test_a_write_whose_answer_is_lost_is_stored(bucket, s3_proxy):
    file, faults = StoragePath(f"{bucket}/file"), s3_proxy.faults
    s3_proxy.lose_reply_to(b"PUT /")
    file.claim(CONTENT)
    assert file.read_bytes() == CONTENT and s3_proxy.faults == faults + 1


def test_a_file_that_is_replaced_while_it_is_read_is_not_spliced(bucket):
    file = StoragePath(f"{bucket}/file")
    file.write_bytes(CONTENT)
    with file.open_unbuffered() as stream:
        assert stream.read(10) == CONTENT[:10]
        file.write_bytes(CONTENT[::-1])
        with pytest.raises(StorageError, match="no longer exists"):
            stream.read(10)


def test_a_wrong_time_limit_is_named(monkeypatch):
    def refuse():
        raise ConnectionRefusedError

    monkeypatch.setenv(failures.RETRY_VARIABLE, "2m")
    with pytest.raises(InputError, match="RETRY_SECONDS=2m must be a number of seconds"):
        failures.retried("server", "file", "read", refuse)
