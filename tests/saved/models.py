"""`python -m tests.saved.models NAME` stores models whose formulas or names depend on the format."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import torch

import monolith_torch as mt
from monolith_torch.features import Sequence
from tests.models.own import Plain

COLUMNS = ["user", "item", *"abcdef"]
FEATURES = mt.Features(ids=[*COLUMNS, Sequence("seen")], numbers=["price"], labels=["y"])
ROWS = pd.DataFrame(
    {name: np.arange(60) % (2 + place) for place, name in enumerate(COLUMNS)}
    | {"seen": ["1|2|3|4", "2", "3|5"] * 20, "price": np.arange(60.0), "y": np.arange(60) % 6 == 0}
)
BUILDERS = {
    "deepfm": lambda: mt.models.DeepFM(FEATURES, dim=2, hidden=[2]),
    "linear": lambda: mt.models.LogisticRegression(FEATURES),
    "compiled": lambda: Plain(FEATURES),
}


def make(folder: Path) -> None:
    expected = {}
    for name, build in BUILDERS.items():
        torch.manual_seed(0)
        model = build()
        # Only the names matter, so nothing need be compiled.
        with torch.compiler.set_stance("force_eager"):
            model = torch.compile(model, backend="eager") if name == "compiled" else model
            trainer = mt.Trainer(model, batch_size=10, progress=False)
            trainer.fit(data := mt.data.frame(ROWS, features=FEATURES)).save(folder / name)
            expected[name] = model.eval()(next(iter(data.batches(6)))).sigmoid().flatten().tolist()
        shutil.rmtree(folder / name / "tensorboard", ignore_errors=True)
    (folder / "expected.json").write_text(json.dumps(expected))


if __name__ == "__main__":
    make(Path(__file__).with_name(sys.argv[1]) / "models")
