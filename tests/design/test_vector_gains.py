"""Sequential gains of vector outcomes against the linear-Gaussian closed form."""

import numpy as np
import pytest

from astroinfer.design.gaussian_gain import VectorGaussianGains
from astroinfer.design.utility_functions import MarginalInformationGain, TotalInformationGain


@pytest.mark.parametrize("target_indices", [[], [2]])
def test_conditional_gain_matches_closed_form(linear_model, target_indices):
    """Each of nine candidates measures three of the parabola's points, with an offset common to all."""
    components, draws = (np.arange(9)[:, None] + [0, 1, 3]) % 9, linear_model.draws

    def compute_moments(indices):
        return (linear_model.basis @ draws[indices].T)[components], np.full((9, 3), 2.0), np.full((9, 3), 1.5)

    def compute_exact_information(candidates):
        rows = components[candidates].ravel()
        return linear_model.compute_exact_information(rows, 4 * np.eye(len(rows)) + 2.25, target_indices)

    utility = (
        MarginalInformationGain(draws[None, :, target_indices]) if target_indices else TotalInformationGain()
    )
    gains = VectorGaussianGains(linear_model.build_forecast(), utility, compute_moments)
    np.testing.assert_allclose(gains.value, [compute_exact_information([i]) for i in range(9)], atol=0.04)
    gains.condition_on(0)
    expected = [compute_exact_information([0, i]) - compute_exact_information([0]) for i in range(9)]
    np.testing.assert_allclose(gains.value, expected, atol=0.04)
    assert np.abs(gains.individual_gains - expected).max() > 0.08
