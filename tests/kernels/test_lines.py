import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from monolith_torch.kernels.lines import count_lines


@given(st.text("a\t\r\n", max_size=200).map(str.encode))
def test_it_counts_the_lines_that_are_not_empty(text):
    assert count_lines(np.frombuffer(bytearray(text), np.uint8)) == sum(map(bool, text.splitlines()))
