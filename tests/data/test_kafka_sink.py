import gzip
import logging
from concurrent.futures import ThreadPoolExecutor

import pytest

from monolith_torch.data.kafka.sink import open_sink
from monolith_torch.errors import InputError, TransientError
from monolith_torch.live.noida import Noida
from monolith_torch.live.topics import create_topics
from tests.streaming.topics import read_messages


def test_threads_write_to_a_topic_and_a_key_keeps_to_its_partition(new_topic):
    url = new_topic(partitions=3)
    with open_sink(url) as sink, ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: sink.write(b"%d" % n, f"key {n % 20}"), range(500)))
    messages = read_messages(url)
    assert sorted(int(message.value) for message in messages) == list(range(500))
    assert len({(message.key, message.partition) for message in messages}) == 20


def test_a_record_that_cannot_be_delivered_is_an_error(tmp_path, caplog):
    caplog.set_level(logging.CRITICAL)
    with Noida(tmp_path) as broker:
        [url] = create_topics(broker.address, "log")
        sink = open_sink(url, {"request_timeout_ms": 300, "delivery_timeout_ms": 500})
        with pytest.raises(InputError, match="larger than the maximum"):
            sink.write(b" " * 2_000_000)
    sink.write(b"{}")
    with pytest.raises(TransientError, match=url):
        sink.close()


def test_a_file_is_added_to_even_after_half_a_line(tmp_path):
    path = tmp_path / "new" / "log.jsonl"
    with open_sink(path) as sink:
        sink.write(b"{}")
    path.write_bytes(path.read_bytes() + b'{"ha')
    with open_sink(path) as sink:
        sink.write(b'{"a":1}')
        sink.flush()
        assert path.read_bytes() == b'{}\n{"ha\n{"a":1}\n'
    with open_sink(path, append=False):
        assert path.read_bytes() == b""


def test_the_suffix_compresses_or_refuses(tmp_path):
    for _ in range(2):
        with open_sink(tmp_path / "log.jsonl.gz") as sink:
            sink.write(b"{}")
    assert gzip.decompress((tmp_path / "log.jsonl.gz").read_bytes()) == b"{}\n{}\n"
    with pytest.raises(InputError, match="JSON Lines"):
        open_sink(tmp_path / "log.parquet")


@pytest.mark.slow
def test_a_sink_that_is_not_idempotent_outlives_a_rejected_record(new_topic):
    url = new_topic(configs={"max.message.bytes": "1000"})
    with open_sink(url, idempotent=False) as sink:
        sink.write(b" " * 2000, "a")
        with pytest.raises(InputError, match="MessageSizeTooLarge"):
            sink.flush()
        sink.write(b"{}", "a")
    assert [message.value for message in read_messages(url)] == [b"{}"]
