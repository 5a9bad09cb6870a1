"""Clustering of orbital frequencies into peaks."""

import numpy as np

_BIN_WIDTH = 0.25  # in peak widths


def label_peaks(cycles: np.ndarray, min_count: float) -> np.ndarray:
    """Cluster frequencies into histogram peaks.

    A peak extends until its counts fall below 1% of its maximum or rise towards another peak.

    Parameters
    ----------
    cycles
        Frequencies in peak widths, of any shape.
    min_count
        Minimum count in a peak's highest bin, which is a quarter of a peak width wide.

    Returns
    -------
    ndarray
        Labels with the shape of `cycles`: 0 for the highest peak, and −1 outside every peak.
    """
    bins, bin_indices, counts = np.unique(
        np.floor(cycles / _BIN_WIDTH), return_inverse=True, return_counts=True
    )
    labels, peak_count = np.full(len(bins), -1), 0
    for peak_bin in np.argsort(-counts, kind="stable")[: np.sum(counts >= min_count)]:
        if labels[peak_bin] >= 0:
            continue
        labels[peak_bin] = peak_count
        for direction in (-1, 1):
            i, lowest_count = peak_bin + direction, counts[peak_bin]
            while 0 <= i < len(bins) and labels[i] < 0 and bins[i] - bins[i - direction] == direction:
                if counts[i] > 4 * lowest_count + 8 or lowest_count < counts[peak_bin] / 100:
                    break
                labels[i], lowest_count, i = peak_count, min(lowest_count, counts[i]), i + direction
        peak_count += 1
    return labels[bin_indices].reshape(cycles.shape)
