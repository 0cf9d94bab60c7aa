"""What the command line says on stderr: log lines, and errors as one line each."""

import logging
import re
import sys

from hydra.errors import MissingConfigException, OverrideParseException
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, OmegaConfBaseException
from tqdm import tqdm

from monolith_torch.extras import missing_extra


class _AboveTheBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING and ".kernels." not in record.name else ""
        tqdm.write(prefix + self.format(record), file=sys.stderr)


def show_logs(level: int = logging.INFO) -> None:
    logging.basicConfig(handlers=[_AboveTheBar()], format="%(message)s", force=True)
    logging.getLogger("monolith_torch").setLevel(level)
    logging.getLogger("HYDRA").setLevel(logging.INFO)
    # The client logs each retry. What comes of them is reported by our own errors.
    logging.getLogger("kafka").setLevel(logging.CRITICAL)


def one_line(error: BaseException) -> str:
    first = next(iter(str(error).splitlines()), type(error).__name__)
    if isinstance(error, MissingConfigException) and error.missing_cfg_file == "hydra/sweeper/optuna":
        return str(missing_extra("search", "hydra/sweeper=optuna", "its plugin is not installed"))
    if isinstance(error, MissingConfigException):
        options = f"; there are {', '.join(error.options)}" if error.options else ""
        return f"there is no config {error.missing_cfg_file!r}{options}"
    if isinstance(error, OverrideParseException):
        return (
            f"{error.override.removeprefix('++')} cannot be read as key=value ({first}). Each argument needs "
            """a key, and text with special characters needs inner quotes, as in 'key=["Price ($)"]'"""
        )
    cause = error if isinstance(error, OmegaConfBaseException) else error.__cause__
    if isinstance(cause, ConfigAttributeError | ConfigKeyError):
        return f"there is no key {cause.full_key}: --help lists the keys"
    if isinstance(cause, OmegaConfBaseException):
        return f"{cause.full_key}: {str(cause).splitlines()[0]}"
    return re.sub(r"\s*\n\s*", " ", str(error).strip()) or first
