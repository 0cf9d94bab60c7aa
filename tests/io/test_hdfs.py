import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

import monolith_torch as mt
from monolith_torch.errors import StorageError, TransientError
from monolith_torch.io import StoragePath
from tests.training.runs import assert_same_weights, deepfm, stream, trainer_of
from tests.waiting import wait_until

pytestmark = pytest.mark.slow


@pytest.fixture(params=["url", "web_url"])
def folder(request, hdfs):
    folder = StoragePath(f"{getattr(hdfs, request.param)}/{uuid.uuid4().hex[:8]}")
    folder.make_folder()
    return folder


@pytest.fixture
def safe_mode(hdfs, folder):
    hdfs.admin("-safemode", "enter")
    yield
    hdfs.admin("-safemode", "leave")


def test_training_waits_for_the_end_of_safe_mode(hdfs, folder, safe_mode, caplog):
    data = stream(400)
    trainer = trainer_of(deepfm(data), run_dir=f"{folder}/run", snapshot_every=1)
    with ThreadPoolExecutor() as pool:
        training = pool.submit(trainer.fit, data)
        wait_until(lambda: "safe mode" in caplog.text or training.done())
        assert not training.done()
        hdfs.admin("-safemode", "leave")
        training.result()
    assert_same_weights(mt.load(f"{folder}/run").model, trainer.model)


def test_safe_mode_that_lasts_is_transient(folder, safe_mode, no_retries):
    with pytest.raises(TransientError, match=r"file cannot be written: .*safe mode"):
        (folder / "file").write_bytes(b"x")


@pytest.mark.parametrize(
    ("limit", "lift"), [("-setSpaceQuota", "-clrSpaceQuota"), ("-setQuota", "-clrQuota")]
)
def test_training_outlasts_a_full_quota(hdfs, folder, caplog, limit, lift):
    data, lifted = stream(1000), threading.Event()
    trainer = trainer_of(deepfm(data), run_dir=folder.url, snapshot_every=1, sync_every=1)

    def impose_and_lift_once_it_is_felt(module, _):
        if not trainer.metrics["examples"]:
            hdfs.admin(limit, "1", folder.path)
            with pytest.raises(StorageError, match=r"file cannot be written: .*[Qq]uota"):
                (folder / "file").write_bytes(b"x")
            assert not any("file" in name for name in folder.entries())
        if trainer.metrics["examples"] >= 500 and not lifted.is_set():
            wait_until(lambda: "A snapshot to" in caplog.text and "Publishing to" in caplog.text)
            hdfs.admin(lift, folder.path)
            lifted.set()

    trainer.model.register_forward_pre_hook(impose_and_lift_once_it_is_felt)
    trainer.fit(data)
    assert lifted.is_set()
    assert_same_weights(mt.load(folder.url).model, trainer.model)
