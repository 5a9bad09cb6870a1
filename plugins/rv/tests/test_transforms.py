"""The transforms must preserve the requested prior over the orbit."""

import numpy as np
import pytest
from scipy import stats

from astroinfer.api import setup
from astroinfer.inference.generic_kernel import assemble_posterior
from astroinfer_rv.model.forward_model import compute_event_time

DATA = {"time": np.array([100.0, 130, 175]), "rv": np.zeros(3), "rv_error": np.ones(3)}
FIXED = {"k": 1, "offset": 0, "jitter": 0}
SHAPE = {"period": 10, "ecc": 0.4, "omega": 2}


def build_posterior(priors):
    plugins = setup.load_registry()
    return assemble_posterior(
        plugins,
        setup.build_problem(
            plugins,
            "rv",
            [DATA],
            setup.load_settings(None, options={"noise": "white", "trend": 0}, priors=FIXED | priors),
        ),
    )[0]


def evaluate_prior_on_grid(posterior, node_count):
    """Return the parameter values and the prior mass at each grid node."""
    axes = [
        (np.arange(node_count) + 0.5) / node_count * (2 * np.pi if is_angle else 9) - (0 if is_angle else 4.5)
        for is_angle in posterior.space.angles
    ]
    z = np.stack(np.meshgrid(*axes), axis=-1).reshape(-1, len(axes))
    evaluation = posterior.evaluate(z)
    values, mass = posterior.named(evaluation.values), np.exp(evaluation.prior_terms.sum(axis=1))
    has_mass = mass > 1e-3 * mass.max()
    np.testing.assert_allclose(posterior.coordinates(values)[has_mass], z[has_mass], atol=1e-6)
    return values, mass * np.prod([axis[1] - axis[0] for axis in axes])


def test_eccentricity_and_angle_priors_are_preserved():
    priors = {"period": 10, "ecc": "Beta(2, 3)", "omega": "VonMises(-2, 1.5)"}
    values, mass = evaluate_prior_on_grid(build_posterior(priors), 50)
    assert mass.sum() == pytest.approx(1, abs=2e-3)
    assert mass @ values["ecc[0]"] == pytest.approx(0.4, abs=2e-3)
    expected = stats.vonmises(1.5).expect(np.cos) * np.exp(-2j)
    assert mass @ np.exp(1j * values["omega[0]"]) == pytest.approx(expected, abs=2e-3)
    assert abs(mass @ np.exp(1j * values["mean_anomaly[0]"])) < 1e-3


@pytest.mark.parametrize(("event", "width"), [("t_conj", 2.0), ("t_peri", 4.0), ("t_conj", 500.0)])
def test_wide_event_prior_wraps_onto_phase(event, width):
    values, mass = evaluate_prior_on_grid(build_posterior(SHAPE | {event: f"Normal(1003, {width})"}), 200)
    time = values[f"{event}[0]"]
    assert mass.sum() == pytest.approx(1, abs=1e-4)
    assert np.abs(time - 1003).max() <= 5
    expected = np.exp(-((2 * np.pi * width / 10) ** 2) / 2)
    assert mass @ np.exp(2j * np.pi * (time - 1003) / 10) == pytest.approx(expected, abs=1e-4)
    np.testing.assert_allclose(compute_event_time(event, values, 0, 137.5, 1003), time)


def test_narrow_event_prior_determines_phase():
    values, mass = evaluate_prior_on_grid(build_posterior(SHAPE | {"t_conj": "Normal(1003, 0.01)"}), 200)
    assert mass @ (values["t_conj[0]"] - 1003) ** 2 == pytest.approx(1e-4, rel=1e-3)
    np.testing.assert_allclose(
        compute_event_time("t_conj", values, 0, 137.5, 1003), values["t_conj[0]"], rtol=1e-12
    )
