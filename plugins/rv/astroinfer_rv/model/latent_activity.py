"""The latent rotation and magnetic cycle that drive the activity indicators (Rajpaul et al. 2015).

Each indicator of each instrument is a channel, with its own offset, noise, and amplitudes for the rotation,
its time derivative and the cycle. Planets do not move the indicators, so the latent processes are conditioned
on them once, before any orbit is fitted. The velocities then depend on the conditional means, and on
processes scaled by the conditional standard deviations.
"""

from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from astroinfer.sdk import Parameter, Prior, Problem, applicable, resolve, run_tempering
from astroinfer_rv.model.indicators import IndicatorSeries, collect_indicator_series
from astroinfer_rv.model.semiseparable import (
    Term,
    build_damped_cosines,
    compute_oscillator_rates,
    create_oscillators,
    differentiate_oscillators,
    smooth,
    whiten,
)

ROTATION_PERIOD_PRIOR, CYCLE_PERIOD_PRIOR = "LogUniform(2, 100)", "LogUniform(700, 10000)"
# Log-uniform ranges: the two quality factors; the factors on the two amplitudes and on the noise; and the
# harmonic's amplitude over the rotation's.
_RANGES = ((0.51, 30), (0.6, 8), (0.2, 3), (0.1, 3), (0.1, 2), (0.2, 2))
_MIN_VARIANCES = (0.1, 0.02)  # of the rotation and the cycle: no indicator traces the velocities exactly
_PARTICLE_COUNT, _AVERAGED_COUNT, _EM_ITERATIONS = 96, 12, 5
_MIN_NOISE_VARIANCE, _LOADING_PRIOR_COUNT = 0.02, 2.0


