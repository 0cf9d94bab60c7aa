"""All that we need of kafka-python beyond its public API. pyproject.toml bounds its version for this."""

import ssl
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from typing import Any

from monolith_torch.extras import needs_extra

with needs_extra("kafka"):
    from kafka import KafkaConsumer, KafkaProducer, TopicPartition, errors
    from kafka.consumer.fetcher import Fetcher
    from kafka.net.compat import KafkaNetClient
    from kafka.net.manager import KafkaConnectionManager
    from kafka.net.selector import NetworkSelector
    from kafka.record.default_records import DefaultRecord, DefaultRecordBatch

_RECORDS_A_RUN = 2048
_SASL_ERRORS = (
    errors.SaslAuthenticationFailedError,
    errors.UnsupportedSaslMechanismError,
    errors.IllegalSaslStateError,
)


class _NetClient(KafkaNetClient):
    def await_ready(self, node_id: Any, timeout_ms: float = 30_000) -> bool:
        try:
            return super().await_ready(node_id, timeout_ms)
        except errors.KafkaConnectionError:
            # On the error, a producer that has lost its coordinator drops the request and waits for ever.
            return False


class Network:
    """The `kafka_client` of one consumer, producer or admin client.

    The library's own lets a request for metadata create the topic. And it retries a refused login until
    the time is up, and then tells only of the timeout. `secrets` are settings that only the connections get.
    """

    def __init__(self, secrets: Mapping[str, Any]) -> None:
        self._secrets = secrets
        self.last_failure: BaseException | None = None
        self._client: KafkaNetClient | None = None

    def __call__(self, **settings: Any) -> KafkaNetClient:
        network = self

        class Manager(KafkaConnectionManager):
            def get_connection(self, node_id: Any, *arguments: Any, **keywords: Any) -> Any:
                if node_id is not None and not self.cluster.broker_metadata(node_id):
                    # Metadata from the moment that a broker is fenced may still name it as a leader. The
                    # library's own error would end a poll, and drop the records that it was to return.
                    self.cluster.request_update()
                    raise errors.NodeNotReadyError(node_id)
                if not self.cluster.is_bootstrap(node_id):
                    return super().get_connection(node_id, *arguments, **keywords)
                if network.last_failure and refusal(network.last_failure):
                    raise network.last_failure
                connection = super().get_connection(node_id, *arguments, **keywords)
                connection.close_future.add_errback(lambda error: setattr(network, "last_failure", error))
                return connection

            async def _build_transport(self, node: Any, timeout_at: float | None = None) -> Any:
                transport = await super()._build_transport(node, timeout_at)
                if self.cluster.is_bootstrap(node.node_id):
                    transport._sock_recv = partial(_data_before_end, transport._sock_recv)
                return transport

        net = NetworkSelector(**settings)
        self._client = _NetClient(net, Manager(net, **{**settings, **self._secrets}))
        self._client.cluster.config["allow_auto_create_topics"] = False
        return self._client

    def close(self) -> None:
        """A client that fails to start leaves its thread running."""
        if self._client:
            self._client.close()


def _data_before_end(receive: Callable[[], tuple[bytes, Any]]) -> tuple[bytes, Any]:
    """A broker hangs up right after it refuses a login. Read together, the library drops the refusal."""
    data, error = receive()
    return data, None if data else error


def refusal(error: BaseException) -> str | None:
    """Why SASL or TLS turned a connection down, if one of them did. Trying again would not help."""
    if isinstance(error, _SASL_ERRORS):
        return f"the broker refused the login: check kafka.sasl_* ({error})"
    for cause in error.__context__, *error.args:
        # An end of file is also how a broker that is stopping ends a handshake.
        if isinstance(cause, ssl.SSLError) and not isinstance(
            cause, ssl.SSLEOFError | ssl.SSLZeroReturnError
        ):
            return f"TLS failed: check kafka.ssl_cafile and the other kafka.ssl_* ({cause})"
    return None


