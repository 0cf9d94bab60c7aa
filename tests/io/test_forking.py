import subprocess
import sys

import pytest

# fsspec empties its cache in a forked child, as Spark's launcher and a DataLoader's workers are.
FORK_AFTER_WRITING = """
import os, signal, sys
from monolith_torch.io import StoragePath

StoragePath(sys.argv[1]).write_bytes(b"written")
if child := os.fork():
    signal.signal(signal.SIGALRM, lambda *_: os.kill(child, signal.SIGKILL))
    signal.alarm(20)
    sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
os._exit(0)
"""


@pytest.mark.slow
def test_a_process_that_has_used_hdfs_can_fork(hdfs):
    assert subprocess.run([sys.executable, "-c", FORK_AFTER_WRITING, f"{hdfs.url}/forked"]).returncode == 0
