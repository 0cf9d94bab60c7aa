"""Which rows a run trains on when its data changes between resumes, by a model that writes them down."""

import dataclasses
import json
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import monolith_torch as mt
from monolith_torch.data import blocks
from monolith_torch.data.formats import parquet
from monolith_torch.training import loop
from monolith_torch.training.progress import coverage, train_progress
from tests.cli.commands import train
from tests.streaming.jobs import call
from tests.streaming.tally import check_trained_once, examples, tallying
from tests.training.runs import stopping_after, trainer_of

COLUMNS = {"ids": ["row"], "labels": ["click"], "timestamp": "ts"}
REPLAY = ["schedule=replay", "schedule.slices=2"]
TRAINED, SCORED = Counter(), Counter()


class Witness(mt.models.Model):
    def __init__(self, features):
        super().__init__(features, None, linear=True)

    def forward(self, batch):
        TRAINED.update(batch.ids["row"].ids.tolist() if self.training else ())
        return self.embed(batch)[0].stack("linear").sum(dim=1)


@pytest.fixture(autouse=True)
def _afresh(tmp_path, monkeypatch):
    """Small blocks and groups, so that a few rows cross their ends."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(blocks, "BLOCK_ROWS", 130)
    monkeypatch.setattr(coverage, "_ROWS_AT_ONCE", 170)
    score = loop.Loop.measure

    def scoring(self, data, *arguments, **options):
        SCORED.update(
            row for batch in data.batches() for row in batch.ids[data.features.id_names[0]].ids.tolist()
        )
        return score(self, data, *arguments, **options)

    monkeypatch.setattr(loop.Loop, "measure", scoring)
    (tmp_path / "logs").mkdir()
    TRAINED.clear()
    SCORED.clear()


def rows(start, stop):
    numbers = np.arange(start, stop)
    return pd.DataFrame({"row": numbers, "ts": 1_700_000_000 + 60 * numbers, "click": (numbers % 7 == 0) * 1})


def day(number, suffix="parquet", folder="logs"):
    """200 rows, which are not in time order."""
    frame, path = (
        rows(200 * number, 200 * number + 200).sample(frac=1, random_state=0),
        f"{folder}/{number}.{suffix}",
    )
    frame.to_csv(path, index=False) if suffix == "csv" else frame.to_parquet(path, row_group_size=90)
    return path


def job(path="logs", *more):
    SCORED.clear()
    columns = ["data.ids=[row]", "data.labels=[click]", "data.timestamp=ts"]
    model = ["model=lr", f"model._target_={__name__}.Witness", "batch_size=20"]
    return train(Path("run"), f"data.path={path}", *columns, *model, "resume=true", *more)


def resumed(data, steps=None):
    model = Witness(data.features)
    return trainer_of(
        model, batch_size=20, run_dir="run", resume=True, stop=steps and stopping_after(model, steps)
    )


def fit(path="logs", change=lambda data: data, steps=None, **options):
    data = change(mt.data.files(path, **COLUMNS))
    return resumed(data, steps).fit(data, **options)


def each(start, stop, times=1):
    return Counter(dict.fromkeys(range(start, stop), times))


def snapshots():
    return sorted(Path("run").glob("snapshots/*"))


@pytest.mark.parametrize(
    ("naming", "epochs"), [("the folder", 2), ("a window", 1), ("the day", 1), ("one name", 2)]
)
def test_a_daily_job_trains_on_what_it_held_out_the_day_before(naming, epochs, tmp_path):
    for number in range(3):
        path = day(number)
        if naming == "a window":
            (tmp_path / f"logs/{number - 2}.parquet").unlink(missing_ok=True)
        elif naming == "one name":
            path = shutil.move(path, "today.parquet")
        metrics = job("logs" if naming in ("the folder", "a window") else path, f"schedule.epochs={epochs}")
        end = 200 * number + 200
        assert (each(0, end - 40, epochs), each(end - 40, end)) == (TRAINED, SCORED)
        assert metrics["examples"] == epochs * (end - 40)
    assert len(list(tmp_path.glob("run/held_out/*"))) == 2


@pytest.mark.slow
@pytest.mark.parametrize("path", ["logs", "logs/1.parquet"])
@pytest.mark.parametrize("more", [[], ["schedule.split=random", "data.negative_rate=0.5"], REPLAY])
def test_the_same_command_with_nothing_new_changes_nothing(path, more):
    job(day(0), *more)
    day(1)
    metrics, before = job(path, *more), (snapshots(), TRAINED.copy())
    assert job(path, *more) == metrics
    assert (snapshots(), TRAINED) == before


def test_the_saved_model_is_the_one_that_the_test_figures_describe():
    job(day(0))
    figures = job(day(1))["test"]
    model = mt.load("run", model=Witness).model
    assert trainer_of(model).evaluate(mt.data.frame(rows(360, 400), **COLUMNS)) == pytest.approx(figures)
    assert job("logs/0.parquet")["test"] == figures
    assert each(0, 360) == TRAINED


def test_a_random_holdout_is_never_a_row_that_was_trained_on():
    for number in range(3):
        day(number)
        job("logs", "schedule.split=random")
        assert len(SCORED) == 40 and min(SCORED) >= 200 * number
        assert each(0, 200 * number + 200) == TRAINED + SCORED
    job("logs", "schedule.holdout=0.5")
    assert SCORED and each(0, 600) == TRAINED + SCORED
    assert "test" not in job("logs", "schedule.holdout=0")
    assert each(0, 600) == TRAINED


@pytest.mark.slow
@pytest.mark.parametrize("schedule", [REPLAY, ["schedule=passes", "schedule.passes=[{}]"]])
def test_other_schedules_train_on_each_row_once_too(schedule):
    job(day(0))
    job(day(1), *schedule)
    assert each(0, 400) == TRAINED
    for number in 2, 3:
        day(number)
        job("logs", *schedule)
        assert each(0, 200 * number + 200) == TRAINED
        assert set(SCORED) == (
            set(range(200 * number + 142, 200 * number + 200)) if "replay" in schedule[0] else set()
        )


def test_a_finished_pass_needs_its_files_no_more(tmp_path):
    passes = ["schedule=passes", "schedule.passes=[{}, {path: logs}]"]
    day(1)
    job(first := day(0, folder="."), *passes)
    (tmp_path / first).unlink()
    day(2)
    job(first, *passes)
    assert each(0, 600) == TRAINED


def test_held_out_rows_that_were_deleted_are_found_again_in_their_file(capsys):
    job(day(0))
    shutil.rmtree("run/held_out")
    job(day(1))
    assert "is gone" in capsys.readouterr().err and len(TRAINED) == 320
    job("logs")
    assert each(0, 360) == TRAINED


def test_rows_are_known_wherever_they_lie_and_however_they_are_named():
    fit([day(1), day(0, "csv")])
    shutil.move("logs", "moved")
    Path("logs").mkdir()
    fit(["moved/*", day(2), "logs"])
    assert each(0, 600) == TRAINED
    parts = [pd.read_csv("moved/0.csv"), pd.read_parquet("moved/1.parquet"), rows(600, 650)]
    pd.concat(parts).to_json("merged.jsonl", orient="records", lines=True)
    fit("merged.jsonl")
    data = mt.data.frame(pd.concat([*parts, rows(650, 700)]), **COLUMNS)
    resumed(data).fit(data)
    assert each(0, 700) == TRAINED


@pytest.mark.parametrize("write", [pd.DataFrame.to_csv, pd.DataFrame.to_parquet])
def test_a_file_that_is_appended_to_gives_its_new_rows(write):
    for end in 100, 103, 300:
        write(rows(0, end), "logs/log")
        job()
        assert each(0, end) == TRAINED + SCORED
    assert each(260, 300) == SCORED


@pytest.mark.parametrize(
    "change",
    [
        lambda frame: frame.drop(100),
        lambda frame: pd.concat([frame[50:], rows(200, 300)]),
        lambda frame: pd.concat([rows(200, 300), frame]),
        lambda frame: frame.sample(frac=1, random_state=0),
        lambda frame: frame.assign(click=frame.click | (frame.row == 3)),
        lambda frame: frame[:150],
    ],
)
@pytest.mark.parametrize("name", ["log.csv", "other.csv"])
def test_a_file_that_is_rewritten_is_refused(change, name):
    rows(0, 200).to_csv("log.csv")
    fit("log.csv")
    change(rows(0, 200)).to_csv(name)
    with pytest.raises(mt.InputError, match=rf"{name} repeats rows that the run has seen in log\.csv"):
        fit(name)
    assert each(0, 200) == TRAINED


@pytest.mark.parametrize(("length", "kept"), [(200, slice(None, None, 2)), (9, slice(1, None))])
def test_a_file_that_keeps_its_name_and_some_of_its_rows_is_refused(length, kept):
    rows(0, length).to_csv("log.csv")
    fit("log.csv")
    rows(0, length)[kept].to_csv("log.csv")
    with pytest.raises(mt.InputError, match="repeats rows"):
        fit("log.csv")


def test_a_copy_beside_its_original_is_refused():
    fit(day(0))
    shutil.copy("logs/0.parquet", "logs/copy.parquet")
    with pytest.raises(mt.InputError, match="repeats rows"):
        fit()


@pytest.mark.parametrize("kinds", [2, 30, 150, 1000])
def test_new_rows_are_new_even_if_equal_ones_came_before(kinds):
    random, columns = np.random.default_rng(0), {"ids": ["row"], "labels": ["click"]}
    for number in range(5):
        frame = pd.DataFrame({"row": random.integers(0, kinds, 300), "click": random.random(300) < 0.2})
        frame.to_parquet(f"logs/{number}.parquet")
        data = mt.data.files("logs", **columns)
        assert resumed(data).fit(data).metrics["examples"] == 300 * number + 300
    if kinds > 2:
        data = mt.data.frame(frame[100:], **columns)
        with pytest.raises(mt.InputError, match="repeats rows"):
            resumed(data).fit(data)


@pytest.mark.parametrize(
    "change", [lambda data: data, mt.data.Dataset.in_time_order, mt.data.Dataset.shuffled]
)
def test_a_run_that_was_stopped_goes_on_in_a_folder_that_has_grown(change):
    for number, steps in enumerate([4, 19, 7, None]):
        day(number)
        assert fit(change=change, steps=steps, epochs=2).stopped == bool(steps)
    assert each(0, 800, 2) == TRAINED


@pytest.mark.slow
@pytest.mark.parametrize("schedule", [[], REPLAY])
def test_a_job_that_was_killed_goes_on_in_a_folder_that_has_grown(schedule, monkeypatch, tmp_path):
    day(0)
    step = loop.Loop._step

    def dying(self, *arguments):
        if self.state.progress.step == 5:
            raise MemoryError
        return step(self, *arguments)

    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(loop.Loop, "_step", dying)
        job("logs", *schedule, "snapshot_every=3")
    saved = json.loads(max(tmp_path.glob("run/snapshots/*.json")).read_text())["summary"]["examples"]
    TRAINED.clear()
    day(1)
    job("logs", *schedule)
    assert (saved, TRAINED) == (60, each(60, 400 if schedule else 360))


def test_a_negative_that_sampling_left_out_stays_out():
    for number, (rate, steps) in enumerate([(0.3, None), (0.01, None), (0.5, 2), (0.5, None)]):
        before = set(TRAINED)
        day(number)
        fit(change=lambda data, rate=rate: data.sample_negatives(rate, number).in_time_order(), steps=steps)  # noqa: B023
        assert min(set(TRAINED) - before) >= 200 * min(number, 2)
    fit()
    positives = range(0, 800, 7)
    assert set(TRAINED.values()) == {1} and all(row in TRAINED for row in positives)
    assert len(TRAINED) - len(positives) == pytest.approx(171 * (0.3 + 0.01 + 0.5 + 0.5), rel=0.15)


def test_a_program_that_splits_a_grown_folder_anew_tests_on_no_trained_row():
    for number in range(2):
        day(number)
        SCORED.clear()
        first, test = mt.data.files("logs", **COLUMNS).split_randomly(0.5, seed=number)
        trainer = resumed(first).fit(first)
        trainer.evaluate(test)
        assert set(TRAINED.values()) == {1} and set(SCORED) == set(test.to_frame().row) - set(TRAINED)
    assert len(SCORED) < len(test)
    other = resumed(first)
    assert other.evaluate(first)["auc"] > 0.9 and "test" not in other.metrics


def test_a_trainer_that_was_stopped_goes_on_in_the_same_process():
    trainer = fit(day(0), steps=3)
    trainer.stop.clear()
    data = mt.data.files("logs", **COLUMNS)
    trainer.fit(data)
    assert each(0, 200) == TRAINED
    trainer.fit(data)
    assert each(0, 200, 2) == TRAINED


@pytest.mark.slow
def test_more_passes_than_a_byte_counts():
    data = mt.data.frame(rows(0, 9), **COLUMNS)
    for _ in range(2):
        resumed(data).fit(data.head(2), epochs=260).fit(data)
    assert each(0, 2, 260) + each(0, 9) == TRAINED


@pytest.fixture
def unrecorded(monkeypatch):
    """Calls a function so that its run is saved as format 1 was at first: with passes, and no rows."""

    def saving(function, *arguments, **options):
        def state_dict(self):
            return dataclasses.asdict(self) | {
                "notes": {k: v for k, v in self.notes.items() if k != "holdout"}
            }

        with monkeypatch.context() as patch:
            patch.setattr(train_progress.TrainProgress, "state_dict", state_dict)
            function(*arguments, **options)

    return saving


@pytest.mark.slow
@pytest.mark.parametrize("more", [[], ["schedule.split=random"], REPLAY])
def test_a_run_with_no_record_of_rows_knows_the_files_that_it_had(unrecorded, more):
    day(0), day(1, "csv")
    unrecorded(job, "logs", *more)
    day(2)
    job("logs", *more)
    assert each(0, 600) == (TRAINED if more == REPLAY else TRAINED + SCORED)
    assert min(SCORED) >= 400


def test_a_run_with_no_record_of_rows_goes_on_within_its_pass(unrecorded):
    day(0)
    unrecorded(fit, change=mt.data.Dataset.shuffled, steps=13, epochs=2)
    with pytest.raises(mt.InputError, match="stopped partway"):
        fit(day(1, folder="."))
    fit(change=mt.data.Dataset.shuffled, epochs=2)
    assert each(0, 200, 2) == TRAINED


def test_a_run_with_no_record_of_rows_refuses_what_it_cannot_tell_and_then_learns(unrecorded):
    old = [day(0), day(1)]
    unrecorded(job, "logs", "data.negative_rate=0.5")
    day(2)
    with pytest.raises(SystemExit):
        job("logs", "data.negative_rate=0.5")
    before = TRAINED.copy()
    job(f"[{','.join(old)}]", "data.negative_rate=0.5")
    assert before == TRAINED
    job()
    assert before + each(320, 560) == TRAINED


@pytest.mark.slow
def test_several_workers_train_on_each_row_once(tmp_path):
    def run(workers):
        cluster = (
            {"cluster": "local", "cluster.workers": workers, "cluster.servers": 1} if workers > 1 else {}
        )
        call(
            "train",
            tallying(tmp_path / "run", workers=workers) | cluster | {"data.path": "logs", "resume": True},
        )

    for number, workers in enumerate([1, 2]):
        pd.DataFrame(examples(range(500 * number, 500 * number + 500))).to_csv(f"logs/{number}.csv")
        run(workers)
    check_trained_once(tmp_path / "run", examples(range(900)))


def test_a_first_run_fetches_each_file_once_and_a_later_one_no_old_file(monkeypatch):
    reads, read = Counter(), parquet.RowGroup.read
    monkeypatch.setattr(
        parquet.RowGroup, "read", lambda *given: reads.update([given[0].origin]) or read(*given)
    )
    for number in range(3):
        rows(100 * number, 100 * number + 100).to_parquet(f"logs/{number}.parquet")
    fit()
    fit()
    assert list(reads.values()) == [1, 1, 1]
