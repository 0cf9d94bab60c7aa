import pytest
import torch

from monolith_torch.models.standardize import Standardize


def taken_in(numbers, batch_size=1000):
    layer = Standardize(numbers.shape[1])
    for part in numbers.split(batch_size):
        layer(part)
    return layer.eval()


def assert_scaled_as_if_only_seen(layer, numbers, tolerance):
    deviation, mean = torch.std_mean(numbers.asinh(), 0)
    assert ((layer.mean - mean).abs() < tolerance * deviation).all()
    torch.testing.assert_close(layer.variance.sqrt(), deviation, rtol=tolerance, atol=0)


def test_a_vector_is_shrunk_by_the_fourth_root_of_its_size():
    deviations = Standardize(17, [1, 16])(torch.randn(1000, 17)).std(dim=0)
    assert deviations.tolist() == pytest.approx([1] + [0.5] * 16, abs=0.01)


def prices(rows):
    return torch.randn(rows, 1, generator=torch.Generator().manual_seed(0)).add(3).exp()


def test_a_young_one_has_the_mean_and_variance_of_all_that_it_trained_on():
    numbers = torch.rand(101, 3, generator=torch.Generator().manual_seed(0)) * 3
    numbers[::2, 1], numbers[:, 2] = 0, 0
    layer = taken_in(numbers, [1, 60, 40])
    layer(numbers * 9)
    torch.testing.assert_close((layer.variance, layer.mean), torch.var_mean(numbers.asinh(), 0, correction=0))


@pytest.mark.parametrize("wrong", [1e30, -1e30, 2.0**31])
@pytest.mark.parametrize("rows", [slice(1000), slice(50_000, 51_000), slice(0, None, 101)], ids=str)
def test_wrong_values_leave_the_scale_of_the_others(rows, wrong):
    numbers = prices(101_000)
    numbers[rows] = wrong
    assert_scaled_as_if_only_seen(taken_in(numbers), prices(101_000), 0.2)


def test_columns_that_are_mostly_missing_or_very_narrow_keep_their_scale():
    sparse, narrow = prices(100_000), 2000 + prices(100_000).log()
    sparse[torch.arange(100_000) % 50 != 0] = 0
    numbers = torch.cat([sparse, narrow, prices(100_000) * 1e-5], dim=1)
    assert_scaled_as_if_only_seen(taken_in(numbers), numbers, 0.1)


def test_a_constant_column_may_begin_to_vary():
    numbers = torch.cat([torch.ones(20_000, 1), prices(100_000)])
    assert_scaled_as_if_only_seen(taken_in(numbers), prices(100_000), 0.1)
