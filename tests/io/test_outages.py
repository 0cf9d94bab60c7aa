"""Half a minute without the file system, for all that use it at once."""

import io
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import monolith_torch as mt
from monolith_torch.checkpoint.manifests import list_manifests
from monolith_torch.io import StoragePath
from monolith_torch.io.failures import RETRY_VARIABLE
from tests.serving.client import PREDICT, serving, step_of
from tests.serving.runs import predictions_of
from tests.training.runs import assert_same_weights, deepfm, stopping_after, trainer_of
from tests.waiting import wait_until

pytestmark = pytest.mark.slow

OUTAGE_SECONDS = 30
STEPS, STEPS_BEFORE = 60, 15
PROBE = {"user": list(range(50)), "item": list(range(50))}


@pytest.fixture(params=["s3", "hdfs"])
def place(request, monkeypatch):
    """A folder's URL, and a block in which its file system is gone."""
    if request.param == "s3":
        return request.getfixturevalue("bucket"), request.getfixturevalue("s3_proxy").outage
    hdfs = request.getfixturevalue("hdfs")
    monkeypatch.setenv(RETRY_VARIABLE, "400")  # starting it again comes on top, and is slow on a busy machine

    @contextmanager
    def killed():
        hdfs.stop(kill=True)
        try:
            yield
        finally:
            hdfs.start()

    return f"{hdfs.url}/outage", killed


def stored_data(url):
    random, content = np.random.default_rng(0), io.BytesIO()
    highs = {"user": 300, "item": 100, "y": 2}
    table = pa.table({name: random.integers(0, high, 100 * STEPS) for name, high in highs.items()})
    pq.write_table(table, content, row_group_size=1000)
    StoragePath(url).write_bytes(content.getvalue())
    return lambda: mt.data.files(url, ids=["user", "item"], labels=["y"])


def test_training_resuming_and_serving_ride_out_an_outage(place, caplog):
    root, outage = place
    read = stored_data(f"{root}/data.parquet")
    data = read()
    expected = trainer_of(deepfm(data)).fit(data, shuffle=False)
    stopped = deepfm(data)
    trainer_of(stopped, run_dir=f"{root}/resumed", stop=stopping_after(stopped, 5)).fit(data, shuffle=False)
    resumed, live = (
        deepfm(data),
        trainer_of(deepfm(data), run_dir=f"{root}/live", snapshot_every=5, sync_every=1),
    )
    is_down = threading.Event()

    def hold_until_it_is_down(module, _):
        if live.metrics["examples"] == 100 * STEPS_BEFORE:
            is_down.wait(300)

    def resume():
        return trainer_of(resumed, run_dir=f"{root}/resumed", resume=True).fit(read(), shuffle=False)

    def predictions():
        reply = client.post(PREDICT, json={"inputs": PROBE})
        assert reply.status_code == 200, reply.text
        return np.float32(reply.json()["outputs"])

    live.model.register_forward_pre_hook(hold_until_it_is_down)
    with ThreadPoolExecutor() as pool:
        training = pool.submit(live.fit, data, shuffle=False)
        wait_until(lambda: list_manifests(f"{root}/live/sync/bases") or training.done())
        with serving(f"{root}/live") as client:
            with outage():
                is_down.set()
                resuming, end = pool.submit(resume), time.monotonic() + OUTAGE_SECONDS
                while time.monotonic() < end:
                    assert len(predictions()) == 50
                    time.sleep(0.5)
                assert [each.result() for each in (training, resuming) if each.done()] == []
            training.result()
            resuming.result()
            wait_until(lambda: step_of(client) == STEPS)
            np.testing.assert_array_equal(predictions(), predictions_of(live, PROBE))

    assert "Trying again for up to" in caplog.text and "from the beginning" not in caplog.text
    for name in ("live", "resumed"):
        assert_same_weights(mt.load(f"{root}/{name}").model, expected.model)
