"""Observation planning: candidate measurements of stars, and their predicted outcomes."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from astroinfer.sdk import Data, Dataset, Design, Draws, InputError, Offer, Params, Problem, Role
from astroinfer_isochrone import predictions
from astroinfer_isochrone.model import cluster
from astroinfer_isochrone.model.bands import BANDS, SPECTROSCOPIC_CHANNELS
from astroinfer_isochrone.model.columns import list_channels

MAX_CANDIDATES = 3000
DEFAULT_ERRORS = {"teff": 80.0, "logg": 0.1, "feh": 0.05, "seismic_logg": 0.01, "parallax": 0.01}
DEFAULT_ERRORS |= dict.fromkeys(BANDS, 0.02)
_DEFAULT_MEASUREMENTS = ("spectrum", "seismic_logg", "parallax", "2mass_ks", "sdss_u")
_CLUSTER_CANDIDATE_STARS = 16
ROLES = (
    Role(
        "star",
        ("id", "source_id", "name"),
        kind="label",
        required=False,
        description="its id, or its row from 1",
    ),
    Role(
        "measurement",
        ("observable", "band"),
        kind="label",
        description="a band, teff, logg, feh, spectrum (all three), seismic_logg or parallax",
    ),
    Role(
        "error",
        ("sigma", "err"),
        required=False,
        positive=True,
        blank="keep",
        description="by default 0.02 mag, 80 K, 0.1, 0.05, 0.01, 0.01 mas; for a spectrum, a factor",
    ),
)
Predictor = Callable[[Problem, np.ndarray, Sequence[str], Draws], tuple[np.ndarray, np.ndarray, dict]]


def build_design(problem: Problem) -> Design:
    """Build the design. Default candidates cover every star, or a cluster's stars at log-spaced ranks."""
    labels, is_cluster = _get_star_labels(problem), problem.model.name == "cluster"
    rows = np.arange(len(labels))
    if is_cluster:
        magnitudes = problem.data.columns[cluster.get_initial_estimates(problem.data.columns).reference]
        order = np.argsort(magnitudes)[: (np.isfinite(magnitudes) & ~cluster.find_cool_stars(problem)).sum()]
        rows = order[np.unique(np.geomspace(1, len(order), _CLUSTER_CANDIDATE_STARS).astype(int) - 1)]
    kinds = _DEFAULT_MEASUREMENTS[:3] if is_cluster else _DEFAULT_MEASUREMENTS
    default_candidates = Dataset(
        {"star": np.repeat(labels[rows], len(kinds)), "measurement": np.tile(kinds, len(rows))}
    )
    offer = partial(
        _build_offer,
        problem,
        predictions.predict_cluster_members if is_cluster else predictions.predict_field_stars,
    )
    return Design(
        ROLES,
        partial(offer, ()),
        outcome=build_outcome,
        menu=default_candidates,
        aimed=lambda about: partial(offer, about),
    )


def build_outcome(params: Params, data: Data) -> Any:
    """Return the normal distribution of a candidate's outcome."""
    from numpyro.distributions import Normal

    return Normal(params["outcome_mean"], params["outcome_sd"])


def _get_star_labels(problem: Problem) -> np.ndarray:
    ids = problem.data.columns.get("id")
    is_unique = ids is not None and len({*ids.tolist(), ""}) > len(ids)
    return ids if is_unique else np.arange(1, len(problem.data) + 1).astype(str)


def _find_star_rows(problem: Problem, candidates: Mapping[str, np.ndarray]) -> np.ndarray:
    count = len(problem.data)
    if "star" not in candidates and count > 1:
        raise InputError("The candidates need a column star, with each one's id or row number.")
    row_by_label = {str(i + 1): i for i in range(count)} | {
        name: i for i, name in enumerate(_get_star_labels(problem).tolist())
    }
    requested_labels = candidates.get("star", np.full(len(candidates["measurement"]), "1")).tolist()
    for name in (name for name in requested_labels if name not in row_by_label):
        raise InputError(f"The run has no star '{name}'. Give its id, or its row from 1 to {count:,}.")
    return np.array([row_by_label[name] for name in requested_labels])


