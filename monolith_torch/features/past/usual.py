"""The default history, which a sequence model adds if its features have none."""

from collections.abc import Sequence

from monolith_torch.errors import InputError
from monolith_torch.features.past.history import History
from monolith_torch.features.pipeline import Features
from monolith_torch.features.sides import ITEM_NAMES, USER_NAMES, only_one_named

USUAL_NAME = "recent"


def with_history(
    features: Features, user: str | None, of: Sequence[str | None], length: int, **options: object
) -> Features:
    if user is None or None in of:
        raise InputError(
            "the model reads a history, but the user and item features cannot be identified: add a history "
            'to the ids, such as History("recent", key="user", of=["item"])'
        )
    return features.plus(
        ids=[{"kind": History.kind, "name": USUAL_NAME, "key": user, "of": of, "length": length} | options]
    )


def with_ranking_history(features: Features, length: int) -> Features:
    """Add a history of each user's items and their labels."""
    user, item = (only_one_named(features.id_names, names) for names in (USER_NAMES, ITEM_NAMES))
    return with_history(features, user, [item, *features.labels], length)
