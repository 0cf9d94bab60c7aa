import logging

import pandas as pd
import pytest

from monolith_torch import data
from monolith_torch.errors import InputError
from monolith_torch.features import Lookup
from tests.data.examples import examples, values
from tests.data.test_user_data import save
from tests.features.test_ids import id_of


def kinds(folder, side, main="item,y\n1,1\n2,0\n", own=None, **options):
    lookup = Lookup("kind", key="item", path=save(folder / "items.csv", side), **(own or {}))
    return values(
        examples(data.files(save(folder / "log.csv", main), ids=[lookup], labels=["y"], **options)), "kind"
    )


@pytest.mark.parametrize(
    ("side", "own"),
    [
        ("item,kind\n1,café\n2,thé\n".encode("cp1252"), {"encoding": "cp1252"}),
        ("1::café\n2::thé\n", {"names": ["item", "kind"], "delimiter": "::"}),
        ("Items,\nitem,kind\n1,café\n2,thé\n", {"skip_rows": 1}),
    ],
)
def test_a_side_table_takes_the_options_of_a_main_file(tmp_path, side, own):
    with pytest.raises(InputError, match=f"the lookup's {next(iter(own))}"):
        kinds(tmp_path, side)
    assert kinds(tmp_path, side, own=own) == [id_of("café"), id_of("thé")]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8"])
def test_it_has_the_encoding_of_the_main_file_unless_it_is_utf_8(tmp_path, encoding):
    side = "item,kind\n1,café\n2,thé\n".encode(encoding)
    assert kinds(tmp_path, side, encoding="cp1252") == [id_of("café"), id_of("thé")]


@pytest.mark.parametrize(("written", "number"), [("1.234", 1234), ("2,5", 2.5), ("2.5", 2.5)])
def test_its_numbers_are_those_of_the_main_file_if_they_can_be(tmp_path, written, number):
    lookup = {
        "kind": "lookup",
        "name": "price",
        "key": "item",
        "path": save(tmp_path / "items.csv", f"item;price\n1;{written}\n"),
    }
    dataset = data.files(
        save(tmp_path / "log.csv", "item;y\n1;1\n"),
        numbers=[lookup],
        labels=["y"],
        decimal=",",
        thousands=".",
    )
    assert examples(dataset)["price"].to_pylist() == [number]


@pytest.mark.parametrize("added_later", [False, True])
@pytest.mark.parametrize(
    ("keys", "level", "words"),
    [
        (["0012", "0034", "1234"], logging.INFO, "for 4 of 4 rows (100.0%)"),
        (
            [12, 34, 1234],
            logging.WARNING,
            "3 of 4 find no key, such as '0012'. Most of those would find one without",
        ),
        (["0012", "x", "y"], logging.WARNING, "for 2 of 4 rows (50.0%). 2 of 4 find no key, such as '0034'."),
    ],
)
def test_the_share_of_rows_that_find_a_key_is_told(caplog, added_later, keys, level, words):
    lookup = Lookup("kind", key="item").filled(pd.DataFrame({"item": keys, "kind": "a"}))
    rows = {"item": ["0012", "0034", "1234", "0012"], "y": [0, 1, 0, 1]}
    with caplog.at_level(logging.INFO):
        dataset = data.frame(rows, ids=["item", lookup][: 2 - added_later], labels=["y"])
        dataset.with_features(dataset.features.plus(ids=[lookup] if added_later else []))
    [record] = [each for each in caplog.records if "side table" in each.message]
    assert (record.levelno, words in record.message) == (level, True)


def test_a_bad_value_is_named_by_its_own_file_and_can_be_skipped(tmp_path):
    save(tmp_path / "items" / "a.csv", "item,price\n1,5\n")
    save(tmp_path / "items" / "b.csv", "item,price\n2,x\n3,7\n")
    lookup = {"kind": "lookup", "name": "price", "key": "item", "path": tmp_path / "items"}
    with pytest.raises(InputError, match=r"b\.csv, row 1.*line 2.*the lookup's skip_bad_rows"):
        data.frame({"item": [1]}, numbers=[lookup])
    dataset = data.frame({"item": [1, 2, 3]}, numbers=[lookup | {"skip_bad_rows": True}])
    assert examples(dataset)["price"].to_pylist() == [5, 0, 7]
