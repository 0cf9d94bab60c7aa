"""Files that need an option, and the refusals that name it."""

import csv
import io
import json
import logging
import random
import re

import pandas as pd
import pytest

from monolith_torch import data
from monolith_torch.data.inspection.survey import survey
from monolith_torch.errors import InputError
from tests.data.examples import examples, values
from tests.data.test_user_data import CLEAN, COLUMNS, EXPECTED, HEADER, LINES, RECORDS, save
from tests.features.test_ids import id_of

TITLES = {"ids": ["user", "title"], "labels": ["click"]}
JSON_LINES = list(map(json.dumps, RECORDS))


def titles_of(path, **options):
    return data.files(path, **TITLES, **options).to_frame()["title"].tolist()


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("bare.csv", "\n".join(LINES), {"names": HEADER.split(",")}),
        ("bare.dat", "\n".join(LINES).replace(",", "::"), {"names": HEADER.split(","), "delimiter": "::"}),
        ("renamed.csv", "a,b,c,d,e\n" + "\n".join(LINES), {"names": HEADER.split(","), "skip_rows": 1}),
        ("fenced.csv", f"```csv\n{CLEAN}```\n", {"skip_bad_rows": True}),
        ("units.csv", "\n".join([HEADER, ",,EUR,s,", *LINES]), {"skip_bad_rows": True}),
        ("short.csv", "\n".join([HEADER, *LINES[:2], "1,a", *LINES[2:]]), {"skip_bad_rows": True}),
        ("comment.jsonl", "\n".join(["// export", *JSON_LINES]), {"skip_bad_rows": True}),
        ("cut.jsonl", "\n".join([*JSON_LINES, '{"user": 1, "it']), {"skip_bad_rows": True}),
        (
            "money.csv",
            CLEAN.replace("260", "$260").replace("-2", "-$2").replace(",4,", ",4 kg,"),
            {"units": ["$", "kg"]},
        ),
        ("error.csv", CLEAN.replace(",,", ",#DIV/0!,"), {"missing": ["#DIV/0!"]}),
    ],
)
def test_a_refusal_names_an_option_that_reads_the_file(tmp_path, name, content, options):
    path = save(tmp_path / name, content)
    with pytest.raises(
        InputError, match=rf"data\.{list(options)[-1 if name == 'renamed.csv' else 0]}"
    ) as caught:
        data.files(path, **COLUMNS)
    assert not re.search(r"monolith-\w{8}|strict_mode|ignore_errors|sniff|\n", str(caught.value))
    assert examples(data.files(path, **COLUMNS, **options)).to_pydict() == EXPECTED


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace("260", "\uff12\uff16\uff10").replace("-2", "\u22122"),
        CLEAN.replace("-2", "(2)"),
        CLEAN.replace("-2", "2-"),
        "\n".join([HEADER, *LINES[:2], HEADER, *LINES[2:]]),
    ],
    ids=["typeset", "brackets", "trailing minus", "header again"],
)
def test_what_has_one_meaning_needs_no_option(tmp_path, content):
    assert examples(data.files(save(tmp_path / "log.csv", content), **COLUMNS)).to_pydict() == EXPECTED


def test_json_may_have_a_comma_after_its_last_item(tmp_path):
    path = save(tmp_path / "log.jsonl", "\n".join(line[:-1] + ",}" for line in JSON_LINES))
    assert examples(data.files(path, **COLUMNS)).to_pydict() == EXPECTED


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
@pytest.mark.parametrize(
    ("written", "options"),
    [
        (["12", "1,234", "-1,234,567.5"], {"thousands": ","}),
        (["12", "1.234", "-1.234.567,5"], {"thousands": ".", "decimal": ","}),
        (["12", "1\u00a0234", "-1 234\u202f567,5"], {"thousands": " ", "decimal": ","}),
        (["12", "1'234", "-1'234'567.5"], {"thousands": "'"}),
    ],
)
def test_thousands_are_read_once_they_are_named(tmp_path, suffix, written, options):
    frame, path = pd.DataFrame({"votes": written, "y": 1}), tmp_path / f"log.{suffix}"
    writers = {"csv": frame.to_csv, "parquet": frame.to_parquet}
    writers.get(suffix, lambda path: frame.to_json(path, orient="records", lines=True))(path)
    with pytest.raises(InputError, match=r"data\.thousands"):
        examples(data.files(path, numbers=["votes"], labels=["y"]))
    found = examples(data.files(path, numbers=["votes"], labels=["y"], **options))
    assert found["votes"].to_pylist() == [12, 1234, -1234567.5]


