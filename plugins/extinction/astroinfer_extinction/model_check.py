"""The model check of ``extinction``: reddenings replicated at the stars' measured distances."""

import numpy as np

from astroinfer.sdk import (
    MAX_NOISE_RATIO,
    Discrepancy,
    InputError,
    Problem,
    Replicates,
    Run,
    SkyMap,
    check_replicates,
    check_upper_limit,
)
from astroinfer_extinction.model.field import NOISE_COLUMNS, FittedField
from astroinfer_extinction.model.likelihood import OUTLIER_DOF, apply_outliers, build_mixture, build_rows
from astroinfer_extinction.model.preparation import assign_pixels
from astroinfer_extinction.model.sightline import FittedSightline
from astroinfer_extinction.model.stars import Stars, modulus_to_pc

_REPLICATE_COUNT, _REPLICATES_PER_DRAW = 64, 8
_MAX_STARS = 2000  # single outliers belong to the model, so a random subset serves
# The default priors exceed these with probabilities of 1% and 0.1%.
_MAX_SCATTER, _MAX_OUTLIER_FRACTION = 0.5, 0.3


def check_model(problem: Problem, run: Run, rng: np.random.Generator) -> list[Discrepancy]:
    """Test the reddenings against replicates, and the parameters that can absorb a misfit.

    Parameters
    ----------
    problem
        The data, and the options that the fit selected.
    run
        The finished fit.
    rng
        Random number generator.

    Returns
    -------
    list[Discrepancy]
        The tests.
    """
    replicates = replicate_reddenings(problem, run, _REPLICATE_COUNT, rng)
    covariates, draws = {"distance": replicates.x}, run.draws
    advice = (
        "the stars mix different sightlines"
        if problem.options["profile"] == "monotone"
        else "try profile=monotone"
    )
    cause = f"the profile probably has the wrong shape; {advice}"
    if nside := problem.options["nside"]:
        covariates["position"] = assign_pixels(problem.data, 16 * nside)[replicates.rows]
        draws, cause = (
            SkyMap.read(run).sightlines,
            "the dust probably varies within a pixel; try a larger nside",
        )
    tests = check_replicates(
        replicates.observed,
        replicates.values,
        "ebv",
        covariates,
        locate=lambda index: f"fitted row {replicates.rows[index] + 1}",
        correlation_cause=cause,
    )
    limits = {
        "sigma_e": (
            max(_MAX_SCATTER, MAX_NOISE_RATIO * float(np.median(problem.data.columns["ebv_error"]))),
            "The reddenings scatter by {:.2f} mag, far beyond the errors: the errors are probably "
            "underestimated, or the field is too wide for one sightline.",
        ),
        "outlier_fraction": (
            _MAX_OUTLIER_FRACTION,
            "{:.0%} of the stars are outliers: many reddenings are probably wrong, or the field is too wide "
            "for one sightline.",
        ),
    }
    return tests + [
        check_upper_limit(draws[name], limit, failure.format(np.median(draws[name])))
        for name, (limit, failure) in limits.items()
        if nside or np.ptp(draws[name])
    ]


def replicate_reddenings(problem: Problem, run: Run, count: int, rng: np.random.Generator) -> Replicates:
    """Draw measured reddenings given the measured distances, for a random subset of the stars.

    Parameters
    ----------
    problem, run
        The data and options, and the finished fit of a sightline or a map.
    count
        The number of replicates.
    rng
        Random number generator.

    Returns
    -------
    Replicates
        Against the distance in pc.
    """
    rows = np.sort(rng.permutation(len(problem.data))[:_MAX_STARS])
    stars = Stars.from_columns(problem.data.columns)[rows]
    if not problem.options["nside"]:
        source = FittedSightline.from_problem(problem, run.draws)
    elif set(NOISE_COLUMNS) <= (sky_map := SkyMap.read(run)).sightlines.keys():
        source = FittedField.from_problem(problem, sky_map)
    else:
        raise InputError("This map does not store its stars' scatter. Fit it again.")
    data, values = build_rows(stars, np.array(problem.options["edges"])), []
    for cells, outlier_params, _ in source.draw_cells(rows, -(-count // _REPLICATES_PER_DRAW)):
        mixture = build_mixture(cells, data)
        for _ in range(_REPLICATES_PER_DRAW):
            uniform, student_t = rng.uniform(size=(2, len(rows))), rng.standard_t(OUTLIER_DOF, len(rows))
            ebv = mixture.sample(uniform[0], rng.normal(size=len(rows)))
            values.append(apply_outliers(outlier_params, ebv, uniform[1], student_t))
    return Replicates(
        "distance", modulus_to_pc(stars.estimate_modulus()), stars.ebv, np.array(values)[:count], rows
    )
