"""`serve` under a load of ranking requests, beside the last release on the same run."""

import functools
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
from scripts.benchmarks.speed.release import OUR_TREE, RELEASE, finish, release_tree, start
from scripts.benchmarks.speed.timing import OURS, Result, in_turn
from tests.criteo_file import write_criteo_file

CLIENTS, CANDIDATES = 16, 50
_TRAINED_ROWS, _ROUNDS = 20_000, 5
_LONE_REQUESTS, _LONE_ROUNDS = 25, 20  # short turns, so that both meet the same machine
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
def _served(tree: Path, run_dir: Path) -> Iterator[tuple[str, int]]:
    with start(tree, "serve", f"run_dir={run_dir}", "port=0") as server:
        try:
            assert server.stdout
            url = next(line for line in server.stdout if line.startswith("Serving at"))
            yield "127.0.0.1", int(url.rpartition(":")[2])
        finally:
            server.kill()


def _compare(release: Path, run_dir: Path, bodies: Sequence[bytes], what: str) -> list[Result]:
    tails: dict[str, list[float]] = {OURS: [], RELEASE: []}
    scores = {}
    with _served(OUR_TREE, run_dir) as ours, _served(release, run_dir) as theirs:
        addresses = {OURS: ours, RELEASE: theirs}

        def crowd(name: str, _: object) -> float:
            seconds, latencies, scores[name] = _load(addresses[name], bodies, CLIENTS)
            tails[name].append(float(np.percentile(latencies, 99)))
            return seconds

        def lone(name: str, _: object) -> float:
            return float(np.median(_load(addresses[name], bodies[:_LONE_REQUESTS], 1)[1]))

        busy, alone = (
            in_turn({name: functools.partial(way, name) for name in addresses}, range(1 + rounds))
            for way, rounds in ((crowd, _ROUNDS), (lone, _LONE_ROUNDS))
        )
    np.testing.assert_allclose(scores[OURS], scores[RELEASE], atol=1e-5)
    work = f"`serve`, {CLIENTS} clients with {CANDIDATES} candidates each, {what}"
    return [
        Result(work, RELEASE, 3, busy[OURS], busy[RELEASE], len(bodies), "requests"),
        Result(f"Their p99, {what}", RELEASE, 1, tails[OURS][1:], tails[RELEASE][1:]),
        Result(f"A lone request, {what}", RELEASE, 1, alone[OURS], alone[RELEASE]),
    ]


def _candidates(data: Any, count: int) -> Iterator[pa.Table]:
    rows = pa.concat_tables(data.raw()).select(data.features.columns)
    starts = itertools.cycle(range(0, len(rows), CANDIDATES))
    return (rows.slice(first, CANDIDATES) for first in itertools.islice(starts, count))


def requests(scale: float) -> list[Result]:
    """One user's candidates as columns, and Criteo's rows. The release trains, since it cannot read ours."""
    count = max(int(400 * scale), 2 * CLIENTS)
    with release_tree() as release, tempfile.TemporaryDirectory() as scratch:
        narrow, wide, criteo = (Path(scratch, name) for name in ("narrow", "wide", "train.txt"))
        write_criteo_file(criteo, _TRAINED_ROWS)
        finish(start(release, "train", "data=synthetic", f"data.rows={_TRAINED_ROWS}", f"run_dir={narrow}"))
        finish(start(release, "train", "data=criteo", f"data.path={criteo}", f"run_dir={wide}"))
        by_column = [
            orjson.dumps({"inputs": rows.to_pydict() | {"user_id": rows["user_id"][0].as_py()}})
            for rows in _candidates(mt.data.synthetic(_TRAINED_ROWS), count)
        ]
        by_row = [
            orjson.dumps({"instances": rows.to_pylist()})
            for rows in _candidates(mt.data.criteo(criteo), count)
        ]
        return _compare(release, narrow, by_column, "3 fields") + _compare(release, wide, by_row, "39 fields")
