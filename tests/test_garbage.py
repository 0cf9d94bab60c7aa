import gc

import pytest

from monolith_torch.garbage import collected_rarely


@pytest.fixture(autouse=True)
def restored_thresholds():
    before = gc.get_threshold()
    yield
    gc.set_threshold(*before)


@pytest.mark.parametrize(("own", "meanwhile"), [(700, 10_000), (50_000, 50_000), (0, 0)])
def test_the_programs_threshold_is_only_raised_and_comes_back_after_an_error(own, meanwhile):
    gc.set_threshold(own, 7, 9)
    with pytest.raises(KeyError), collected_rarely():
        assert gc.get_threshold() == (meanwhile, 7, 9)
        raise KeyError
    assert gc.get_threshold() == (own, 7, 9)


def test_it_comes_back_when_two_jobs_end_in_the_order_that_they_began():
    gc.set_threshold(700)
    jobs = collected_rarely(), collected_rarely()
    for job in jobs:
        job.__enter__()
    for job in jobs:
        job.__exit__(None, None, None)
    assert gc.get_threshold()[0] == 700
