"""The errors that a user can act on. The command line prints them as one line, with no traceback."""


class InputError(ValueError):
    """A file, record, argument or setting is invalid. The message names it and the cause.

    Retrying does not help until the input is corrected.
    """


class CorruptFileError(InputError):
    """A stored file is missing, or does not match its manifest."""


class DivergedError(InputError):
    """Training has diverged, most likely because a learning rate is too high."""


class TakenOverError(InputError):
    """Another trainer or dump job has written to the same folder."""


class RolledBackError(InputError):
    """The run was rolled back to before files that its trainer has been given, so it must be resumed."""


class TransientError(OSError):
    """A Kafka broker or a file system is temporarily unavailable. The same call may succeed later."""


class StorageError(OSError):
    """A file system has denied access or failed permanently. The message names the path and the cause."""


class MissingExtraError(ImportError):
    """An optional dependency is not installed. The message names the extra that brings it."""


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]


def check_count(name: str, value: object) -> None:
    if not isinstance(value, int) or value < 1:
        raise InputError(f"{name}={value!r} must be a whole number, at least 1")
