"""The core's NUTS and the plugin's kernel sample the same posterior."""

import numpy as np
import pytest

import astroinfer


@pytest.mark.slow
def test_nuts_agrees_with_the_default():
    default, nuts = (
        astroinfer.case.run("ophiuchus", sampler=sampler, ess=400, seed=1, progress=False)
        for sampler in ("auto", "nuts")
    )
    assert default.converged and nuts.converged and nuts.sampler == "nuts"
    assert nuts.objects.columns.keys() == default.objects.columns.keys() and "profile" in nuts.details
    for name in ("cloud_distance[0]", "cloud_ebv[0]", "ebv_0"):
        expected, actual = (np.percentile(run.draws[name], [16, 50, 84]) for run in (default, nuts))
        np.testing.assert_allclose(actual, expected, atol=0.15 * np.ptp(expected), err_msg=name)