def test_a_decimal_comma_is_not_taken_for_thousands(tmp_path):
    path = save(tmp_path / "log.csv", "votes;y\n1,234;1\n12,5;0\n")
    with pytest.raises(InputError, match=r"data\.decimal") as caught:
        data.files(path, numbers=["votes"], labels=["y"])
    assert "thousands" not in str(caught.value)
    with pytest.raises(InputError, match="'12,5' is not a number"):
        data.files(path, numbers=["votes"], labels=["y"], thousands=",")


STRAY = ["Plain", '"Unclosed', "Other", "Third", 'Mix 12"', '"Tall Tom" Band']


def with_titles(titles, delimiter):
    rows = [("user", "title", "click"), *((str(n), title, str(n % 2)) for n, title in enumerate(titles))]
    return "".join(delimiter.join(row) + "\n" for row in rows)


@pytest.mark.parametrize("titles", [STRAY, STRAY[:5], STRAY[:3], STRAY[4:]], ids=str)
def test_a_stray_quote_never_swallows_rows(tmp_path, titles):
    assert titles_of(save(tmp_path / "log.tsv", with_titles(titles, "\t"))) == titles
    path = save(tmp_path / "log.csv", with_titles(titles, ","))
    for options in ({}, {"skip_bad_rows": True}):
        with pytest.raises(InputError, match=r"log\.csv, (line [37]|row 2): a quote.*data\.quote=null"):
            titles_of(path, **options)
    assert titles_of(path, quote=None) == titles


@pytest.mark.parametrize("delimiter", [",", "\t"])
@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_what_a_writer_has_quoted_comes_back_as_it_was(tmp_path, delimiter, ending):
    titles = ["a, b", "two\r\nlines", "two\nlines", 'say "hi"', "tab\tbed", "a\n\nb"]
    with (tmp_path / "log.csv").open("w", newline="") as file:
        rows = [("user", "title", "click"), *((1, title, 0) for title in titles)]
        csv.writer(file, delimiter=delimiter, lineterminator=ending).writerows(rows)
    assert titles_of(tmp_path / "log.csv") == titles


def test_a_value_that_looks_like_rows_is_read_once_the_quote_is_named(tmp_path):
    path = save(tmp_path / "log.csv", with_titles(['"a,1\n2,b"'], ","))
    with pytest.raises(InputError, match=r"data\.quote='\"'"):
        titles_of(path)
    assert titles_of(path, quote='"') == ["a,1\n2,b"]


@pytest.mark.parametrize(
    ("written", "option"), [('"say \\"a, b\\""', {"escape": "\\"}), ("'say \"a, b\"'", {"quote": "'"})]
)
def test_other_quoting(tmp_path, written, option):
    path = save(tmp_path / "log.csv", with_titles(["plain", written, "last"], ","))
    with pytest.raises(InputError, match=rf"line 3.*data\.{next(iter(option))}="):
        titles_of(path)
    assert titles_of(path, **option) == ["plain", 'say "a, b"', "last"]


@pytest.mark.parametrize("seed", range(8))
def test_an_error_names_the_line_that_an_editor_shows(tmp_path, seed):
    draw = random.Random(seed)
    bad = draw.choice(["1,bad,7", "1,bad", "1,bad,1,1"])
    rows = draw.choices(["1,a,0", "", "  ", ",,", '1,"one\ntwo",1', '1,"one\n\ntwo\n",1'], k=30)
    text = "\n".join([*draw.choice([[], ["Title", ""]]), "user,title,click", "1,a,0", *rows, bad, "1,a,0\n"])
    path = save(tmp_path / "log.csv", text.replace("\n", draw.choice(["\n", "\r\n"])))
    with pytest.raises(InputError, match=rf"line {text.splitlines().index(bad) + 1}\b"):
        titles_of(path)


@pytest.mark.parametrize("bad", ['{"user": 1, "title": "a", "click": 7}', '{"user": 1, "title": ', "5"])
def test_an_error_in_json_names_its_line(tmp_path, bad):
    good = '{"user": 1, "title": "a", "click": 1}'
    with pytest.raises(InputError, match=r"line 5\b"):
        titles_of(save(tmp_path / "log.jsonl", f"\n{good}\n\n{good}\n{bad}\n{good}"))


def test_a_wrong_encoding_names_its_line(tmp_path):
    with pytest.raises(InputError, match=r"\(line 3\).*data\.encoding"):
        titles_of(save(tmp_path / "log.csv", with_titles(["a", "café"], ",").encode("cp1252")))


