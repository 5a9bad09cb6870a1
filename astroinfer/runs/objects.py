"""The per-object results of a hierarchical model."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np

from astroinfer.runs.summary import QUANTILES

LOG_PRIOR = "log_prior"
IDENTIFIER = "id"
_QUANTILE_NAMES = ("q16", "median", "q84")


@dataclass(frozen=True, eq=False)
class Objects:
    """Per-object results, with one row per object in input order.

    Attributes
    ----------
    columns
        The table of ``summary --objects``: ``NAME_q16``, ``NAME_median``, ``NAME_q84``, and ``flag``.
    draws
        A bounded sample of each quantity, shape (objects, sample), with the interim ``log_prior`` of each
        draw, so that another population can reweight them.
    units
        The unit of each quantity.
    """

    columns: Mapping[str, np.ndarray]
    draws: Mapping[str, np.ndarray] = field(default_factory=dict)
    units: Mapping[str, str] = field(default_factory=dict)

    @property
    def quantities(self) -> list[str]:
        """The names of the quantities inferred for each object."""
        return [name.removesuffix("_median") for name in self.columns if name.endswith("_median")]

    def has_any_flag(self, names: Iterable[str]) -> np.ndarray:
        """Return whether each object's ``flag`` contains any of `names`; shape (objects,)."""
        flags = self.columns["flag"].astype(str)
        return np.any([np.strings.find(flags, name) >= 0 for name in names], axis=0)


def intervals(name: str, draws: np.ndarray, weights: np.ndarray | None = None) -> dict[str, np.ndarray]:
    """Compute the median and the central 68% interval of a quantity for each object.

    Parameters
    ----------
    name
        The quantity's name.
    draws
        Shape (objects, draws).
    weights
        Weights of the draws, shape (objects, draws) or (draws,). By default they are equal.

    Returns
    -------
    dict of ndarray
        ``NAME_q16``, ``NAME_median`` and ``NAME_q84``, each of shape (objects,).
    """
    levels = [QUANTILES[level] for level in _QUANTILE_NAMES]
    if weights is None:  # a vectorised sort is several times faster than the partition in `quantile`
        ranks = np.clip(np.array(levels) * draws.shape[1] - 0.5, 0, draws.shape[1] - 1)
        sorted_draws, lower_index = np.sort(draws, axis=1), ranks.astype(int)
        quantiles = (
            sorted_draws[:, lower_index] * (1 - ranks + lower_index)
            + sorted_draws[:, np.ceil(ranks).astype(int)] * (ranks - lower_index)
        ).T
    else:
        quantiles = np.quantile(draws, levels, axis=1, weights=weights, method="inverted_cdf")
    return {f"{name}_{level}": values for level, values in zip(_QUANTILE_NAMES, quantiles, strict=True)}