def _build_offer(
    problem: Problem, predict: Predictor, about: Sequence[str], table: Dataset, draws: Draws
) -> Offer:
    if len(table) > MAX_CANDIDATES:
        raise InputError(
            f"There are {len(table):,} candidates, and the limit is {MAX_CANDIDATES:,}. List the stars "
            "and measurements of interest with --candidates."
        )
    kinds = np.strings.lower(table.columns["measurement"]).tolist()
    for kind in (kind for kind in kinds if kind not in (*DEFAULT_ERRORS, "spectrum")):
        raise InputError(
            f"'{kind}' is not a measurement. Choose from: spectrum, {', '.join(DEFAULT_ERRORS)}."
        )
    default_errors = np.array([DEFAULT_ERRORS.get(kind, 1.0) for kind in kinds])
    errors = np.where(
        np.isnan(table_errors := table.columns.get("error", default_errors)), default_errors, table_errors
    )
    candidate_channels = [
        SPECTROSCOPIC_CHANNELS if kind == "spectrum" else (kind.removeprefix("seismic_"),) for kind in kinds
    ]
    names = list(list_channels({name: default_errors for group in candidate_channels for name in group}))
    star_rows, star_index = np.unique(_find_star_rows(problem, table.columns), return_inverse=True)
    mean, variance, star_draws = predict(problem, star_rows, names, draws)

    local = {name: values[star_index] for name, values in star_draws.items()}
    moments = np.zeros((2, len(kinds), mean.shape[1]))
    for i, (star, channel_names) in enumerate(zip(star_index, candidate_channels, strict=True)):
        columns = [[*names, "parallax"].index(name) for name in channel_names]
        error = (
            errors[i] * np.array([DEFAULT_ERRORS[name] for name in channel_names])
            if len(channel_names) > 1
            else errors[i]
        )
        signal, noise_variance = mean[star][:, columns], variance[star][:, columns] + error**2
        targets = [
            local[name][i] if name in local else draws[name] for name in about if name in {*local, *draws}
        ]
        direction = _find_canonical_direction(
            signal, noise_variance.mean(axis=0), np.transpose(targets) if targets else signal
        )
        moments[:, i] = signal @ direction, np.sqrt(noise_variance @ direction**2)
    # A star with no posterior has no prediction, so its measurement gets zero information gain.
    local = {name: np.nan_to_num(values) for name, values in local.items()}
    local |= {"outcome_mean": np.nan_to_num(moments[0]), "outcome_sd": np.nan_to_num(moments[1], nan=1)}
    notes = [
        "A spectrum counts as its single most informative combination of Teff, log g and [Fe/H]: a lower "
        "bound."
    ]
    notes *= "spectrum" in kinds
    has_several_stars = bool(star_draws) and len(star_rows) > 1
    notes += ["A plan takes one measurement of each star."] * has_several_stars
    clashes = (lambda i: star_index == star_index[i]) if has_several_stars else None
    return Offer({"error": errors}, {"error": errors}, local=local, notes=notes, clashes=clashes)


def _find_canonical_direction(
    signal: np.ndarray, noise_variance: np.ndarray, targets: np.ndarray
) -> np.ndarray:
    """Return the combination of noisy measurements with the highest canonical correlation with `targets`."""
    if signal.shape[1] == 1 or not np.isfinite(signal).all():
        return np.ones(signal.shape[1])
    signal, targets = signal - signal.mean(axis=0), np.linalg.qr(targets - targets.mean(axis=0))[0]
    whitening = np.linalg.inv(np.linalg.cholesky(signal.T @ signal + len(signal) * np.diag(noise_variance)))
    return np.linalg.svd(whitening @ signal.T @ targets)[0][:, 0] @ whitening
