"""Running the command line in this process, which spares each test the import of torch."""

import json
import logging
import os
import sys
from unittest import mock

import torch

from monolith_torch.cli.main import main


def run(*arguments):
    """Whatever a command sets for its process is put back."""
    threads, logger = torch.get_num_threads(), logging.getLogger("monolith_torch")
    with (
        mock.patch.dict(os.environ),
        mock.patch.multiple(sys, argv=["monolith-torch"], path=[*sys.path]),
        mock.patch.object(logging.root, "handlers", []),
    ):
        try:
            main([str(argument) for argument in arguments])
        finally:
            torch.set_num_threads(threads)
            logger.setLevel(logging.NOTSET)


def train(run_dir, *arguments):
    run("train", f"run_dir={run_dir}", "progress=false", *arguments)
    return json.loads((run_dir / "metrics.json").read_text())
