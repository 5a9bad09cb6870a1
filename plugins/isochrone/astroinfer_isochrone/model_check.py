"""The model checks of ``isochrone`` and ``cluster``, from results that their fits already have."""

import numpy as np

from astroinfer.sdk import Discrepancy, Problem, Run, check_upper_limit
from astroinfer_isochrone.catalogue_summaries import POOR_FIT_P_VALUE

_MARGINAL_FIT_P_VALUE, _MAX_BAD_BAND_FRACTION = 0.05, 0.05
_MAX_FIELD_FRACTION, _MAX_STRAGGLER_FRACTION = 0.7, 0.2
_MAX_SCATTER_FLOORS, _MAX_SPREAD_FLOORS, _MIN_FLOOR = 3, 10, 0.02


def check_stars(problem: Problem, run: Run, rng: np.random.Generator) -> list[Discrepancy]:
    """Test the stars' posterior predictive p-values. Each is below α with probability at most 2α (Meng 1994).

    Parameters
    ----------
    problem, run, rng
        As `Model.check` receives them.

    Returns
    -------
    list[Discrepancy]
        A test of the worst star and, for a catalogue, of the numbers of marginal fits and of bad bands.
    """
    from scipy.special import bdtrc

    assert run.objects
    table = run.objects.columns
    rows = np.flatnonzero(table["n_data"] > 0)
    p_values = np.nan_to_num(table["p_value"][rows])  # the priors rule out a star that has none
    causes = "a triple, a white dwarf, a bad cross-match or underestimated errors"
    if len(table["flag"]) == 1:
        failure = (
            f"No model star fits the measurements (χ² = {table['chi2'][0]:.0f} for {table['n_data'][0]:.0f} "
            f"data): probably {causes}."
        )
        return [Discrepancy(float(p_values[0]), failure)]
    poor_count, marginal_count = ((p_values < p).sum() for p in (POOR_FIT_P_VALUE, _MARGINAL_FIT_P_VALUE))
    bands, bad_counts = np.unique(table["bad_band"][table["bad_band"] != ""], return_counts=True)
    worst_band = bands[bad_counts.argmax()] if len(bands) else "No band"
    return [
        Discrepancy(
            min(1.0, float(p_values.min()) * len(rows)),
            f"The star in row {rows[p_values.argmin()] + 1} is the worst outlier, and {poor_count:,} of "
            f"{len(rows):,} fit poorly (flag poor_fit): each is probably "
            f"{causes.replace(' or ', ' or has ')}.",
        ),
        Discrepancy(
            float(bdtrc(marginal_count - 1, len(rows), 2 * _MARGINAL_FIT_P_VALUE)),
            f"{marginal_count / len(rows):.0%} of the stars have p < {_MARGINAL_FIT_P_VALUE}: the errors are "
            "probably underestimated, a band has the wrong zero point, or many stars are blends.",
        ),
        Discrepancy(
            float(bdtrc(bad_counts.max(initial=0) - 1, len(rows), _MAX_BAD_BAND_FRACTION)),
            f"{worst_band} is down-weighted in {bad_counts.max(initial=0):,} of {len(rows):,} stars: it is "
            "probably saturated, or has the wrong zero point or passband.",
        ),
    ]


def check_cluster(problem: Problem, run: Run, rng: np.random.Generator) -> list[Discrepancy]:
    """Test the parameters that absorb stars off the isochrone: the scatters, and the fractions of outliers.

    Parameters
    ----------
    problem, run, rng
        As `Model.check` receives them.

    Returns
    -------
    list[Discrepancy]
        One test for each of these parameters that is free.
    """
    draws, floor = run.draws, max(problem.options["floor"], _MIN_FLOOR)
    limits = {
        "scatter": (
            _MAX_SCATTER_FLOORS * floor,
            "The members scatter by {:.2f} mag about the isochrone, far beyond the errors: the errors are "
            "probably underestimated, the reddening varies, or the stars are not one population.",
        ),
        "spread": (
            _MAX_SPREAD_FLOORS * floor,
            "The members spread by {:.2f} mag in brightness, far beyond the errors: they probably lie at "
            "different distances, or are not one population.",
        ),
        "field_fraction": (
            _MAX_FIELD_FRACTION,
            "{:.0%} of the stars are outliers from the isochrone: they are probably field stars, so select "
            "the members by proper motion first.",
        ),
        "straggler_fraction": (
            _MAX_STRAGGLER_FRACTION,
            "{:.0%} of the members lie above the turn-off: the stars probably have several ages.",
        ),
    }
    return [
        check_upper_limit(draws[name], limit, failure.format(np.median(draws[name])))
        for name, (limit, failure) in limits.items()
        if np.ptp(draws[name])
    ]
