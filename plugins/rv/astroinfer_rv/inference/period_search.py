"""Search for candidate orbits of one additional planet over the whole period prior.

Candidate periods come from the sinusoidal periodogram and from its summed harmonics, which hold the power of
an eccentric orbit. Random Keplerian orbits at those periods and across the prior are then refined by an
evolution strategy.
"""

from dataclasses import dataclass

import numpy as np

from astroinfer.sdk import InputError, Prior
from astroinfer_rv.model.periodogram import OVERSAMPLING, WeightedResiduals
from astroinfer_rv.model.priors import SHORTEST_PERIOD

MAX_FREQUENCIES = 20_000_000
_PEAK_COUNT = 24
_HARMONIC_COUNT = 6
_RANDOM_SEARCH_BUDGET = 3_000_000  # velocity evaluations for orbits at random frequencies
_REFINEMENT_STAGES = ((64, 4), (32, 6), (16, 10))  # (surviving orbits, generations)
_OFFSPRING_COUNT = 12


@dataclass(frozen=True)
class PeriodSearchResult:
    """Candidate orbits in order of decreasing score, and the periodogram.

    Attributes
    ----------
    residuals
        The residuals that were searched.
    orbits
        Shape (m, 5): frequency per day, eccentricity, periastron in days from the mean time, K in m/s and ω
        in radians.
    scores
        Each orbit's gain in ln L plus its approximate log prior volume, shape (m,).
    circular_orbits
        The highest periodogram peaks, in the format of `orbits`.
    frequency, delta_chi_square
        The periodogram: frequencies per day and the reduction in χ² at each.
    """

    residuals: WeightedResiduals
    orbits: np.ndarray
    scores: np.ndarray
    circular_orbits: np.ndarray
    frequency: np.ndarray
    delta_chi_square: np.ndarray

    def estimate_log_unsearched_evidence(
        self, period: Prior, k: Prior | float, searched_frequencies: np.ndarray
    ) -> float:
        """Estimate the log Bayes factor of a circular orbit away from `searched_frequencies`.

        It includes the diffuse probability of an undetectable planet, which belongs to no peak.

        Parameters
        ----------
        period, k
            Priors of the period in days and of K in m/s; `k` may be a fixed value.
        searched_frequencies
            Per day; one peak width on each side of them is excluded.

        Returns
        -------
        float
            The log Bayes factor against no additional planet.
        """
        nodes = np.geomspace(self.frequency[0], self.frequency[-1], 256)
        prior_mass = np.gradient(np.interp(self.frequency, nodes, 1 - period.cdf(1 / nodes)))
        peak_width = 1 / self.residuals.baseline
        for start, stop in np.searchsorted(
            self.frequency, searched_frequencies[:, None] + [-peak_width, peak_width]
        ):
            prior_mass[start:stop] = 0
        # The likelihood of K, averaged over phase, is a Rice distribution; x is K in units of its error.
        error = self.residuals.typical_error * np.sqrt(2 / len(self.residuals.time))
        x = np.linspace(0, 16, 65)
        k_masses = np.diff(k.cdf(x * error) if isinstance(k, Prior) else x * error >= k, prepend=0)
        observed = x[:49, None]
        occam_factor = (np.i0(x * observed) * np.exp(-(x**2 + observed**2) / 2)) @ k_masses
        penalty = np.interp(
            np.sqrt(np.abs(self.delta_chi_square)), observed[:, 0], np.log(occam_factor + 1e-30)
        )
        log_likelihood = np.where(
            prior_mass > 0,
            self.residuals.compute_log_likelihood_gain(self.delta_chi_square) + penalty,
            -1e300,
        )
        return float(
            log_likelihood.max() + np.log(np.exp(log_likelihood - log_likelihood.max()) @ prior_mass + 1e-300)
        )


def get_frequency_range(period: Prior | float) -> tuple[float, float]:
    """Return the frequency range of a period prior, excluding a thin tail towards zero period.

    Parameters
    ----------
    period
        The prior or fixed value, in days.

    Returns
    -------
    low, high
        Frequencies, per day.
    """
    if not isinstance(period, Prior):
        return 1 / period, 1 / period
    min_period, low_quantile, max_period = period.quantile(np.array([1e-6, 0.02, 1 - 1e-6]))
    return 1 / max_period, 1 / max(min_period, min(low_quantile, SHORTEST_PERIOD))


