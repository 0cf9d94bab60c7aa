"""The batch size and the threads that a trainer chooses."""

import pytest
import torch

import monolith_torch as mt
from monolith_torch.training.pace import batch_sizes, threads
from tests.training.runs import assert_same_weights, deepfm, stopping_after, stream, trainer_of


class Noting(mt.callbacks.Callback):
    def __init__(self):
        self.sizes, self.threads = [], []

    def on_step(self, trainer, step):
        self.sizes.append(step.examples)
        self.threads.append(torch.get_num_threads())


@pytest.fixture
def quick_growth(monkeypatch):
    monkeypatch.setattr(batch_sizes, "grown", lambda examples, _: 100 * 2 ** min(examples // 500, 3))


def noted(data, model=None, **options):
    noting = Noting()
    options = {"batch_size": None, **options, "callbacks": [noting, *options.get("callbacks", ())]}
    trainer_of(model or deepfm(data), **options).fit(data)
    return noting


def test_the_size_starts_small_and_doubles_up_to_a_limit():
    small, endless = ([batch_sizes.grown(2**power, rows) for power in range(40)] for rows in (20_000, None))
    assert small == sorted(small) and sorted(set(small)) == [128, 256, 512, 1024]
    assert endless == sorted(endless) and sorted(set(endless)) == [1024, 2048, 4096, 8192]
    assert [batch_sizes.grown(0, rows) for rows in (20_000, 800_000, 45_000_000)] == [128, 512, 8192]


def test_a_short_pass_takes_no_more_than_the_usual_size_and_workers_share_the_examples():
    alone, four = batch_sizes.BatchSizes(None, 1), batch_sizes.BatchSizes(None, 4)
    assert [alone.after(10**8, rows) for rows in (3000, 300_000, 10**7, None)] == [1024, 4096, 8192, 8192]
    assert four.after(4 * 10**6, None) == alone.after(10**6, None) == 1024


def test_it_follows_the_examples_of_the_run_and_of_the_one_that_it_began_from(quick_growth, tmp_path):
    assert noted(stream(2700), run_dir=tmp_path).sizes == [100] * 5 + [200] * 3 + [400, 800, 400]
    assert noted(stream(2000), warm_start=tmp_path).sizes == [800, 800, 400]


@pytest.mark.parametrize("steps", [3, 7])
def test_a_run_that_is_resumed_as_it_grows_ends_with_the_same_weights(steps, quick_growth, tmp_path):
    data = stream(2700)
    whole, first, second = deepfm(data), deepfm(data), deepfm(data)
    sizes = noted(data, whole).sizes
    before = noted(data, first, run_dir=tmp_path, stop=stopping_after(first, steps)).sizes
    assert before + noted(data, second, run_dir=tmp_path, resume=True).sizes == sizes != before
    assert_same_weights(second, whole)


@pytest.mark.parametrize(
    "options",
    [
        {"optimizer": {"rows": {"name": "sgd"}}},
        {"optimizer": {"dense": {"name": "adamw"}}},
        {"clip_norm": 1},
        {
            "callbacks": [
                mt.callbacks.LRScheduler(
                    "OneCycleLR", every="step", max_lr=0.01, total_steps=3, cycle_momentum=False
                )
            ]
        },
    ],
)
def test_a_setting_that_counts_in_steps_holds_the_size(options):
    assert noted(stream(2100), **options).sizes == [1024, 1024, 52]


@pytest.fixture
def four_cores(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(threads, "available_cores", lambda: 4)
    before = torch.get_num_threads()
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize(
    ("own", "work", "options", "used"),
    [(3, 2**40, {}, 1), (3, 1, {}, 3), (6, 1, {}, 4), (1, 1, {}, 1), (1, 2**40, {"threads": 2}, 2)],
)
def test_threads_fit_the_work_and_the_cores_and_are_put_back(
    own, work, options, used, four_cores, monkeypatch
):
    monkeypatch.setattr(threads, "_WORK_FOR_A_THREAD", work)
    torch.set_num_threads(own)
    assert set(noted(stream(300), **options).threads) == {used}
    assert torch.get_num_threads() == own


def test_threads_that_the_environment_names_stay(four_cores, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    torch.set_num_threads(3)
    assert set(noted(stream(300)).threads) == {3}


def test_threads_are_put_back_after_an_error(four_cores):
    (model := deepfm(data := stream(300))).register_forward_hook(lambda *_: 1 / 0)
    torch.set_num_threads(3)
    with pytest.raises(ZeroDivisionError):
        noted(data, model)
    assert torch.get_num_threads() == 3
