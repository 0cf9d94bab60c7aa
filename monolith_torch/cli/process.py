"""What a command sets for the whole of its process, and a quick end to it."""

import atexit
import gc
import io
import os
import sys

import monolith_torch
from monolith_torch.garbage import COLLECTOR_THRESHOLD

# Between two collections of older objects: more than all the imports come to.
_YOUNG_COLLECTIONS = 100


def prepare() -> None:
    # PyTorch brings 300,000 lasting objects. Walking them again and again as they load takes seconds.
    gc.set_threshold(COLLECTOR_THRESHOLD, _YOUNG_COLLECTIONS)
    # As NumPy loads, its BLAS starts a thread for each core, which would spin for 2^28 cycles.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "16")


def end_quickly(status: int) -> None:
    """Once threads have ended and exit handlers have run, spare the second that torch takes to unload.

    Not where the user's code has run, or a file is open: either may count on its objects being finalized.
    """

    def end() -> None:
        if not (_has_users_code() or _has_open_file()):
            atexit.unregister(end)
            atexit._run_exitfuncs()
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(status)

    if "torch" in sys.modules:
        atexit.register(end)


def _has_users_code() -> bool:
    homes = tuple(os.path.join(each, "") for each in (sys.prefix, sys.base_prefix, *monolith_torch.__path__))
    files = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
    return any(isinstance(each, str) and os.path.isabs(each) and not each.startswith(homes) for each in files)


def _has_open_file() -> bool:
    """A temporary one has a number for its name, and the standard streams have "<stdout>" and the like."""
    writers = (each for each in gc.get_objects() if type(each) in (io.BufferedWriter, io.BufferedRandom))
    names = (getattr(each, "name", 0) for each in writers if each.raw and not each.closed)
    return any(not isinstance(name, int) and name not in ("<stdout>", "<stderr>") for name in names)
