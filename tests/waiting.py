import time


def wait_until(condition, *, every=0.05):
    """Return what `condition` gives once that is true. The limit only ends a hang: nothing is timed."""
    deadline = time.monotonic() + 400
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(every)
    return result