@dataclass(frozen=True, eq=False)
class LatentActivity:
    """The model of the indicators.

    Attributes
    ----------
    series
        The measurements.
    coefficients
        For each channel, its amplitudes for the rotation, its derivative and the cycle, then its offset;
        shape (channels, 4), in standard deviations of the channel.
    noise_variance
        Shape (channels,).
    hyperparameters
        Shape (8, draws): the periods of the rotation and the cycle in days, then the values of `_RANGES`.
    """

    series: IndicatorSeries
    coefficients: np.ndarray
    noise_variance: np.ndarray
    hyperparameters: np.ndarray

    def evaluate(self, time: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Condition the latent processes, each of unit variance, on the indicators.

        Parameters
        ----------
        time
            In days, shape (n,).

        Returns
        -------
        mean
            Of the rotation, its derivative and the cycle; shape (n, 3).
        scale
            The standard deviations of the rotation and the cycle about those means; shape (n, 2).
        """
        return _evaluate_cached(self, time.tobytes())

    def compute_moments(self, time: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the three latents' means, shape (rows, 3, draws), and covariances, (rows, 3, 3, draws).

        The rows are those of `series`, then the further `time`.
        """
        all_times = np.concatenate([self.series.time, time])
        order, padding = np.argsort(all_times, kind="stable"), ((0, len(time)), (0, 0))
        term, probes = self._build_terms(all_times[order], np.pad(self._get_loadings(), padding)[order])
        variance = np.pad(self._get_noise_variance(), padding, constant_values=1.0)[order]
        mean, covariance = smooth(term, variance, np.pad(self._get_residuals(), padding)[order], probes)
        return mean[np.argsort(order)], covariance[np.argsort(order)]

    def compute_log_likelihood(self) -> np.ndarray:
        """Return the indicators' log-likelihood up to a constant, shape (draws,)."""
        term = self._build_terms(self.series.time, self._get_loadings())[0]
        innovations, deviations = whiten(term, self._get_noise_variance(), self._get_residuals()[:, None])
        return -(innovations[:, 0] ** 2 / 2 + np.log(deviations)).sum(axis=0)

    def run_em_step(self) -> LatentActivity:
        """Update each channel's coefficients and noise by one expectation-maximisation step."""
        mean, covariance = self.compute_moments(np.zeros(0))
        factors = self.hyperparameters[[4, 4, 5]]
        regressors = np.concatenate([mean * factors, np.ones_like(mean[:, :1])], axis=1)
        products = (regressors[:, :, None] * regressors[:, None]).mean(axis=-1)
        products[:, :3, :3] += (covariance * factors * factors[:, None]).mean(axis=-1)
        coefficients, variances = self.coefficients.copy(), self.noise_variance.copy()
        for channel, previous in enumerate(self.coefficients):
            mask = self.series.channel == channel
            values, gram = self.series.values[mask], products[mask].sum(axis=0)
            projection = values @ regressors[mask].mean(axis=-1)
            coefficients[channel] = fitted = np.linalg.solve(
                gram + _LOADING_PRIOR_COUNT * np.eye(4), projection + _LOADING_PRIOR_COUNT * previous
            )
            variance = (values @ values - 2 * fitted @ projection + fitted @ gram @ fitted) / len(values)
            variances[channel] = max(variance, _MIN_NOISE_VARIANCE) / np.mean(self.hyperparameters[6] ** 2)
        return replace(self, coefficients=coefficients, noise_variance=variances)

    def _get_loadings(self) -> np.ndarray:
        return self.coefficients[self.series.channel, :3]

    def _get_residuals(self) -> np.ndarray:
        return (self.series.values - self.coefficients[self.series.channel, 3])[:, None]

    def _get_noise_variance(self) -> np.ndarray:
        return self.noise_variance[self.series.channel, None] * self.hyperparameters[6] ** 2

    def _build_terms(self, time: np.ndarray, loadings: np.ndarray) -> tuple[Term, list[Term]]:
        """Return the process that the rows measure, and the three latents; all restart if time goes back."""
        (damping, cycle_damping), (frequency, cycle_frequency) = compute_oscillator_rates(
            self.hyperparameters[:2], self.hyperparameters[2:4]
        )
        oscillators = create_oscillators(
            [damping, damping, cycle_damping], [frequency, 2 * frequency, cycle_frequency]
        )
        elapsed = (time - time[0])[:, None, None]
        time_step = np.diff(elapsed, axis=0, prepend=0)
        term = build_damped_cosines(oscillators, elapsed, np.abs(time_step), time_step >= 0)
        harmonic = self.hyperparameters[7]

        def weigh_rotation(harmonic: np.ndarray) -> np.ndarray:
            return np.array([1 + 0 * harmonic, harmonic, 0 * harmonic] * 2) / np.hypot(1, harmonic)

        frequency_ratio = np.hypot(damping, 2 * frequency) / np.hypot(damping, frequency)
        probes = [
            term.scale(weigh_rotation(harmonic)),
            differentiate_oscillators(term, oscillators).scale(weigh_rotation(frequency_ratio * harmonic)),
            term.scale(np.array([0.0, 0, 1] * 2)[:, None]),
        ]
        amplitudes = loadings.T[:, :, None, None] * self.hyperparameters[[4, 4, 5], None, None]
        _, left, right = np.sum([p.scale(a) for p, a in zip(probes, amplitudes, strict=True)], axis=0)
        return Term(term.decay, left, right), probes


def infer_latent_activity(problem: Problem) -> LatentActivity | None:
    """Fit the latent processes to the indicators. The result depends on no seed, and is cached.

    Parameters
    ----------
    problem
        The data, and any priors on ``gp_period`` and ``cycle_period``.

    Returns
    -------
    LatentActivity or None
        None if the data have no usable indicator.
    """
    if (series := collect_indicator_series(problem.data)) is None:
        return None
    declared = [
        Parameter("gp_period", ROTATION_PERIOD_PRIOR, bounds=(1e-6, np.inf)),
        Parameter("cycle_period", CYCLE_PERIOD_PRIOR, bounds=(1e-6, np.inf)),
    ]
    return _fit_series(
        series, tuple(p.prior for p in resolve(declared, applicable(problem.priors, declared)))
    )


@lru_cache(maxsize=8)
def _fit_series(series: IndicatorSeries, period_priors: tuple[Prior | float, ...]) -> LatentActivity:
    """Alternate between the channels' coefficients and the hyperparameters."""
    levels = (np.arange(256) + 0.5) / 256
    tables = [p.quantile(levels) if isinstance(p, Prior) else np.full(len(levels), p) for p in period_priors]
    tables += [low * (high / low) ** levels for low, high in _RANGES]
    signs = np.array(series.signs)[:, None]
    model = LatentActivity(
        series,
        signs * [0.5, 0.0, 0.5, 0.0],
        np.full(len(signs), 0.5),
        np.array([[np.median(table)] for table in tables]),
    )
    if len(signs) == 1:  # the hyperparameters' factors are then the channel's amplitudes and noise
        return _sample_hyperparameters(model, levels, tables)
    # The channels' relative phases are not known yet, so at first each has processes of its own.
    order = np.argsort(series.channel, kind="stable")
    separate = replace(
        series, time=series.time[order], channel=series.channel[order], values=series.values[order]
    )
    model = replace(_sample_hyperparameters(replace(model, series=separate), levels, tables), series=series)
    for _ in range(2 * _EM_ITERATIONS):
        model = model.run_em_step()
    # Move the factors into the coefficients, so that their ranges are again centred on the fit.
    factors = np.sqrt(np.mean(model.hyperparameters[4:7] ** 2, axis=1))
    coefficients = model.coefficients * [factors[0], factors[0], factors[1], 1]
    model = replace(model, coefficients=coefficients, noise_variance=model.noise_variance * factors[2] ** 2)
    model = _sample_hyperparameters(model, levels, tables)
    for _ in range(_EM_ITERATIONS):
        model = model.run_em_step()
    return model


def _sample_hyperparameters(
    model: LatentActivity, levels: np.ndarray, tables: list[np.ndarray]
) -> LatentActivity:
    """Draw the hyperparameters by the core's tempering, in the unit cube of their priors' quantiles."""
    rng = np.random.default_rng(0)

    def build_model(points: np.ndarray) -> LatentActivity:
        values = [np.interp(x, levels, table) for x, table in zip(points.T, tables, strict=True)]
        return replace(model, hyperparameters=np.array(values))

    points = rng.uniform(size=(2 * _PARTICLE_COUNT, len(tables)))
    log_likelihood = build_model(points).compute_log_likelihood()

    def move_particles(indices: np.ndarray, beta: float) -> None:
        nonlocal points, log_likelihood
        points, log_likelihood = points[indices], log_likelihood[indices]
        for _ in range(2):
            scales = (points.std(axis=0) + 0.01) * 10 ** rng.uniform(-1.5, 0.5, points.shape)
            proposed = np.abs((points + scales * rng.normal(size=points.shape) + 1) % 2 - 1)  # reflected
            proposed_log_likelihood = build_model(proposed).compute_log_likelihood()
            accepted = -rng.exponential(size=len(points)) < beta * (proposed_log_likelihood - log_likelihood)
            points[accepted], log_likelihood[accepted] = proposed[accepted], proposed_log_likelihood[accepted]

    run_tempering(lambda: log_likelihood, move_particles, _PARTICLE_COUNT, rng, ess_fraction=0.3)
    return build_model(points[:: _PARTICLE_COUNT // _AVERAGED_COUNT])


@lru_cache(maxsize=8)
def _evaluate_cached(model: LatentActivity, time: bytes) -> tuple[np.ndarray, np.ndarray]:
    means, covariances = (x[len(model.series.time) :] for x in model.compute_moments(np.frombuffer(time)))
    variance = (np.einsum("nqqd->nq", covariances) / means.shape[-1] + means.var(axis=-1))[:, [0, 2]]
    return means.mean(axis=-1), np.sqrt(_MIN_VARIANCES + (1 - np.array(_MIN_VARIANCES)) * variance.clip(0, 1))
