"""Train each variant of an experiment with each seed, and leave a table and a plot in run_dir.

    python -m scripts.experiments experiment=collisions data=movielens data.path=ml-1m.zip run_dir=runs/a

The experiments are the files in configs/experiment. The data, model, table, optimizer and schedule keys are
those of `monolith-torch train`.
"""

import sys

from hydra.errors import HydraException
from omegaconf.errors import OmegaConfBaseException

from monolith_torch.cli.messages import one_line
from monolith_torch.errors import InputError
from scripts.experiments.runner import run

if __name__ == "__main__":
    if not sys.argv[1:] or {"-h", "--help"} & set(sys.argv):
        print(__doc__)
        sys.exit()
    try:
        print(run(sys.argv[1:]).table())
    except (InputError, FloatingPointError, OSError, HydraException, OmegaConfBaseException) as error:
        sys.exit(f"error: {one_line(error)}")
