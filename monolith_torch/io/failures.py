"""Classifying a back end's errors, and retrying the transient ones."""

import logging
import math
import os
import random
import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

from monolith_torch.errors import InputError, StorageError, TransientError

logger = logging.getLogger(__name__)

_Value = TypeVar("_Value")

RETRY_VARIABLE, _RETRY_SECONDS = "MONOLITH_STORAGE_RETRY_SECONDS", 120
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 3.0
# Calls this soon after retries ran out get a single try, so that cleaning up does not wait again.
_STILL_DOWN_SECONDS = 5.0

# By name, since the clients are optional. These are Python's, botocore's, aiohttp's and requests'.
_NETWORK_ERRORS = {
    *("ConnectionError", "TimeoutError", "IncompleteRead"),
    *("HTTPClientError", "IncompleteReadError", "ResponseParserError"),
    *("ClientConnectionError", "ClientPayloadError"),
    *("ChunkedEncodingError", "Timeout"),
}
_BUSY_STATUSES = {408, 429, 500, 502, 503, 504}
_PASSING_S3_CODES = {
    *("RequestTimeout", "OperationAborted", "ConditionalRequestConflict"),
    *("NoSuchUpload", "IncompleteBody"),
}
# Hadoop's errors arrive as text: the name of a Java class, or of a kind of the native client's.
_PASSING_HADOOP_TEXT = re.compile(
    r"(SafeMode|Standby|Retriable|NotReplicatedYet|RecoveryInProgress|AlreadyBeingCreated|LeaseExpired"
    r"|BlockMissing|Connect|SocketTimeout|EOF)Exception|in safe mode|in startup mode|still not started"
    r"|could only be (written|replicated) to|Failed to find datanode|datanodes .* are bad"
    r"|^(DataTransferError|BlocksNotFound|IOError)\b|^OperationFailed.*(in time|[Pp]ipeline|[Dd]ata[Nn]ode)"
)

_gave_up_at: dict[str, float] = {}
_stop: ContextVar[threading.Event] = ContextVar("stop")


@contextmanager
def explained(name: str, action: str) -> Iterator[None]:
    """Translate the errors of a back end's calls. `action` completes the message "`name` cannot be ...".

    A missing path raises FileNotFoundError, a path below a file NotADirectoryError, and a missing bucket
    InputError. Anything else is a TransientError or a StorageError. Wrap only the back end's calls in this.
    """
    try:
        yield
    except (InputError, StorageError, TransientError, MemoryError):
        raise
    except Exception as error:
        raise _ours(error, f"{name} cannot be {action}: {_reason(error)}") from error


def retried(server: str, name: str, action: str, call: Callable[[], _Value]) -> _Value:
    """Make an idempotent call, and retry it with backoff while it fails transiently and time is left."""
    pause, failed_at = _FIRST_PAUSE, None
    is_down = time.monotonic() < _gave_up_at.get(server, -math.inf) + _STILL_DOWN_SECONDS
    while True:
        try:
            with explained(name, action):
                value = call()
        except TransientError as error:
            seconds, now = 0 if is_down else _retry_seconds(), time.monotonic()
            if failed_at is None and seconds:
                logger.warning("%s. Trying again for up to %g s.", str(error), seconds)
            failed_at = failed_at or now
            if now - failed_at >= seconds:
                _gave_up_at[server] = now
                raise
            # At random, so that many clients do not all return at once.
            if _stop.get(threading.Event()).wait(pause * random.SystemRandom().uniform(0.5, 1)):
                raise
            pause = min(2 * pause, _LONGEST_PAUSE)
        else:
            if failed_at is not None:
                logger.info(
                    "%s was %s successfully after %.0f s.", name, action, time.monotonic() - failed_at
                )
            return value


@contextmanager
def retrying_until(stop: threading.Event) -> Iterator[None]:
    """In this block, a call stops waiting for its file system once `stop` is set."""
    token = _stop.set(stop)
    try:
        yield
    finally:
        _stop.reset(token)


def _retry_seconds() -> float:
    text = os.environ.get(RETRY_VARIABLE) or str(_RETRY_SECONDS)
    if not re.fullmatch(r"\d+(\.\d+)?", text):
        raise InputError(f"{RETRY_VARIABLE}={text} must be a number of seconds")
    return float(text)


def _ours(error: Exception, message: str) -> Exception:
    # A client may wrap the error that tells: to s3fs, a missing bucket is a missing file.
    for fault in filter(None, (error, error.__cause__)):
        if _reply(fault)[1] == "NoSuchBucket":
            return InputError(message)
        if _may_pass(fault):
            return TransientError(message)
    if isinstance(error, NotADirectoryError) or "(is not a directory)" in message:
        return NotADirectoryError(message)
    return FileNotFoundError(message) if isinstance(error, FileNotFoundError) else StorageError(message)


def _may_pass(error: BaseException) -> bool:
    (status, code), text = _reply(error), _first_line(error)
    if "CERTIFICATE_VERIFY_FAILED" in text:
        return False
    return (
        not _NETWORK_ERRORS.isdisjoint(kind.__name__ for kind in type(error).__mro__)
        or status in _BUSY_STATUSES
        or code in _PASSING_S3_CODES
        or (isinstance(error, RuntimeError) and bool(_PASSING_HADOOP_TEXT.search(text)))
        # The native HDFS client gives each fault of a socket as a bare OSError.
        or (type(error) is OSError and error.errno is None)
    )


def _reply(error: BaseException) -> tuple[int | None, str | None]:
    """The HTTP status and S3's code, where a server has answered."""
    reply = getattr(error, "response", None)
    if isinstance(reply, dict):
        return reply.get("ResponseMetadata", {}).get("HTTPStatusCode"), reply.get("Error", {}).get("Code")
    return getattr(reply, "status_code", getattr(error, "status", None)), None


def _first_line(error: BaseException) -> str:
    """Without the Java stack that follows, whose line ends may be escaped."""
    return re.split(r"\n|\\n", str(error).strip())[0]


def _reason(error: Exception) -> str:
    text = getattr(error, "strerror", None) or _first_line(error) or type(error).__name__
    text = re.sub(r'^RPCError\("[\w.]*?(\w+)", "', r"\1: ", str(text))
    # Requests puts the cause last, after the whole of the URL.
    text = re.sub(r"Max retries exceeded with url: .*: (\[Errno[^\"']*).*", r"\1", text)
    return text[:300].rstrip(".")