@pytest.mark.parametrize("records", [1, 20_000])
def test_a_field_that_no_record_has_is_not_blamed_on_a_row(tmp_path, records):
    path = save(tmp_path / "log.json", '{"reviews": [{"user": 1, "click": 0}]}\n' * records)
    with pytest.raises(InputError, match=r"no column '\w+' \(found 'reviews'\)"):
        data.files(path, ids=["user"], labels=["click"])


def test_skipped_rows_are_counted_in_one_line(tmp_path, caplog):
    for number in range(5):
        save(tmp_path / f"{number}.csv", "user,click\n1,1\n2,x\n3\n4,0\n")
    with caplog.at_level(logging.WARNING):
        dataset = data.files(tmp_path, ids=["user"], labels=["click"], skip_bad_rows=True)
    assert values(examples(dataset), "user") == [1, 4] * 5
    assert [message[:43] for message in caplog.messages] == [
        f"Skipped 10 bad rows. The first: {tmp_path}"[:43]
    ]


def test_skipping_is_not_advised_for_a_fault_of_the_whole_file(tmp_path):
    with pytest.raises(InputError, match="at_least") as caught:
        data.files(
            save(tmp_path / "log.csv", "user,stars\n" + "1,5\n2,1\n" * 5), ids=["user"], labels=["stars"]
        )
    assert "skip_bad_rows" not in str(caught.value)


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
def test_a_line_has_room_for_a_bag_of_300_000_ids(tmp_path, suffix):
    ids = list(range(10**18, 10**18 + 300_000))
    text = {
        "csv": f"seen,y\n1,0\n{'|'.join(map(str, ids))},1\n",
        "jsonl": json.dumps({"seen": [1, *ids], "y": 1}),
    }
    dataset = data.files(
        save(tmp_path / f"log.{suffix}", text[suffix]), ids=[{"kind": "bag", "name": "seen"}], labels=["y"]
    )
    assert values(examples(dataset), "seen") == [1, *ids]


@pytest.mark.parametrize(
    "option",
    [{"quote": "''"}, {"thousands": "."}, {"names": ["a", "a"]}, {"skip_rows": -1}, {"delimiter": "-----"}],
    ids=str,
)
def test_a_bad_option_is_named(tmp_path, option):
    with pytest.raises(InputError, match=rf"^data\.{next(iter(option))} is"):
        data.files(save(tmp_path / "log.csv", CLEAN), **COLUMNS, **option)


def test_a_time_format_may_have_any_characters(tmp_path):
    path = save(tmp_path / "log.csv", "user,y,day\n1,1,2024年1月31日\n")
    dataset = data.files(path, ids=["user"], labels=["y"], timestamp="day", time_format="%Y年%m月%d日")
    assert examples(dataset)["day"].to_pylist() == [1706659200]


SMALL = {
    "csv": lambda rows: pd.DataFrame(rows).to_csv(index=False),
    "tsv": lambda rows: pd.DataFrame(rows).to_csv(index=False, sep="\t").replace("\n", "\r\n\r\n", 2),
    "jsonl": lambda rows: "\n\n".join(map(json.dumps, rows)),
}


@pytest.mark.parametrize("suffix", SMALL)
def test_small_files_that_share_a_query_give_what_each_gives_alone(tmp_path, suffix):
    for number in range(12):
        rows = [{"user": 10 * number + n, "title": f"t{n}", "click": n % 2} for n in range(1 + number % 3)]
        rows = [dict(reversed(row.items())) for row in rows] if number == 4 else rows
        rows[0]["title"] = "two\nlines" if number == 9 and suffix != "tsv" else "a, b"
        save(tmp_path / f"{number}.{suffix}", SMALL[suffix](rows) if number != 6 else "")
    alone = [data.files(tmp_path / f"{n}.{suffix}", **TITLES) for n in range(12) if n != 6]
    together = data.files(tmp_path, **TITLES)
    assert examples(together).to_pylist() == [row for each in alone for row in examples(each).to_pylist()]
    assert [window.block.origin for window in together.windows()] == [each.name for each in alone]
    assert values(examples(together), "title")[0] == id_of("a, b")

    text = SMALL[suffix]([{"user": 1, "title": "a", "click": click} for click in (0, 7)])
    save(tmp_path / f"1.{suffix}", text)
    line = next(n for n, each in enumerate(io.StringIO(text, None), 1) if "7" in each)
    with pytest.raises(InputError, match=rf"/1\.{suffix}, row 2, column 'click'.*line {line}\b"):
        data.files(tmp_path, **TITLES)


