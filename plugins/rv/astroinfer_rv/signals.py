"""Period summaries of a posterior: modes, signal probabilities and possible non-planetary origins."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from astroinfer.sdk import Dataset, Draws, statistics
from astroinfer_rv.inference.peak_labels import label_peaks
from astroinfer_rv.inference.period_search import find_significant_frequencies
from astroinfer_rv.model.indicators import iterate_indicator_residuals
from astroinfer_rv.noise_summary import format_probability

_MIN_MODE_WEIGHT, _MIN_SIGNAL_PROBABILITY, _MIN_NOTE_PROBABILITY = 0.002, 0.01, 0.1
SECURE_PROBABILITY, _EXTRA_PLANET_PROBABILITY = 0.9, 0.95
_MAX_SIGNAL_WIDTH = 2  # of a signal's 68% interval, in peak widths


def label_modes(
    draws: Draws, planet_count: int, phase_baseline: float
) -> tuple[np.ndarray, list[dict[str, Any]]]:
    """Assign each draw to a mode, which is a choice of period peak for each planet.

    Modes whose weight is too small or too uncertain share one additional label.

    Parameters
    ----------
    draws
        Posterior draws by parameter name, shape (chains, draws).
    planet_count
        Number of planets.
    phase_baseline
        Time span in days; its reciprocal is the width of a periodogram peak.

    Returns
    -------
    labels
        Each draw's mode, from 0 for the most probable; shape (chains, draws).
    summaries
        Each mode's ``weight``, ``weight_error`` and period statistics; empty if there is one mode.
    """
    shape, names = next(iter(draws.values())).shape, [f"period[{i}]" for i in range(planet_count)]
    size = int(np.prod(shape))
    peak_labels = np.zeros((size, planet_count + 1), dtype=int)
    for i, name in enumerate(names):
        peak_labels[:, i] = label_peaks(phase_baseline / draws[name].ravel(), max(4, _MIN_MODE_WEIGHT * size))
    _, labels, counts = np.unique(peak_labels, axis=0, return_inverse=True, return_counts=True)
    labels = labels.ravel()
    for label, count in enumerate(counts):
        if count < max(4, _MIN_MODE_WEIGHT * size) or count / size < 1.5 * _estimate_weight_error(
            labels == label
        ):
            labels[labels == label] = len(counts)
    labels = np.argsort(np.argsort(-np.bincount(labels), kind="stable"))[labels].reshape(shape)
    summaries = []
    for mask in (labels == label for label in range(labels.max() + 1)):
        parameters = {name: statistics(draws[name][mask]) for name in names}
        summaries.append(
            {
                "weight": float(mask.mean()),
                "weight_error": _estimate_weight_error(mask),
                "parameters": parameters,
            }
        )
    return labels, summaries if len(summaries) > 1 else []


def summarise_signals(
    dataset: Dataset,
    draws_by_count: Mapping[int, Draws],
    count_probabilities: Mapping[int, float],
    phase_baseline: float,
    assumed_count: int,
) -> list[dict[str, Any]]:
    """List the period peaks, each with the probability of a planet there, averaged over counts.

    Parameters
    ----------
    dataset
        The validated columns.
    draws_by_count
        Posterior draws for each planet count, shape (chains, draws) per parameter.
    count_probabilities
        Posterior probability of each planet count.
    phase_baseline
        Time span in days; its reciprocal is the width of a periodogram peak.
    assumed_count
        Number of planets that every count has, and whose probability is therefore not computed.

    Returns
    -------
    list[dict[str, Any]]
        Each signal's ``weight``, the fraction of draws with a planet there; its ``probability``, which is the
        weight, or None for an assumed planet; ``period`` (days), ``k`` (m/s) and ``labels``. The largest
        weight is first.
    """
    size, draw_id_blocks, periods, amplitudes = 8192, [np.zeros(0)], [np.zeros(0)], [np.zeros(0)]
    assumption_blocks = [np.zeros(0)]
    for n, draws in draws_by_count.items():
        draw_count = round(count_probabilities[n] * size)
        for i in range(n):
            rows = np.linspace(0, draws[f"k[{i}]"].size - 1, draw_count).astype(int)
            draw_id_blocks.append(n * size + np.arange(draw_count, dtype=float))
            periods.append(draws[f"period[{i}]"].ravel()[rows])
            amplitudes.append(draws[f"k[{i}]"].ravel()[rows])
            assumption_blocks.append(np.full(draw_count, float(i < assumed_count)))
    draw_ids, period, k, is_assumed = map(
        np.concatenate, (draw_id_blocks, periods, amplitudes, assumption_blocks)
    )
    labels, signals = label_peaks(phase_baseline / period, _MIN_MODE_WEIGHT * size), list[dict[str, Any]]()
    for mask in (labels == label for label in range(labels.max(initial=-1) + 1)):
        weight = min(len(np.unique(draw_ids[mask])) / size, 1.0)
        if (
            weight >= _MIN_SIGNAL_PROBABILITY
            and np.ptp(np.quantile(phase_baseline / period[mask], [0.16, 0.84])) < _MAX_SIGNAL_WIDTH
        ):
            signals.append(
                {
                    "probability": None if is_assumed[mask].mean() > 0.5 else weight,
                    "weight": weight,
                    "period": statistics(period[mask]),
                    "k": statistics(k[mask]),
                }
            )
    signals.sort(key=lambda signal: (-round(signal["weight"], 2), -signal["k"]["median"]))
    median_periods = [signal["period"]["median"] for signal in signals]
    return [
        signal | {"labels": signal_labels}
        for signal, signal_labels in zip(signals, _label_periods(dataset, median_periods), strict=True)
    ]


def format_signal_notes(signals: Sequence[Mapping[str, Any]]) -> list[str]:
    """Describe each signal with a probability of at least 0.1.

    Parameters
    ----------
    signals
        The result of `summarise_signals`.

    Returns
    -------
    list[str]
        One note per signal.
    """
    notes = []
    for signal in (signal for signal in signals if signal["weight"] >= _MIN_NOTE_PROBABILITY):
        period, probability = f"{signal['period']['median']:.6g} d", signal["probability"]
        text = f"Signal at {period}, K = {signal['k']['median']:.3g} m/s: "
        if limits := signal.get("upper_limits"):
            text = (
                f"The planet at {period} is not detected: probability {probability:.2f} against K = 0. At "
                f"{limits['confidence']:.0%}, K is under {limits['k']:.3g} m/s"
            )
            text += f" and m sin i under {limits['msini']:.3g} Earth masses" if "msini" in limits else ""
        elif probability is None:
            text += "assumed to be a planet, so its probability is not computed"
            text += f"; this period has {signal['weight']:.0%} of the draws" * (signal["weight"] < 0.99)
        else:
            text += f"probability {format_probability(probability)}" + " against K = 0" * ("planet" in signal)
        notes.append(f"{text}{''.join('; ' + label for label in signal['labels'])}.")
    return notes


def format_unlocalised_planet_notes(
    signals: Sequence[Mapping[str, Any]], count_probabilities: Mapping[int, float]
) -> list[str]:
    """Report if the planet count requires an additional planet whose period is not localised.

    Parameters
    ----------
    signals
        The result of `summarise_signals`.
    count_probabilities
        Posterior probability of each planet count.

    Returns
    -------
    list[str]
        One note, or none.
    """
    secure_count = sum(
        signal["probability"] is None or signal["probability"] >= SECURE_PROBABILITY or "planet" in signal
        for signal in signals
    )
    if (
        sum(probability for n, probability in count_probabilities.items() if n > secure_count)
        < _EXTRA_PLANET_PROBABILITY
    ):
        return []
    return [
        f"The data vary more than white noise and {secure_count} secure signal{'s' * (secure_count != 1)} "
        "allow, "
        "but no further period is identified. Possible causes are too few epochs, activity, or velocities "
        "taken in transit. Before claiming another planet, compare with the default noise=auto."
    ]


def format_period_warnings(dataset: Dataset, periods: Sequence[float]) -> tuple[str, ...]:
    """Report the fitted periods that may have a non-planetary origin.

    Parameters
    ----------
    dataset
        The validated columns.
    periods
        In days; each is tested as an alias or harmonic of those before it.

    Returns
    -------
    tuple[str, ...]
        One note per labelled period.
    """
    pairs = zip(periods, _label_periods(dataset, periods), strict=True)
    return tuple(f"The period of {period:.6g} d: {'; '.join(labels)}." for period, labels in pairs if labels)


def _estimate_weight_error(mask: np.ndarray) -> float:
    """Return the standard error of the mean of `mask`, from 16 batch means."""
    return float(np.std([batch.mean() for batch in np.array_split(mask.ravel(), 16)], ddof=1) / 4)


def _label_periods(dataset: Dataset, periods: Sequence[float]) -> list[list[str]]:
    """List the alternative explanations of each period, given the periods before it."""
    time = dataset.columns["time"] - dataset.columns["time"].mean()
    baseline = max(float(np.ptp(time)), 1e-3)
    indicator_peaks = [
        (name, *find_significant_frequencies(residuals), residuals.baseline)
        for name, residuals in iterate_indicator_residuals(dataset)
    ]

    def is_window_peak(frequency: float) -> bool:
        """Return whether the spectral window has a peak at `frequency`."""
        nearby_frequencies = frequency + np.linspace(-0.3, 0.3, 7) / baseline
        window = np.abs(np.exp(2j * np.pi * np.outer(nearby_frequencies, time)).mean(axis=1)).max()
        return frequency * baseline > 1.5 and window > np.clip(2.5 / np.sqrt(len(time)), 0.45, 0.9)

    def generate_labels(f: float, stronger_periods: Sequence[float]) -> Iterator[str]:
        if f * baseline < 1:
            yield "longer than the baseline"
        if is_window_peak(f):
            yield "at a period of the sampling"
        for other_period in (period for period in stronger_periods if period < baseline):
            if any(
                abs(f - m / other_period) * baseline < 0.5 < baseline / other_period / 2
                for m in (2, 3, 1 / 2)
            ):
                yield f"a harmonic of {other_period:.6g} d"
            elif is_window_peak(abs(f - 1 / other_period)) or is_window_peak(f + 1 / other_period):
                yield f"an alias of {other_period:.6g} d"
        for name, frequency, delta_chi_square, indicator_baseline in indicator_peaks:
            if np.any(
                (np.abs(frequency - f) * indicator_baseline < 0.7)
                & (delta_chi_square > 0.5 * delta_chi_square.max(initial=0))
            ):
                yield f"at a period of the indicator {name}, so it may be stellar activity"

    return [list(generate_labels(1 / period, periods[:i])) for i, period in enumerate(periods)]
