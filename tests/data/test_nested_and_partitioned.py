import json

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from monolith_torch import data
from monolith_torch.data.inspection.survey import survey
from monolith_torch.data.kafka.json_columns import PackedValues, tabulate_json
from monolith_torch.errors import InputError
from monolith_torch.features import Bag, Features
from monolith_torch.serving.http.limits import RequestLimits
from monolith_torch.serving.http.query import Query, encode
from tests.data.examples import examples, values
from tests.features.test_ids import id_of

RECORDS = [
    {
        "user": {"id": 7, "geo": {"city": "Oslo"}},
        "cart": [{"sku": 1}, {"sku": 2}],
        "style": {"size": "S", "n": 2},
        "y": 1,
    },
    {"user": {"id": 8, "geo": None}, "cart": [], "style": {"size": " M", "n": None}, "y": 0},
    {"user": None, "cart": [{"sku": 3}], "style": None, "y": 1},
]
EXPECTED = {
    "user.id": [[7], [8], []],
    "user.geo.city": [[id_of("Oslo")], [], []],
    "cart.sku": [[1, 2], [], [3]],
    "style": [[id_of("size=S"), id_of("n=2")], [id_of("size=M")], []],
}
IDS = ["user.id", "user.geo.city", "cart.sku", Bag("style")]
FEATURES = Features([*IDS[:2], Bag("cart.sku"), IDS[3]], labels=["y"])


def saved(folder, form):
    if form == "jsonl":
        (folder / "log.jsonl").write_text("\n".join(map(json.dumps, RECORDS)))
    elif form == "parquet":
        pq.write_table(pa.Table.from_pylist(RECORDS), folder / "log.parquet")
    else:
        cells = [{key: json.dumps(value) for key, value in record.items()} for record in RECORDS]
        pd.DataFrame(cells).to_csv(folder / "log.csv", index=False)
    return folder / f"log.{form}"


@pytest.mark.parametrize("form", ["jsonl", "parquet", "csv"])
def test_a_dotted_name_reads_a_field_of_a_file(tmp_path, form):
    path, count = saved(tmp_path, form), 3 if form == "csv" else 4
    found = examples(data.files(path, ids=IDS[:count], labels=["y"])).to_pydict()
    assert list(found.items())[:count] == list(EXPECTED.items())[:count]
    with pytest.raises(InputError, match=r"no column 'user\.town'"):
        data.files(path, ids=["user.town"], labels=["y"])
    with pytest.raises(InputError, match=r"no column 'y\.z'|not a JSON object"):
        data.files(path, ids=["y.z"], labels=["y"])


def test_a_dotted_name_reads_a_field_of_a_frame_a_request_and_a_topic():
    columns = {name: [record[name] for record in RECORDS] for name in RECORDS[0]}
    tables = [
        examples(data.frame(each, ids=IDS, labels=["y"]))
        for each in (pd.DataFrame(RECORDS), pa.table(columns))
    ]
    tables += [FEATURES.encode(FEATURES.tabulate(each)) for each in (RECORDS, columns, pa.table(columns))]
    topic = PackedValues.of([json.dumps(record).encode() for record in RECORDS])
    tables.append(FEATURES.encode(tabulate_json(topic, FEATURES)[0]))
    for body in ({"instances": RECORDS}, {"inputs": columns}):
        query = Query.parse(json.dumps(body).encode(), RequestLimits(1 << 20, 100))
        query.read(FEATURES)
        tables.append(encode(FEATURES, {name: query.values(name) for name in FEATURES.columns}))
    assert [table.select(list(EXPECTED)).to_pydict() for table in tables] == [EXPECTED] * len(tables)


def test_a_map_has_fields_and_is_a_bag():
    style = pa.array([[("size", "S")], [("hue", "red")]], pa.map_(pa.string(), pa.string()))
    found = examples(
        data.frame(pa.table({"style": style, "y": [0, 1]}), ids=["style.size", Bag("style")], labels=["y"])
    )
    assert found["style.size"].to_pylist() == [[id_of("S")], []]
    assert values(found, "style") == [id_of("size=S"), id_of("hue=red")]


def test_a_column_with_the_dotted_name_comes_first():
    frame = {"a.b": [1], "a": [{"b": 2}], "y": [1]}
    assert values(examples(data.frame(frame, ids=["a.b"], labels=["y"])), "a.b") == [1]


@pytest.mark.parametrize("form", ["jsonl", "parquet"])
def test_an_object_is_not_one_id(tmp_path, form):
    with pytest.raises(InputError, match="name one of its fields"):
        examples(data.files(saved(tmp_path, form), ids=["style"], labels=["y"]))


def test_partitions_are_columns_as_they_are_to_pandas(tmp_path):
    frame = pd.DataFrame(
        {
            "day": ["2024-01-01"] * 2 + ["2024-01-02"],
            "shop": ["a/b c", None, "007"],
            "user": [1, 2, 3],
            "y": 1,
        }
    )
    folder = tmp_path / "negative_rate=0.5"
    frame.to_parquet(folder, partition_cols=["day", "shop"])
    found = examples(data.files(folder, ids=["user", "shop"], labels=["y"], timestamp="day")).sort_by("day")
    by_user = {row["user"][0]: (row["shop"], row["day"], row["negative_rate"]) for row in found.to_pylist()}
    assert by_user == {
        1: ([id_of("a/b c")], 1704067200, 1),
        2: ([], 1704067200, 1),
        3: ([id_of("007")], 1704153600, 1),
    }


@pytest.mark.parametrize(("name", "text"), [("a.csv", "user,y\n1,1\n"), ("a.jsonl", '{"user": 1, "y": 1}')])
def test_text_files_have_partitions_too_and_their_own_columns_come_first(tmp_path, name, text):
    for day in range(4):
        (folder := tmp_path / f"day={day}" / "user=9").mkdir(parents=True)
        (folder / name).write_text(text)
    found = examples(data.files(tmp_path, ids=["user", "day"], labels=["y"]))
    assert (values(found, "user"), values(found, "day")) == ([1] * 4, [0, 1, 2, 3])


def test_a_cell_that_is_no_json_is_the_fault_of_its_row(tmp_path):
    pd.DataFrame({"m": ['{"k": 1}', "NULL", '{"k":', '{"k": 2}'], "y": 1}).to_csv(
        path := tmp_path / "log.csv"
    )
    with pytest.raises(InputError, match=r"row 2, column 'm\.k'.*data\.missing \(line 3\)"):
        data.files(path, ids=["m.k"], labels=["y"])
    dataset = data.files(path, ids=["m.k"], labels=["y"], missing=["NULL"], skip_bad_rows=True)
    assert examples(dataset)["m.k"].to_pylist() == [[1], [], [2]]
    assert dataset.to_frame()["m.k"].dropna().tolist() == ["1", "2"]


def test_an_empty_list_does_not_hide_a_misspelled_field(tmp_path):
    with pytest.raises(InputError, match=r"no column 'cart\.sky'"):
        data.files(saved(tmp_path, "jsonl"), ids=["cart.sky"], labels=["y"])


@pytest.mark.parametrize("form", ["jsonl", "parquet", "csv"])
def test_a_survey_lists_the_fields(tmp_path, form):
    kinds = {each.name: each.kind for each in survey(saved(tmp_path, form)).columns}
    assert (kinds["user.id"], kinds["user.geo.city"], "user.geo" in kinds) == ("integer", "text", False)
