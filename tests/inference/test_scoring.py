import numpy as np

from astroinfer.inference.optimize.scoring import maximise_by_scoring


def test_scoring_matches_the_closed_form_of_a_gaussian():
    values = np.random.default_rng(0).normal(3, 2, 4000)
    position, covariance = maximise_by_scoring(
        lambda z: -z[1] - ((values - z[0]) / np.exp(z[1])) ** 2 / 2, np.zeros(2), 1e-6 * np.eye(2)
    )
    np.testing.assert_allclose(position, [values.mean(), np.log(values.std())], atol=0.003)
    np.testing.assert_allclose(covariance.diagonal(), np.array([values.var(), 0.5]) / 4000, rtol=0.1)
