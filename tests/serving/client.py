"""Servers in this process or in their own, and plain HTTP to them."""

import subprocess
import sys
from contextlib import contextmanager

import httpx
from prometheus_client.parser import text_string_to_metric_families

from monolith_torch.serving.http.options import ServerOptions
from monolith_torch.serving.http.server import model_server

PREDICT = "/v1/models/monolith:predict"


def connect(url):
    return httpx.Client(base_url=url, timeout=60, trust_env=False)


@contextmanager
def serving(run_dir, credentials=None, port=0, **settings):
    options = ServerOptions(run_dir, port=port, poll_every=0.01, **settings)
    with model_server(options, credentials) as url, connect(url) as client:
        yield client


@contextmanager
def command(*arguments):
    """`monolith-torch serve` and its address. It gets `kill -9` when the block ends."""
    line = [sys.executable, "-m", "monolith_torch", "serve", "poll_every=0.02", *arguments]
    with subprocess.Popen(line, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process, process.stdout.readline().split()[-1]
        finally:
            process.kill()


def step_of(client):
    return client.get("/healthz").json().get("step")


def metrics_of(client):
    families = text_string_to_metric_families(client.get("/metrics").text)
    return {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}
