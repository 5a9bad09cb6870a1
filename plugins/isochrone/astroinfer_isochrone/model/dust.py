"""The default prior on reddening against distance: a smooth dust layer, scaled to the all-sky map."""

from typing import NamedTuple

import numpy as np

from astroinfer.sdk import query_total_reddening, unit_vectors

MAP_MODULI = np.arange(2.0, 20.1, 0.25)
"""The distance moduli at which a user's dust map is evaluated, from 25 pc to 100 kpc."""
_DUST_PER_KPC, _DUST_HEIGHT, _DUST_SCALE_LENGTH = 0.23, 0.125, 8.0
_LOCAL_BUBBLE_RADIUS = 0.07  # kpc, within which there is almost no dust
_MIN_ERROR, _RELATIVE_ERROR = 0.01, 0.2  # of a reddening that comes with no error
_MIN_SCALE = 0.007  # mag
_TAIL_WEIGHT, _TAIL_SCALE = 0.01, 0.15  # circumstellar dust, and clouds far smaller than a pixel
# The map includes the dust inside the LMC, the SMC and M31: l, b and radius in degrees, and the foreground.
_GALAXIES = ((280.47, -32.89, 5.0, 0.065), (302.80, -44.30, 3.0, 0.032), (121.17, -21.57, 1.8, 0.053))


class ReddeningPrior(NamedTuple):
    """A mixture of three normals in E(B-V) with one centre, before truncation. All are in mag.

    Attributes
    ----------
    centre
        Shape (stars, 1, moduli).
    scales, weights
        Shape (stars, 3, moduli).
    """

    centre: np.ndarray
    scales: np.ndarray
    weights: np.ndarray


def compute_default_ebv_error(ebv: np.ndarray) -> np.ndarray:
    """Return the error, in mag, assumed for an `ebv` that has none."""
    return np.hypot(_MIN_ERROR, _RELATIVE_ERROR * ebv)


def compute_column_fraction(latitude: np.ndarray, moduli: np.ndarray) -> np.ndarray:
    """Return the expected fraction of a total column that lies in front of each modulus.

    Parameters
    ----------
    latitude
        Galactic, in degrees, shape (stars,).
    moduli
        Distance moduli, shape (moduli,).

    Returns
    -------
    numpy.ndarray
        Shape (stars, moduli), for a smooth layer outside the Local Bubble.
    """
    path_length = np.maximum(10 ** (moduli / 5 - 2) - _LOCAL_BUBBLE_RADIUS, 0)
    return -np.expm1(-path_length / _compute_scale_length(latitude)[:, None])


def compute_reddening_prior(
    longitude: np.ndarray, latitude: np.ndarray, moduli: np.ndarray, use_map: bool
) -> ReddeningPrior:
    """Compute the prior of stars that have no reddening of their own.

    In front of the dust it is a half-normal about zero, and behind all of it a normal about the map's column.
    The second component allows for one cloud that holds much of the column.

    Parameters
    ----------
    longitude, latitude
        Galactic, in degrees, shape (stars,). A star with NaN gets the smooth layer at a latitude of 10
        degrees.
    moduli
        Distance moduli, shape (moduli,).
    use_map
        If false, every star gets the smooth layer.
    """
    scale_length = _compute_scale_length(np.nan_to_num(latitude, nan=10.0))[:, None]
    layer_total = _DUST_PER_KPC * scale_length
    typical = 0.005 - layer_total * np.expm1(-(10 ** (moduli / 5 - 2)) / scale_length)
    scales = typical[:, None] * np.array([[1.0], [4], [16]])
    prior = ReddeningPrior(0 * scales[:, :1], scales, 0 * scales + np.array([[0.75], [0.2], [0.05]]))
    if not (use_map and (rows := np.isfinite(longitude + latitude)).any()):
        return prior
    total, error = (values[:, None] for values in _query_milky_way_column(longitude[rows], latitude[rows]))
    fraction = compute_column_fraction(latitude[rows], moduli)
    # The nearest dust is only weakly related to the total.
    mean = fraction * total * np.minimum(layer_total[rows] / total, 1) ** ((1 - fraction) / 2)
    core = np.sqrt((fraction * error) ** 2 + (1.1 * mean) ** 2 * (1 - fraction) + _MIN_SCALE**2)
    cloud = np.clip(0.7 * total * (1 - fraction), 2 * core, 12 * core)
    cloud_weight = 0.06 + 0.9 * fraction * (1 - fraction)
    prior.centre[rows, 0] = fraction * mean
    prior.scales[rows] = np.stack([core, cloud, _TAIL_SCALE + 2 * cloud], axis=1)
    prior.weights[rows] = np.stack(
        [1 - cloud_weight - _TAIL_WEIGHT, cloud_weight, _TAIL_WEIGHT + 0 * core], 1
    )
    return prior


def _query_milky_way_column(longitude: np.ndarray, latitude: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the map's E(B-V) and its error. Another galaxy's own dust counts as error."""
    total, error = query_total_reddening(longitude, latitude)
    for *position, radius, foreground in _GALAXIES:
        is_inside = unit_vectors(longitude, latitude) @ unit_vectors(*position) > np.cos(np.radians(radius))
        error = np.where(is_inside, np.clip(total / 2, 0.02, 0.15), error)
        total = np.where(is_inside, foreground, total)
    return total, error


def _compute_scale_length(latitude: np.ndarray) -> np.ndarray:
    """Return the distance, in kpc, over which the dust's density falls by a factor of e."""
    return 1 / (np.abs(np.sin(np.radians(latitude))) / _DUST_HEIGHT + 1 / _DUST_SCALE_LENGTH)