def search_periods(
    residuals: WeightedResiduals, band: tuple[float, float], max_ecc: float, rng: np.random.Generator
) -> PeriodSearchResult:
    """Search for the orbits that best fit `residuals`.

    Parameters
    ----------
    residuals
        The residuals of the current model.
    band
        Minimum and maximum frequency, per day.
    max_ecc
        Maximum eccentricity.
    rng
        Source of random numbers.

    Returns
    -------
    PeriodSearchResult
        The candidate orbits and the periodogram.
    """
    (low, high), baseline = band, residuals.baseline
    if (high - low) * baseline * OVERSAMPLING > MAX_FREQUENCIES:
        raise InputError(
            f"Periods down to {1 / high:.3g} d over {baseline:.0f} d of data need more than "
            f"{MAX_FREQUENCIES:,} trial frequencies. Check that the times are in days, or raise the "
            "period's lower limit with --prior."
        )
    frequency, delta_chi_square = residuals.compute_periodogram(low, high)
    peak_frequencies = _find_peak_frequencies(frequency, delta_chi_square)
    harmonics = np.arange(1, _HARMONIC_COUNT + 1)
    fundamentals = frequency[frequency > low * _HARMONIC_COUNT] / _HARMONIC_COUNT
    harmonic_power = np.interp(np.outer(harmonics, fundamentals), frequency, delta_chi_square).sum(axis=0)
    candidate_frequencies = np.concatenate(
        [
            peak_frequencies,
            np.outer(peak_frequencies[:6], 1 / harmonics[1:3]).ravel(),
            _find_peak_frequencies(fundamentals, harmonic_power),
        ]
    )
    candidate_frequencies = np.repeat(
        candidate_frequencies[(candidate_frequencies >= low) & (candidate_frequencies <= high)], 32
    )
    candidate_frequencies += rng.normal(size=len(candidate_frequencies)) * 0.2 / baseline
    random_frequencies = np.exp(
        rng.uniform(np.log(low), np.log(high), min(_RANDOM_SEARCH_BUDGET // len(residuals.time), 60_000))
    )

    def clip_orbits(orbits: np.ndarray) -> np.ndarray:
        return np.clip(orbits, [low, 0, -np.inf], [high, min(max_ecc, 0.985), np.inf])

    def score_orbits(orbits: np.ndarray) -> np.ndarray:
        return residuals.compute_log_likelihood_gain(
            residuals.fit_keplerians(orbits)[0]
        ) + _estimate_log_prior_volume(orbits)

    circular_orbits = np.column_stack([peak_frequencies, np.zeros((len(peak_frequencies), 2))])
    orbits = clip_orbits(
        np.vstack(
            [
                circular_orbits,
                _draw_random_orbits(
                    np.concatenate([candidate_frequencies, random_frequencies]), residuals, rng
                ),
            ]
        )
    )
    scores = score_orbits(orbits)
    for survivor_count, generation_count in _REFINEMENT_STAGES:
        best_indices = _select_distinct_orbits(orbits, scores, baseline)[:survivor_count]
        orbits, scores, rows = orbits[best_indices], scores[best_indices], np.arange(len(best_indices))
        for _ in range(generation_count):
            offspring = clip_orbits(_perturb_orbits(orbits, baseline, rng))
            offspring_scores = score_orbits(offspring.reshape(-1, 3)).reshape(len(orbits), -1)
            best_offspring = offspring_scores.argmax(axis=1)
            orbits = np.where(
                (offspring_scores[rows, best_offspring] > scores)[:, None],
                offspring[rows, best_offspring],
                orbits,
            )
            scores = np.maximum(scores, offspring_scores[rows, best_offspring])
    best_indices = _select_distinct_orbits(orbits, scores, baseline)
    orbits, circular_orbits = (
        np.column_stack([candidates, *residuals.fit_keplerians(candidates)[1:]])
        for candidates in (orbits[best_indices], circular_orbits)
    )
    return PeriodSearchResult(
        residuals, orbits, scores[best_indices], circular_orbits, frequency, delta_chi_square
    )


def format_residual_notes(residuals: WeightedResiduals) -> tuple[str, ...]:
    """Report a sinusoid in the residuals with a false-alarm probability below 0.001.

    Parameters
    ----------
    residuals
        The residuals of the current model.

    Returns
    -------
    tuple[str, ...]
        One note, or none.
    """
    frequency, delta_chi_square = find_significant_frequencies(residuals)
    if not len(delta_chi_square):
        return ()
    return (
        f"The residuals contain a significant signal at {1 / frequency[delta_chi_square.argmax()]:.5g} d, or "
        "an alias. "
        "It may be a planet, a trend or stellar activity, and can bias this fit: try one more planet.",
    )


def find_significant_frequencies(residuals: WeightedResiduals) -> tuple[np.ndarray, np.ndarray]:
    """Compute the periodogram where its false-alarm probability is below 0.001.

    Parameters
    ----------
    residuals
        The residuals of the current model.

    Returns
    -------
    frequency, delta_chi_square
        The significant frequencies, per day, and the reduction in χ² at each.
    """
    low, high = 0.5 / residuals.baseline, 1 / SHORTEST_PERIOD
    trial_count, dof = high * residuals.baseline, len(residuals.time) - residuals.columns.shape[1] - 3
    if low >= high or trial_count * OVERSAMPLING > MAX_FREQUENCIES or dof < 5 or not residuals.chi_square:
        return np.zeros(0), np.zeros(0)
    frequency, delta_chi_square = residuals.compute_periodogram(low, high)
    power = np.clip(delta_chi_square / residuals.chi_square, 0, 1 - 1e-12)
    # The F test's single-frequency p-value times the effective number of peaks in the band, which grows as
    # the square root of the power.
    is_significant = (1 - power) ** (dof / 2) * trial_count * np.sqrt(1 + dof * power / 2) < 1e-3
    return frequency[is_significant], delta_chi_square[is_significant]


def _find_peak_frequencies(frequency: np.ndarray, power: np.ndarray) -> np.ndarray:
    """Return the highest local maxima, endpoints included, ranked under a log-uniform period prior."""
    padded = np.pad(power, 1, constant_values=-np.inf)
    maxima = np.flatnonzero((power >= padded[:-2]) & (power > padded[2:]))
    return frequency[maxima[np.argsort(2 * np.log(frequency[maxima]) - power[maxima])[:_PEAK_COUNT]]]


def _draw_random_orbits(
    frequency: np.ndarray, residuals: WeightedResiduals, rng: np.random.Generator
) -> np.ndarray:
    """Draw an orbit at each frequency, with periastron near a large residual, as a short passage implies."""
    ecc = 1 - np.exp(rng.uniform(np.log(0.04), np.log(0.8), len(frequency)))
    squared_residuals = residuals.columns[:, 0] ** 2 / residuals.weight + 1e-300
    reference_time = rng.choice(residuals.time, len(frequency), p=squared_residuals / squared_residuals.sum())
    return np.column_stack(
        [frequency, ecc, reference_time + rng.normal(size=len(ecc)) * 0.3 * (1 - ecc) ** 1.5 / frequency]
    )


def _perturb_orbits(orbits: np.ndarray, baseline: float, rng: np.random.Generator) -> np.ndarray:
    """Return offspring with log-uniform step scales, shape (orbits, offspring, 3)."""
    frequency, ecc, periastron = orbits.T[..., None]
    shape = (3, len(orbits), _OFFSPRING_COUNT)
    steps = rng.normal(size=shape) * np.exp(rng.uniform(np.log(0.02), 0, shape))
    passage_duration = (1 - ecc) ** 1.5
    offspring = (
        frequency + steps[0] * np.sqrt(passage_duration) * np.minimum(0.3 / baseline, frequency / 2),
        1 - (1 - ecc) * np.exp(0.7 * steps[1]),
        periastron + steps[2] * 0.4 * passage_duration / frequency,
    )
    return np.stack(offspring, axis=-1)


def _estimate_log_prior_volume(orbits: np.ndarray) -> np.ndarray:
    """Approximate a fit's log prior volume, which penalises short periods and high eccentricities."""
    return 2 * np.log1p(-orbits[:, 1]) - np.log(orbits[:, 0])


def _select_distinct_orbits(orbits: np.ndarray, scores: np.ndarray, baseline: float) -> np.ndarray:
    """Return the index of the best orbit per half peak width and eccentricity class, best first."""
    order = np.argsort(-scores)
    bins = 2 * np.rint(2 * baseline * orbits[order, 0]) + (orbits[order, 1] > 0.7)
    return order[np.sort(np.unique(bins, return_index=True)[1])]
