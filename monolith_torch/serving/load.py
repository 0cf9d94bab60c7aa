"""Opening a saved run."""

from monolith_torch.files import Location
from monolith_torch.nn.model_tables import store_of
from monolith_torch.serving.predictor import Predictor
from monolith_torch.training.saved_model import ModelOrFactory, Recipe, load_dense
from monolith_torch.training.snapshots import require_snapshot


def load(run_dir: Location, *, model: ModelOrFactory | None = None, trust: bool = False) -> Predictor:
    """The model of a run's last whole snapshot, ready to predict.

    A model of your own needs `model`, its class or an instance to fill, or `trust=True`, which imports and
    calls whatever the run names.
    """
    snapshot = require_snapshot(run_dir)
    recipe = Recipe.from_bytes(snapshot.read("recipe"))
    built = recipe.build(model, trust=trust)
    store = store_of(built)
    snapshot.check_tables(list(store.configs))
    load_dense(built, snapshot.read("dense"))
    store.restore(snapshot.folder, snapshot.rows)
    return Predictor(built.eval(), recipe.features, snapshot.summary["data"])
