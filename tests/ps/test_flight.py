import dataclasses
import subprocess

import pytest

from monolith_torch.errors import InputError
from monolith_torch.ps.calls import Responder
from monolith_torch.ps.transport.flight import CERTIFIED_NAME, Credentials, FlightListener
from monolith_torch.ps.transport.interface import PeerLostError
from tests.ps.servers import OPEN, calling, listening

METHODS = {"pull": abs}


def certified(folder, name):
    """Made as docs/cluster.md says."""
    token, certificate, key = (str(folder / f"{name}.{part}") for part in ("token", "crt", "key"))
    (folder / token).write_text("a-secret\n")
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 365"
    subject = f"-subj /CN={CERTIFIED_NAME} -addext subjectAltName=DNS:{CERTIFIED_NAME}"
    command = [*request.split(), *subject.split(), "-keyout", key, "-out", certificate]
    subprocess.run(command, check=True, capture_output=True)
    return Credentials.read(token, certificate, key)


def test_only_a_caller_with_the_token_and_the_certificate_is_answered(tmp_path):
    ours, other = certified(tmp_path, "ours"), certified(tmp_path, "other")
    with listening(METHODS, credentials=ours) as addresses:
        with calling(addresses, dataclasses.replace(ours, key=None)) as caller:
            assert caller.call(0, "pull", -3) == 3
        for change, error, message in (
            ({"token": None}, InputError, "refused the token"),
            ({"token": "a-secre"}, InputError, "refused the token"),
            ({"certificate": None}, PeerLostError, "no answer"),
            ({"certificate": other.certificate}, PeerLostError, "no answer"),
        ):
            with (
                calling(addresses, dataclasses.replace(ours, **change)) as caller,
                pytest.raises(error, match=message),
            ):
                caller.call(0, "pull", -3)
    assert "a-secret" not in repr(ours)
    with pytest.raises(InputError, match="does the key match the certificate"):
        FlightListener(Responder(METHODS), "127.0.0.1:0", dataclasses.replace(ours, key=other.key))


@pytest.mark.parametrize(
    ("content", "cause"),
    [(None, "cannot read"), ("\n", "is empty"), ("one\ntwo", "one line"), ("é", "ASCII")],
)
def test_a_bad_token_file_is_named(tmp_path, content, cause):
    if content is not None:
        (tmp_path / "token").write_text(content)
    with pytest.raises(InputError, match=cause):
        Credentials.read(str(tmp_path / "token"), None, None)


def test_a_token_file_that_all_can_read_is_pointed_out(tmp_path, caplog):
    (tmp_path / "token").write_text("a-secret")
    for mode in (0o600, 0o644):
        (tmp_path / "token").chmod(mode)
        Credentials.read(str(tmp_path / "token"), None, None)
    assert caplog.text.count("chmod 600") == 1 and "a-secret" not in caplog.text


@pytest.mark.parametrize("host", ["0.0.0.0", "[::]", "0", "10.0.0.1"])
def test_beyond_loopback_a_listener_needs_a_token_or_leave_to_do_without(host, monkeypatch):
    monkeypatch.setattr(Credentials, "url", lambda *_: "grpc+tcp://127.0.0.1:0")  # whatever it is asked for
    with pytest.raises(InputError, match="is not on loopback"):
        FlightListener(Responder(METHODS), f"{host}:0", OPEN)
    for credentials in (Credentials("a-secret"), Credentials(insecure=True)):
        with FlightListener(Responder(METHODS), f"{host}:0", credentials) as listener:
            assert listener.port


def test_a_port_that_is_taken_is_refused():
    with listening(METHODS) as (address,), pytest.raises(InputError, match="is the port free"):
        FlightListener(Responder(METHODS), address, OPEN)
