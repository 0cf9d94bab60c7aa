import errno
import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from monolith_torch.errors import CorruptFileError, InputError, StorageError, TransientError
from monolith_torch.ps import calls, messages
from monolith_torch.ps.calls import Responder
from monolith_torch.ps.messages import Failure, Pending, Request, pack, unpack
from tests.ps.servers import calling, listening

ARRAYS = arrays.arrays(st.sampled_from(["i8", "f4", "f2", "?"]), arrays.array_shapes(min_side=0, max_dims=2))


@given(st.lists(ARRAYS, max_size=4), st.text())
def test_a_message_gives_back_what_was_packed(sent, text):
    received, echo = unpack(pack((sent, text)))
    assert echo == text
    assert [(a.dtype, a.shape, a.tobytes()) for a in received] == [
        (a.dtype, a.shape, a.tobytes()) for a in sent
    ]


def test_a_message_that_is_too_long_is_refused(monkeypatch):
    monkeypatch.setattr(messages, "MOST_BYTES", 1000)
    with pytest.raises(InputError, match="under 2 GiB"):
        pack(np.zeros(200))


def test_a_damaged_message_is_answered_with_an_error():
    responder, whole = Responder({"pull": len}), pack(Request("channel", 0, "pull", [np.arange(5)]))
    for damaged in (whole[:0], whole[:5], whole[:-8], np.full(64, 255, np.uint8)):
        assert isinstance(unpack(responder(damaged)), Failure)
    assert unpack(responder(whole)) == 5


@pytest.mark.parametrize("method", ["push", "assign"])
def test_a_call_runs_once_however_often_it_is_sent(method):
    seen = []
    responder = Responder({method: lambda value: seen.append(value) or value})

    def send(channel, number):
        while isinstance(
            reply := unpack(responder(pack(Request(channel, number, method, [number])))), Pending
        ):
            pass
        return reply

    assert [send("a", 1), send("a", 1), send("b", 1), send("a", 2)] == [1, 1, 1, 2]
    assert "given up" in send("a", 1).message
    assert seen == [1, 1, 2]


def test_a_slow_call_is_pending_and_holds_up_no_other(monkeypatch):
    monkeypatch.setattr(calls, "_PENDING_SECONDS", 0.01)
    release = threading.Event()
    responder = Responder({"upload": release.wait})
    assert unpack(responder(pack(Request("channel", 0, "upload", [60])))) == Pending()
    with listening({"upload": release.wait, "pull": release.set}) as addresses, calling(addresses) as caller:
        (upload,) = caller.begin_each("upload", [[60]])
        caller.call(0, "pull")
        assert upload.result() is True


def test_all_servers_are_called_at_once():
    barrier = threading.Barrier(3, timeout=60)
    with listening(*[{"pull": barrier.wait}] * 3) as addresses, calling(addresses) as caller:
        assert sorted(caller.call_all("pull")) == [0, 1, 2]


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        (CorruptFileError("a cause"), CorruptFileError),
        (InputError("a cause"), InputError),
        (OSError(errno.ENOSPC, "a cause"), OSError),
        (StorageError(errno.EDQUOT, "a cause"), StorageError),
        (TransientError("a cause"), TransientError),
        (KeyError("a cause"), RuntimeError),
    ],
)
def test_an_error_reaches_the_caller_and_names_its_server(error, kind):
    def fail():
        raise error

    with listening({"stage": int}, {"stage": fail}) as addresses, calling(addresses) as caller:
        with pytest.raises(kind, match=r"(?s)a cause.*on server 1") as raised:
            caller.call_all("stage")
        assert type(raised.value) is kind
        assert getattr(raised.value, "errno", None) == getattr(error, "errno", None)
        with pytest.raises(InputError, match="no method 'eval'"):
            caller.call(0, "eval")