def test_many_files_show_a_bar_on_a_terminal(tmp_path, monkeypatch):
    from monolith_torch.data.formats import reading

    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(reading, "_SECONDS_TO_A_BAR", 0)
    monkeypatch.setattr("sys.stderr", terminal := Terminal())
    for number in range(4):
        save(tmp_path / f"{number}.csv", CLEAN)
    data.files(tmp_path, **COLUMNS)
    assert "4/4" in terminal.getvalue()


@pytest.mark.parametrize("rows", [3, 1000])
def test_a_table_above_a_wider_one_is_no_title(tmp_path, rows):
    path = save(tmp_path / "log.csv", "user,y\n" + "1,1\n" * rows + "user,item,y\n2,a,1\n3,b,0\n")
    for read in (lambda: data.files(path, ids=["user"], labels=["y"]), lambda: survey(path)):
        with pytest.raises(InputError, match=f"line {rows + 2:,}: expected 2 fields, found 3"):
            read()


@pytest.mark.parametrize("ending", ["1,a\n2,b,0\n", "1,a,0,0\n", "1,a,0,0\n" * 2])
def test_a_survey_names_a_ragged_row_as_training_would(tmp_path, ending):
    path = save(tmp_path / "log.csv", "user,item,y\n" + "1,a,1\n" * 200 + ending)
    with pytest.raises(InputError, match="line 202: expected 3 fields"):
        survey(path)
    assert [each.name for each in survey(path, skip_bad_rows=True).columns] == ["user", "item", "y"]


@pytest.mark.parametrize(
    ("text", "line"),
    [("p\n\n1\n\n\nx\n2\n", 6), ('p,"long\nname"\n1,1\nx,1\n', 4)],
    ids=["one column", "wrapped"],
)
def test_lines_are_counted_in_odd_tables(tmp_path, text, line):
    with pytest.raises(InputError, match=rf"\(line {line}\)"):
        data.files(save(tmp_path / "log.csv", text), numbers=["p"])


def test_options_leave_real_numbers_and_lists_alone_and_reach_any_type(tmp_path):
    german = {"thousands": ".", "decimal": ",", "missing": [-999]}
    save(tmp_path / "1.jsonl", '{"p": 1.125}\n{"p": "1.125"}\n{"p": -999}')
    pd.DataFrame({"p": pd.Categorical(["1.234", "-999"])}).to_parquet(tmp_path / "2.parquet")
    pd.DataFrame({"p": [-999, 7]}).to_parquet(tmp_path / "3.parquet")
    assert examples(data.files(tmp_path, numbers=["p"], **german))["p"].to_pylist() == [
        1.125,
        1125,
        0,
        1234,
        0,
        0,
        7,
    ]
    for options in (german, {"thousands": ","}):
        path = save(tmp_path / "log.csv", 'p,u\n"[1,200,300]",1\nNULL,1\n')
        assert examples(data.files(path, numbers=["p"], **options))["p"].to_pylist() == [
            [1, 200, 300],
            [0] * 3,
        ]


@pytest.mark.parametrize("first", ['{"user": 1,', "[INFO] start", "[2024-01-31 09:00] start"])
def test_a_broken_first_line_of_json_is_skipped_like_any_other(tmp_path, first):
    path = save(tmp_path / "log.jsonl", "\n".join([first, *JSON_LINES]))
    assert examples(data.files(path, **COLUMNS, skip_bad_rows=True)).to_pydict() == EXPECTED


def test_a_json_file_may_lack_a_feature_that_another_has(tmp_path, caplog):
    for number in range(4):
        save(
            tmp_path / f"{number}.json",
            json.dumps({"user": 1, "click": 0} | ({"title": 7} if number == 2 else {})),
        )
    assert examples(data.files(tmp_path, **TITLES))["title"].to_pylist() == [[], [], [7], []]
    assert "No record has 'title' in 3 of the files" in caplog.text


def test_two_spellings_of_a_name_in_one_json_file_lose_no_id(tmp_path):
    path = save(tmp_path / "log.jsonl", '{"userId": 1}\n{"user_id": 2}')
    with pytest.raises(InputError, match="'user_id', and others 'userId'"):
        data.files(path, ids=["user_id"])
    save(path, '{"userId": 1, "UserID": 5, "user_id": 2}')
    assert values(examples(data.files(path, ids=["user_id"])), "user_id") == [2]


def test_a_table_is_data_whatever_its_name(tmp_path):
    for name, text in {"a.csv": "user\n1\n", "notes.csv": "user\n2\n", "notes.txt": "Not data"}.items():
        save(tmp_path / name, text)
    assert values(examples(data.files(tmp_path, ids=["user"])), "user") == [1, 2]
