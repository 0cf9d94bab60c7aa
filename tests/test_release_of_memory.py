"""What has been encoded or decoded is freed at once, and does not wait for the cycle collector."""

import gc
import weakref

import numpy as np
import pytest
import torch

from monolith_torch.checkpoint import tensor_file
from monolith_torch.table import codec


@pytest.fixture(autouse=True)
def no_collector():
    gc.disable()
    yield
    gc.enable()


def test_the_arrays_of_a_record():
    array = np.zeros(10)
    alive = weakref.ref(array)
    codec.decode(codec.encode({"rows": [array]}))
    del array
    assert alive() is None


def test_the_tensors_of_a_file():
    alive = weakref.ref(
        tensor_file.from_bytes(tensor_file.to_bytes({"weights": [torch.zeros(10)]}))["weights"][0]
    )
    assert alive() is None
