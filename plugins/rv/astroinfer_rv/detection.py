"""The probability that a planet of known period is detected, against K = 0."""

from collections.abc import Sequence

import numpy as np

from astroinfer.sdk import Data, Draws, Parameter, Prior, resolve
from astroinfer_rv.model.distributions import compute_inlier_weights
from astroinfer_rv.model.forward_model import compute_mean_velocity, compute_planet_velocity
from astroinfer_rv.model.noise import build_process, select_rows
from astroinfer_rv.model.residuals import apply_whitening, group_by_base_name
from astroinfer_rv.model.semiseparable import whiten

_DRAW_COUNT, _CELL_COUNT, _HALF_WIDTH = 512, 48, 6.0  # the grid of K spans this many conditional errors


def compute_detection_probability(
    data: Data, draws: Draws, planet: int, parameters: Sequence[Parameter]
) -> float:
    """Compute the probability that K is not 0, from even prior odds.

    Given the other parameters the likelihood of K is Gaussian, so the Bayes factor of K = 0 is the posterior
    mean of L(0) / ∫ L(K) p(K) dK. If K may be negative, the alternative is a positive K with the default
    prior.

    Parameters
    ----------
    data
        The likelihood's row arrays and constants.
    draws
        Posterior draws by parameter name, shape (chains, draws).
    planet
        Planet index, from 0. Its K must be free.
    parameters
        The parameters, with resolved priors.

    Returns
    -------
    float
        The probability.
    """
    prior = next(parameter.prior for parameter in parameters if parameter.name == f"k[{planet}]")
    rows = np.linspace(0, draws[f"k[{planet}]"].size - 1, _DRAW_COUNT).astype(int)
    estimate, error = _fit_amplitudes(data, {name: x.ravel()[rows] for name, x in draws.items()}, planet)
    log_evidence = _integrate_amplitude(prior, estimate, error)
    log_alternative = log_evidence
    if prior.low < 0:
        positive = Parameter("k", f"ModifiedJeffreys(1, {min(prior.high, 1e6)})")
        log_alternative = _integrate_amplitude(resolve([positive], {})[0].prior, estimate, error)
    log_null, log_planet = (
        np.logaddexp.reduce(x - log_evidence) for x in (-((estimate / error) ** 2) / 2, log_alternative)
    )
    return float(np.exp(log_planet - np.logaddexp(log_null, log_planet)))


def _fit_amplitudes(data: Data, draws: Draws, planet: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the least-squares K and its error at each of the flat `draws`, given the other parameters."""
    all_params = [
        group_by_base_name(dict(zip(draws, row, strict=True))) for row in zip(*draws.values(), strict=True)
    ]
    is_planet, elapsed = np.arange(len(data["active"])) == planet, data["time"] - data["epoch"]
    columns = np.array(
        [
            [
                data["rv"] - compute_mean_velocity(params, data),
                compute_planet_velocity(params | {"k": 1.0}, is_planet, elapsed),
            ]
            for params in all_params
        ]
    )
    batch = {name: np.array([params[name] for params in all_params]).T for name in all_params[0]}
    if "gp_quality" in batch:
        order = np.argsort(data["time"], kind="stable")
        rows = select_rows(data, order)
        whitened = whiten(*build_process(batch, rows), columns.T[order], rows.get("gain_mask"))[0]
    else:
        whitened = np.array([apply_whitening(p, data, x) for p, x in zip(all_params, columns, strict=True)]).T
    scores, shapes = whitened[:, 0], whitened[:, 1]
    weighted_shapes = shapes * compute_inlier_weights(batch, scores)
    precision = (weighted_shapes * shapes).sum(axis=0) + 1e-300
    return draws[f"k[{planet}]"] + (weighted_shapes * scores).sum(axis=0) / precision, precision**-0.5


def _integrate_amplitude(prior: Prior, estimate: np.ndarray, error: np.ndarray) -> np.ndarray:
    """Return ln ∫ exp(−(K − estimate)² / 2 error²) p(K) dK for each draw."""
    centre = np.clip(estimate, prior.low, prior.high)
    limits = np.clip([centre - _HALF_WIDTH * error, centre + _HALF_WIDTH * error], prior.low, prior.high)
    edges = np.linspace(*limits, _CELL_COUNT + 1)
    log_masses = np.log(np.maximum(np.diff(prior.cdf(edges), axis=0), 1e-300))
    return np.logaddexp.reduce(log_masses - (((edges[1:] + edges[:-1]) / 2 - estimate) / error) ** 2 / 2)
