import numpy as np
import pytest
from sklearn.metrics import log_loss, roc_auc_score

from monolith_torch.training.metrics import Scores


@pytest.mark.parametrize("decimals", [0, 6])
def test_scores_in_parts_match_scikit_learn(decimals):
    random = np.random.default_rng(0)
    logits = random.normal(size=(30_000, 2)).round(decimals).astype(np.float32)
    labels = (random.random(logits.shape) < 1 / (1 + np.exp(-logits))).astype(np.float32)
    weights = random.choice([1, 10], len(logits)).astype(np.float32)
    parts = [Scores(["a", "b"]), Scores(["a", "b"])]
    for number, rows in enumerate(np.array_split(np.arange(len(logits)), 9000)):
        parts[number % 2].add(logits[rows], labels[rows], weights[rows])
    metrics = Scores.merged(parts).metrics()
    for place, name in enumerate("ab"):
        truth, scores = labels[:, place], 1 / (1 + np.exp(-logits[:, place].astype(float)))
        assert metrics[name] == pytest.approx(
            {
                "auc": roc_auc_score(truth, scores, sample_weight=weights),
                "logloss": log_loss(truth, scores, sample_weight=weights),
            },
            abs=1e-6,
        )


def test_a_figure_that_does_not_exist_is_none():
    scores = Scores(["a"])
    assert scores.metrics() == {"a": {"auc": None, "logloss": None}}
    scores.add(np.zeros((3, 1), np.float32), np.ones((3, 1), np.float32), np.ones(3, np.float32))
    assert scores.metrics() == {"a": {"auc": None, "logloss": pytest.approx(np.log(2))}}
