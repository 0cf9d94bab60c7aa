import threading

import numpy as np

import monolith_torch as mt
from tests.serving.telltale import IDS, Telltale, TelltaleRun
from tests.waiting import wait_until


def test_no_prediction_sees_part_of_a_delta(tmp_path):
    run, seen, done = TelltaleRun(tmp_path), [], threading.Event()

    def ask():
        while not done.is_set():
            seen.append(np.unique(predictor.predict({"a": IDS, "b": IDS})).tolist())

    with mt.load(tmp_path, model=Telltale, follow=True, poll_every=0.001) as predictor:
        askers = [threading.Thread(target=ask) for _ in range(2)]
        for thread in askers:
            thread.start()
        try:
            for _ in range(30):
                run.advance()
                wait_until(lambda: predictor.version.step == run.step)
        finally:
            done.set()
            for thread in askers:
                thread.join()
    assert len(seen) >= 30 and all(values == [1.0] for values in seen)
