"""The commands as processes that a test may kill."""

import json
import subprocess
import sys
from contextlib import contextmanager


def command_line(command, settings):
    code = f"""
import json,sys,signal,threading,logging
logging.basicConfig(level="INFO",format="%(asctime)s %(process)d %(message)s");logging.getLogger("kafka").setLevel("CRITICAL")
from monolith_torch.streaming import {command}
s=json.loads(sys.argv[1]); s["kafka"]={{k[6:]:s.pop(k) for k in list(s) if k.startswith("kafka.")}}
stop=threading.Event(); signal.signal(15,lambda *a:stop.set())
print({command}(**s,stop=stop))"""
    return [sys.executable, "-c", code, json.dumps(settings, default=str)]


@contextmanager
def running(command, settings):
    """The process, which gets `kill -9` when the block ends."""
    with subprocess.Popen(command_line(command, settings)) as process:
        try:
            yield process
        finally:
            process.kill()


def run(command, settings):
    return subprocess.run(
        command_line(command, settings), check=True, stdout=subprocess.PIPE, text=True
    ).stdout
