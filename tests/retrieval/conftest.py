import pytest

from tests.retrieval.runs import data_of, purchases, trainer_of, two_tower


@pytest.fixture(scope="session")
def shop(tmp_path_factory):
    """The folder of a finished run with an item's aisle and price."""
    data = data_of(purchases(), ids=["user", "item", "aisle"], numbers=["price"])
    folder = tmp_path_factory.mktemp("shop")
    trainer_of(two_tower(data, item_features=["aisle", "price"]), run_dir=folder).fit(data, epochs=2)
    return folder
