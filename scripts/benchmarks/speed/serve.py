"""`serve` under a load of ranking requests."""

import itertools
import selectors
import socket
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import httptools
import numpy as np
import orjson
import pyarrow as pa

import monolith_torch as mt
from scripts.benchmarks.speed.commands import finish, start
from scripts.benchmarks.speed.timing import Result, alone
from tests.criteo_file import write_criteo_file

CLIENTS, CANDIDATES = 16, 50
_TRAINED_ROWS, _ROUNDS = 20_000, 5
_LONE_REQUESTS, _LONE_ROUNDS = 25, 20
_HEAD = b"POST /v1/models/monolith:predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"


class _LoadClient:
    """One kept connection, with one request under way."""

    def __init__(self, line: socket.socket) -> None:
        self.line, self.parser = line, httptools.HttpResponseParser(self)
        line.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def send(self, number: int, body: bytes) -> None:
        self.number, self.answer, self.sent, self.seconds = number, b"", time.perf_counter(), 0.0
        self.line.sendall(_HEAD % len(body) + body)

    def on_body(self, part: bytes) -> None:
        self.answer += part

    def on_message_complete(self) -> None:
        self.seconds = time.perf_counter() - self.sent


def _load(address: tuple[str, int], bodies: Sequence[bytes], clients: int) -> tuple[float, list[float], Any]:
    """The seconds in all and of each request, and the scores. It takes a small part of one core."""
    unsent, latencies, answers = enumerate(bodies), [], [b""] * len(bodies)
    with ExitStack() as stack, selectors.DefaultSelector() as selector:
        everyone = [
            _LoadClient(stack.enter_context(socket.create_connection(address))) for _ in range(clients)
        ]
        began = time.perf_counter()
        for client, request in zip(everyone, unsent, strict=False):
            selector.register(client.line, selectors.EVENT_READ, client)
            client.send(*request)
        while len(latencies) < len(bodies):
            for key, _ in selector.select():
                client, received = key.data, key.data.line.recv(1 << 16)
                assert received, "the server has closed a connection"
                client.parser.feed_data(received)
                if client.seconds:
                    assert client.parser.get_status_code() == 200, client.answer
                    latencies.append(client.seconds)
                    answers[client.number] = client.answer
                    if following := next(unsent, None):
                        client.send(*following)
        seconds = time.perf_counter() - began
    return seconds, latencies, [next(iter(orjson.loads(answer).values())) for answer in answers]


@contextmanager
def _served(run_dir: Path) -> Iterator[tuple[str, int]]:
    with start("serve", f"run_dir={run_dir}", "port=0") as server:
        try:
            assert server.stdout
            url = next(line for line in server.stdout if line.startswith("Serving at"))
            yield "127.0.0.1", int(url.rpartition(":")[2])
        finally:
            server.kill()


def _measure(run_dir: Path, bodies: Sequence[bytes], what: str) -> list[Result]:
    [first_examples] = orjson.loads(bodies[0]).values()
    expected, tails = mt.load(run_dir).predict(first_examples), []
    with _served(run_dir) as address:

        def crowd(_: object) -> float:
            seconds, latencies, scores = _load(address, bodies, CLIENTS)
            np.testing.assert_allclose(scores[0], expected, atol=1e-5)
            tails.append(float(np.percentile(latencies, 99)))
            return seconds

        def lone(_: object) -> float:
            return float(np.median(_load(address, bodies[:_LONE_REQUESTS], 1)[1]))

        busy, idle = alone(crowd, range(1 + _ROUNDS)), alone(lone, range(1 + _LONE_ROUNDS))
    return [
        Result(f"`serve`, {what}: throughput, {CLIENTS} clients", busy, amount=len(bodies), unit="requests"),
        Result(f"`serve`, {what}: p99 latency, {CLIENTS} clients", tails[1:]),
        Result(f"`serve`, {what}: median latency, one client", idle),
    ]


def _candidates(data: Any, count: int) -> Iterator[pa.Table]:
    rows = pa.concat_tables(data.raw()).select(data.features.columns)
    starts = itertools.cycle(range(0, len(rows), CANDIDATES))
    return (rows.slice(first, CANDIDATES) for first in itertools.islice(starts, count))


def requests(scale: float) -> list[Result]:
    """One user's candidates as columns, and Criteo's rows."""
    count = max(int(400 * scale), 2 * CLIENTS)
    with tempfile.TemporaryDirectory() as scratch:
        narrow, wide, criteo = (Path(scratch, name) for name in ("narrow", "wide", "train.txt"))
        write_criteo_file(criteo, _TRAINED_ROWS)
        finish(start("train", "data=synthetic", f"data.rows={_TRAINED_ROWS}", f"run_dir={narrow}"))
        finish(start("train", "data=criteo", f"data.path={criteo}", f"run_dir={wide}"))
        by_column = [
            orjson.dumps({"inputs": rows.to_pydict() | {"user_id": rows["user_id"][0].as_py()}})
            for rows in _candidates(mt.data.synthetic(_TRAINED_ROWS), count)
        ]
        by_row = [
            orjson.dumps({"instances": rows.to_pylist()})
            for rows in _candidates(mt.data.criteo(criteo), count)
        ]
        return _measure(narrow, by_column, "3 fields") + _measure(wide, by_row, "39 fields")
