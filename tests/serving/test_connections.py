"""Clients that are slow, silent or many."""

import json
import socket
import threading
from contextlib import ExitStack, suppress

import pytest

from monolith_torch.serving.http import connections, limits, query, scorer
from tests.serving.client import PREDICT, connect, metrics_of, serving
from tests.waiting import wait_until

ROW = {"user": 7, "item": 50, "tags": [1, 2], "price": 3.0}
BODY = json.dumps({"instances": [ROW]}).encode()
HEALTH = b"GET /healthz HTTP/1.1\r\nHost: x\r\n\r\n"


def head(length):
    return f"POST {PREDICT} HTTP/1.1\r\nHost: x\r\nContent-Length: {length}\r\n\r\n".encode()


@pytest.fixture
def opened():
    """Opens a connection to a client's server, and sends so much on it."""
    with ExitStack() as stack:

        def open_one(client, sent=b""):
            line = stack.enter_context(socket.socket())
            line.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            line.settimeout(60)
            line.connect((client.base_url.host, client.base_url.port))
            with suppress(ConnectionError):
                line.sendall(sent)
            return line

        yield open_one


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(connections, "_PATIENCE_SECONDS", 2.0)


@pytest.fixture
def held_up(monkeypatch):
    """No request is scored until this is set."""
    monkeypatch.setattr(scorer, "_BRIEF_BYTES", 0)
    go, parse = threading.Event(), query.Query.parse
    monkeypatch.setattr(query.Query, "parse", lambda *arguments: go.wait(60) and parse(*arguments))
    return go


def until_closed(line):
    received = b""
    with suppress(ConnectionResetError):
        while more := line.recv(2**16):
            received += more
    return received


def dropped(client, reason):
    return metrics_of(client)["monolith_dropped_connections_total", reason]


def check_that_a_newcomer_is_answered(client, body=BODY):
    with connect(client.base_url) as new:
        assert new.get("/healthz").status_code == new.post(PREDICT, content=body).status_code == 200


def test_idle_connections_give_way_to_new_ones(run_dir, opened, monkeypatch):
    monkeypatch.setattr(connections, "_PATIENCE_SECONDS", 600)
    with serving(run_dir) as client:
        idle = [opened(client) for _ in range(1030)]
        check_that_a_newcomer_is_answered(client)
        assert until_closed(idle[0]) == b""
        idle[-1].sendall(HEALTH)
        assert idle[-1].recv(12) == b"HTTP/1.1 200"
        assert 7 <= dropped(client, "connections") <= 8


def test_a_client_that_falls_silent_is_dropped(run_dir, opened, impatient):
    with serving(run_dir) as client:
        starts = b"", HEALTH[:-4], head(2**22) + b" " * 2**21, HEALTH + HEALTH[:5]
        answers = [until_closed(line) for line in [opened(client, start) for start in starts]]
    assert [answer[9:12] for answer in answers] == [b"", b"408", b"408", b"200"]
    assert all(answer.endswith(b'{"error":"the request came too slowly"}') for answer in answers[1:])


@pytest.mark.parametrize("start", [HEALTH[:-4], head(2**20)], ids=["headers", "body"])
def test_a_trickle_does_not_keep_a_connection(run_dir, opened, impatient, start):
    with serving(run_dir) as client:
        line = opened(client, start)

        def is_closed_after_a_byte():
            with suppress(ConnectionError):
                return not line.send(b"x")
            return True

        wait_until(is_closed_after_a_byte)
        assert dropped(client, "timeout") == 1


def test_a_client_that_does_not_read_is_dropped(run_dir, opened, impatient):
    body = json.dumps({"inputs": ROW | {"tags": None, "item": [50] * 400_000}}).encode()
    with serving(run_dir, max_batch=400_000, max_body_mb=64) as client:
        # The answers are more than the system buffers.
        line = opened(client, (head(len(body)) + body) * 2)
        wait_until(lambda: dropped(client, "timeout"))
        assert 0 < until_closed(line).count(b",") < 800_000


def test_the_time_that_the_server_takes_is_not_held_against_a_client(run_dir, opened, impatient, held_up):
    with serving(run_dir) as client:
        waiting = opened(client, head(len(BODY)) + BODY)
        assert until_closed(opened(client)) == b""
        held_up.set()
        assert waiting.recv(12) == b"HTTP/1.1 200"


def test_stalled_uploads_give_way_to_one_that_goes_on(run_dir, opened, monkeypatch):
    monkeypatch.setattr(connections, "_PATIENCE_SECONDS", 600)
    monkeypatch.setattr(limits, "_LEAST_BUFFERED_BYTES", 0)
    with serving(run_dir, max_body_mb=1) as client:
        stalled = [opened(client, head(2**20) + b" " * (2**20 - 1)) for _ in range(32)]
        wait_until(lambda: dropped(client, "memory") >= 32 - 8)
        check_that_a_newcomer_is_answered(client, BODY.ljust(2**20))
        assert until_closed(stalled[0])[9:12] in (b"503", b"")
        assert dropped(client, "memory") < 32
        for line in stalled:
            line.close()


@pytest.mark.parametrize(("size", "room"), [(2**20, 8), (len(BODY), 10)], ids=["bytes", "requests"])
def test_only_so_much_waits_to_be_scored(run_dir, opened, monkeypatch, held_up, size, room):
    monkeypatch.setattr(limits, "_LEAST_BUFFERED_BYTES", 0)
    monkeypatch.setattr(scorer, "_MOST_WAITING", 10)
    with serving(run_dir, max_body_mb=1) as client:
        lines = []
        for _ in range(12):
            lines.append(opened(client, head(size) + BODY.ljust(size)))
            assert client.get("/healthz").status_code == 200
        wait_until(lambda: metrics_of(client).get(("monolith_request_seconds_count", "503")) == 12 - room)
        held_up.set()
        assert sorted(line.recv(12)[9:] for line in lines) == [b"200"] * room + [b"503"] * (12 - room)
        check_that_a_newcomer_is_answered(client)


def test_headers_and_pipelines_have_limits(run_dir, opened):
    with serving(run_dir) as client:
        for sent in HEALTH[:-4] + b"x" * 70_000, HEALTH[:-2] + b"a: b\r\n" * 200, HEALTH * 100:
            assert until_closed(opened(client, sent))[9:12] == b"400"
        last = HEALTH[:-2] + b"Connection: close\r\nCookie: " + b"x" * 30_000 + b"\r\n\r\n"
        assert until_closed(opened(client, HEALTH * 63 + last)).count(b"HTTP/1.1 200") == 64
