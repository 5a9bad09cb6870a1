"""Velocities that cannot constrain an orbit raise an error before sampling."""

import pytest

import astroinfer


@pytest.mark.parametrize(
    ("time", "rv", "message"),
    [
        ([5.5], [1], "more than one epoch"),
        ([5.5] * 4, [1, -4, 7, 2], "more than one epoch"),
        ([1, 2, 3, 4], [5] * 4, "constant"),
    ],
)
def test_degenerate_velocities_raise_input_error(time, rv, message):
    with pytest.raises(astroinfer.InputError, match=message):
        astroinfer.fit("rv", {"time": time, "rv": rv, "rv_error": [3] * len(rv)}, planets=1)