class _PartitionRecords(Fetcher.PartitionRecords):
    def _contains_abort_marker(self, batch: Any) -> bool:
        try:
            return super()._contains_abort_marker(batch)
        except StopIteration:
            # Compaction removes a transaction's marker, and may keep the batch that held it.
            return False


def allow_emptied_markers(consumer: KafkaConsumer) -> None:
    consumer._fetcher.PartitionRecords = _PartitionRecords


class WholeBatch(DefaultRecordBatch):
    """A record batch that the library takes for one record, whose value it is. So the library checks its
    CRC, drops it if it was aborted and moves the position past it, and makes no object of what it holds.
    """

    __slots__ = ()

    def __iter__(self) -> Iterator[DefaultRecord]:
        self._maybe_uncompress()
        yield DefaultRecord(0, self.last_offset, 0, 0, None, (self,), [])

    @property
    def body(self) -> memoryview:
        """Its records, end to end."""
        return memoryview(self._buffer)[self._pos :]


@dataclass
class Run:
    """About `count` of a partition's records, from `offset` on.

    A part is a `WholeBatch`, or a single record in the format from before Kafka 0.11.
    """

    topic: str
    partition: int
    offset: int
    parts: list[Any] = field(default_factory=list)
    count: int = 0

    def records(self) -> Iterator[Any]:
        """One by one, as the library reads them."""
        for part in self.parts:
            records = iter(part.__next__, None) if isinstance(part, WholeBatch) else [part]
            yield from (record for record in records if record.offset >= self.offset)


class _PartitionRuns(_PartitionRecords):
    def _unpack_records(self, partition: Any, fetched: Any, *_: Any) -> Iterator[Run]:
        def next_batch() -> Any:
            batch = fetched.next_batch()
            if type(batch) is DefaultRecordBatch:
                batch.__class__ = WholeBatch
            return batch

        run = Run(partition.topic, partition.partition, self.fetch_offset)
        messages = super()._unpack_records(partition, SimpleNamespace(next_batch=next_batch), None, None)
        try:
            for message in messages:
                if message.offset < run.offset:
                    continue
                if type(message.value) is tuple:
                    run.parts.append(batch := message.value[0])
                    run.count += min(batch.records_count, message.offset + 1 - run.offset)
                else:
                    run.parts.append(message)
                    run.count += 1
                if run.count >= _RECORDS_A_RUN:
                    yield run
                    run = Run(run.topic, run.partition, message.offset + 1)
        except Exception:
            if run.parts:
                yield run  # the position is past it already
            raise
        if run.parts:
            yield run


def poll_in_runs(consumer: KafkaConsumer) -> None:
    """Have `consumer.poll` give a `Run` where it would give a record."""
    consumer._fetcher.PartitionRecords = _PartitionRuns


def are_unstable(consumer: KafkaConsumer, partitions: list[TopicPartition]) -> bool:
    """Whether an open transaction holds their offsets. `committed` times out as if the broker were away."""
    try:
        consumer._net.run(consumer._coordinator._send_offset_fetch_request, partitions)
    except errors.RetriableError as error:
        return isinstance(error, errors.UnstableOffsetCommitError)
    return False


def abort_in(producer: KafkaProducer, partitions: list[TopicPartition]) -> None:
    """Abort a transaction that names `partitions` and writes no record to them."""
    producer.begin_transaction()
    manager = producer._transaction_manager
    with manager._lock:
        manager._new_partitions_in_transaction.update(partitions)
        manager._enqueue_request(request := manager._add_partitions_to_transaction_handler())
    producer._sender.wakeup()
    request.result.wait()
    producer.abort_transaction()


def close_producer(producer: KafkaProducer) -> None:
    """Give up on whatever is undelivered."""
    # `close` alone waits for those records, and after a timeout leaves its thread retrying them for ever.
    producer._sender.force_close()
    with suppress(errors.KafkaError):
        producer.close(timeout=1)
