"""Activity indicators: their column roles, standardisation and periodogram input."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from astroinfer.sdk import Dataset, InputError, Role
from astroinfer_rv.model.periodogram import WeightedResiduals

# The spellings of DACE, the ESO and ESPRESSO pipelines, SERVAL, HARPS-RVBank, NEID, EXPRES and ACTIN.
_ALIASES = {
    "fwhm": ("ccf_fwhm", "fwhm_drs", "spectro_ccf_fwhm", "fwhmmod"),
    "bisector": ("bis_span", "bis", "ccf_bispan", "ccf_bis", "ccf_bis_span", "spectro_ccf_bispan", "bismod"),
    "contrast": ("ccf_contrast", "contrast_drs", "spectro_ccf_contrast"),
    "s_index": ("svalue", "sval", "s_mw", "shk", "spectro_smw", "caiihk", "i_caii"),
    "rhk": ("log_rhk", "logrphk", "spectro_rhk", "rhkp"),
    "halpha": ("ha", "h_alpha", "spectro_halpha", "h_alpha_emission", "ha06_1", "i_ha06"),
    "crx": ("chromatic_index",),
    "dlw": ("differential_line_width",),
    "cairt1": ("ca_irt1", "caii_irt1", "ca_irt", "caii_irt", "irt1"),
    "cairt2": ("caii_irt2", "irt2"),
    "cairt3": ("caii_irt3", "irt3"),
    "nad1": ("nai_d1",),
    "nad2": ("nai_d2",),
    "na_index": ("nad", "nai", "i_nai", "spectro_na", "na"),
    "ca_index": ("spectro_ca", "ca"),
    "he_index": ("hei_1", "hei", "i_hei", "he_d3"),
    "indicator": (),
}
# Any other column of a data set is one that --column indicator=NAME,NAME selected.
_OTHER_ROLES = ("time", "rv", "rv_error", "instrument")
INDICATOR_ROLES = tuple(
    Role(
        name,
        aliases,
        required=False,
        blank="keep",
        tolerant=True,
        repeatable=name == "indicator",
        missing=(-99.0, -999.0, -9999.0, -99999.0, -9999999.0, *[-1.0] * (name in ("s_index", "halpha"))),
        description="an activity indicator, in any unit",
    )
    for name, aliases in _ALIASES.items()
)
_MIN_ROWS = 12
_OUTLIER_SIGMA = 5
_MIN_VISITS, _VISIT_DURATION = 8, 0.05  # exposures within this many days share their noise, and are averaged
_MAX_CORRELATION = 0.97  # above it, two indicators are one measurement, as S and log R'HK are


@dataclass(frozen=True)
class IndicatorSeries:
    """All usable indicator measurements, in time order. A channel is one indicator of one instrument.

    Attributes
    ----------
    names
        The roles that are used.
    signs
        For each channel, the sign of its indicator's correlation with the first.
    content
        The bytes of the arrays, by which equal series compare equal.
    time, channel, values
        Days, channel indices, and standard scores within the channel; shape (m,).
    """

    names: tuple[str, ...]
    signs: tuple[float, ...]
    content: bytes
    time: np.ndarray = field(compare=False)
    channel: np.ndarray = field(compare=False)
    values: np.ndarray = field(compare=False)


def parse_indicators(value: Any) -> list[str]:
    """Parse the option ``indicators``.

    Parameters
    ----------
    value
        Role names or aliases, as a sequence or separated by commas or spaces.

    Returns
    -------
    list[str]
        The role names, without duplicates.
    """
    tokens = value if isinstance(value, list | tuple) else str(value).replace(",", " ").split()
    roles = {token: name for name, aliases in _ALIASES.items() for token in (name, *aliases)}
    names = [roles.get(name := str(token).lower(), name) for token in tokens]
    if not all(name.isidentifier() and name not in _OTHER_ROLES for name in names):
        raise ValueError(f"some of {', '.join(_ALIASES)}, or of the columns in --column indicator=NAME,NAME")
    return list(dict.fromkeys(names))


def standardise_indicator(dataset: Dataset, name: str) -> np.ndarray:
    """Standardise an indicator to zero mean and unit variance within each instrument.

    Parameters
    ----------
    dataset
        The validated columns.
    name
        The indicator's role.

    Returns
    -------
    ndarray
        Standard scores, shape (n,); 0 for missing values.
    """
    values, scores = dataset.columns.get(name), np.zeros(len(dataset))
    if values is None:
        remedy = (
            f"Name it with --column {name}=NAME"
            if name in _ALIASES
            else f"They have: {', '.join(_list_indicators(dataset)) or 'none'}"
        )
        raise InputError(f"The data have no column for the indicator {name}. {remedy}.")
    for label in np.unique(dataset.columns["instrument"]):
        mask = (dataset.columns["instrument"] == label) & np.isfinite(values)
        if mask.any() and np.ptp(values[mask]):
            scores[mask] = (values[mask] - values[mask].mean()) / values[mask].std()
    if not scores.any():
        raise InputError(f"The indicator {name} is blank or constant. Remove it from the option indicators.")
    return scores


def collect_indicator_series(dataset: Dataset) -> IndicatorSeries | None:
    """Average each indicator over each visit, without blanks and outliers.

    Parameters
    ----------
    dataset
        The validated columns.

    Returns
    -------
    IndicatorSeries or None
        None if no instrument has 8 visits with a varying indicator.
    """
    time, labels = dataset.columns["time"], dataset.columns["instrument"]
    used: dict[str, np.ndarray] = {}
    signs, blocks = [], []
    for name, scores in _iterate_robust_scores(dataset):
        correlations = [_correlate(scores, other) for other in used.values()]
        if np.abs(correlations).max(initial=0) > _MAX_CORRELATION:
            continue
        for label in np.unique(labels):
            rows = np.flatnonzero((labels == label) & np.isfinite(scores))
            _, visits, counts = np.unique(
                time[rows] // _VISIT_DURATION, return_inverse=True, return_counts=True
            )
            if len(counts) >= _MIN_VISITS:
                visit_time, values = (np.bincount(visits, x[rows]) / counts for x in (time, scores))
                blocks.append([visit_time, np.full(len(counts), len(signs)), values])
                signs.append(-1.0 if correlations and correlations[0] < 0 else 1.0)
                used[name] = scores
    if not blocks:
        return None
    table = np.hstack(blocks)
    table = table[:, np.argsort(table[0], kind="stable")]
    return IndicatorSeries(
        tuple(used), tuple(signs), table.tobytes(), table[0], table[1].astype(int), table[2]
    )


def iterate_indicator_residuals(dataset: Dataset) -> Iterator[tuple[str, WeightedResiduals]]:
    """Prepare each indicator in `dataset` for a periodogram, with outliers removed.

    Parameters
    ----------
    dataset
        The validated columns.

    Returns
    -------
    Iterator[tuple[str, WeightedResiduals]]
        Each usable indicator's role and residuals.
    """
    for name, scores in _iterate_robust_scores(dataset):
        if (mask := np.isfinite(scores)).sum() >= _MIN_ROWS:
            time, labels = dataset.columns["time"][mask], dataset.columns["instrument"][mask]
            one_hot = 1.0 * (labels[:, None] == np.unique(labels))
            series = {"time": time, "rv": scores[mask], "rv_error": np.ones(len(time)), "instrument": one_hot}
            zero_params = dict.fromkeys(("offset", "jitter"), np.zeros(one_hot.shape[1]))
            constants = dict.fromkeys(("epoch", "centre"), time.mean())
            yield name, WeightedResiduals.from_params(zero_params, series | constants)


def _list_indicators(dataset: Dataset) -> list[str]:
    """Return the names of the indicator columns: the declared roles in order, then the user's, sorted."""
    user_names = sorted(dataset.columns.keys() - {*_ALIASES, *_OTHER_ROLES})
    return [name for name in (*_ALIASES, *user_names) if name in dataset.columns]


def _iterate_robust_scores(dataset: Dataset) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each indicator's standard scores within each instrument; NaN for blanks and outliers."""
    labels = dataset.columns["instrument"]
    for name in _list_indicators(dataset):
        values, scores = dataset.columns[name], np.full(len(dataset), np.nan)
        for label in np.unique(labels):
            mask = (labels == label) & np.isfinite(values)
            if not (values[mask] < 0).any():  # archives write 0 for a blank in a positive quantity
                mask &= values != 0
            if mask.sum() < 3:
                continue
            deviations = np.abs(values - np.median(values[mask]))
            scale = 1.4826 * np.median(deviations[mask]) or values[mask].std()
            mask &= deviations <= _OUTLIER_SIGMA * scale
            if np.ptp(values[mask]):
                scores[mask] = (values[mask] - values[mask].mean()) / values[mask].std()
        yield name, scores


def _correlate(first: np.ndarray, second: np.ndarray) -> float:
    """Return the correlation of two arrays of standard scores, over the rows where both are finite."""
    mask = np.isfinite(first + second)
    x, y = first[mask], second[mask]
    return float(x @ y / np.sqrt((x @ x) * (y @ y) + 1e-300)) if mask.sum() >= _MIN_VISITS else 0.0
