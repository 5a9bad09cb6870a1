"""Per-star summaries and flags of an ``isochrone`` fit, and the assembly of its result."""

import hashlib
from collections.abc import Mapping
from dataclasses import replace
from itertools import compress

import numpy as np

from astroinfer.sdk import (
    ConvergenceThresholds,
    InferenceResult,
    InputError,
    Objects,
    has_few_draws,
    pool_objects,
)
from astroinfer_isochrone.model import observables
from astroinfer_isochrone.model.bands import R_V
from astroinfer_isochrone.model.grid import MAX_AV
from astroinfer_isochrone.model.phases import CORE_HELIUM_BURNING, MAIN_SEQUENCE_END
from astroinfer_isochrone.model.priors import PARAMETER_DESCRIPTIONS, UNITS, UNIVERSE_AGE_GYR, to_physical
from astroinfer_isochrone.model.star_model import StarModel
from astroinfer_isochrone.separate_solutions import (
    ALTERNATIVE_QUANTITIES,
    find_alternatives,
    find_prior_dominated,
)

Columns = dict[str, np.ndarray]
POOR_FIT_P_VALUE = 1e-3
THRESHOLDS = ConvergenceThresholds(max_unconverged_fraction=0.5)
STORED_DRAWS = ("feh", "age", "mass", "distance", "ebv", "log_prior", "log_prior_distance", "log_prior_ebv")
MIN_ESS = 20
"""A star with fewer effective draws gets blank results."""
FLAGS = {
    "grid_edge": "lie at the edge of the model grid",
    "poor_fit": f"fit poorly (p < {POOR_FIT_P_VALUE}), as white dwarfs, triples and bad matches do",
    "bad_band": "have a band that disagrees with the others, and is down-weighted",
    "multimodal": "have a second solution, in the columns alternative_*",
    "prior_dominated": "have an age or a mass that only repeats its prior",
    "few_draws": f"have too few effective draws, and no results if fewer than {MIN_ESS}",
    "no_data": "have no measurement",
    "failed": "cannot be fitted: the priors rule their measurements out",
}
_MAX_EDGE_FRACTION = 0.16  # of the draws, so that the edge lies within the 68% interval
_QUANTILE_LEVELS = {"q16": 0.158655, "median": 0.5, "q84": 0.841345}
_P_VALUE_DRAW_COUNT = 128


def convert_draws(
    model: StarModel, columns: Mapping[str, np.ndarray], raw: Columns, ess: np.ndarray | None = None
) -> Columns:
    """Add the model's parameters to the `raw` draws of the stars `columns`, of shape (stars, draws).

    Log prior densities become densities in the parameters' units. Stars with an `ess` below `MIN_ESS` get
    NaN.
    """
    if ess is not None and (is_blank := ess < MIN_ESS).any():
        raw = {
            name: np.where(is_blank[:, None], np.nan, x) if name != "chi2" else x for name, x in raw.items()
        }
    radius = observables.compute_radius(raw["log_l"], raw["log_teff"])
    draws = raw | {
        "feh": raw["feh"] - _get_alpha_offset(model, columns),
        "age": to_physical("age", raw["log_age"]),
        "distance": to_physical("distance", raw["distmod"]),
        "radius": radius,
        "teff": 10 ** raw["log_teff"],
        "current_mass": np.minimum(10 ** (raw["logg"] - observables.SOLAR_LOGG) * radius**2, raw["mass"]),
        "luminosity": 10 ** raw["log_l"],
    }
    if "log_prior" in raw:
        distance_jacobian = np.log(draws["distance"] * np.float32(np.log(10) / 5))
        draws["log_prior_distance"] = raw["log_prior_distance"] - distance_jacobian
        other_jacobians = np.log(draws["age"] * draws["mass"] * np.float32(np.log(10)))
        draws["log_prior"] = raw["log_prior"] - distance_jacobian - other_jacobians
    return draws | {name: 0 * draws[name].astype(float) + x for name, x in model.priors.fixed.items()}


def summarise_stars(
    model: StarModel,
    columns: Mapping[str, np.ndarray],
    stars: Columns,
    draws: Columns,
    diagnostics: Columns,
    target_ess: int,
) -> Columns:
    """Return one row per star: quantiles, moments, probabilities, fit statistics, `diagnostics` and flags.

    `stars` is from `StarModel.pack_stars`, and `draws` from `convert_draws`.
    """
    from scipy.special import chdtrc

    table = {name: columns[name] for name in ("id", "ra", "dec", "l", "b") if name in columns}
    ranks = [int(level * draws["feh"].shape[1]) for level in _QUANTILE_LEVELS.values()]
    ordered = {name: np.sort(draws[name], axis=1) for name in UNITS}
    quantiles = {name: values[:, ranks].astype(float) for name, values in ordered.items()}
    table |= {
        f"{name}_{level}": quantiles[name][:, i] for name in UNITS for i, level in enumerate(_QUANTILE_LEVELS)
    }
    modulus, ebv = (draws[name].astype(float) for name in ("distmod", "ebv"))
    for name, values in (("distmod", modulus), ("ebv", ebv)):
        table |= {f"{name}_mean": values.mean(axis=1), f"{name}_sd": values.std(axis=1)}
    table["distmod_ebv_cov"] = (modulus * ebv).mean(axis=1) - table["distmod_mean"] * table["ebv_mean"]
    phase, blank = draws["phase"], 0 * table["ebv_mean"]
    events = {
        "p_evolved": phase > MAIN_SEQUENCE_END,
        "p_pre_main_sequence": draws["is_pre_main_sequence"] > 0.5,
        "p_clump": (phase > CORE_HELIUM_BURNING[0]) & (phase < CORE_HELIUM_BURNING[1]),
        "p_binary": draws["mass_ratio"] > 0,
        "p_halo": draws["p_halo"],
    }
    table |= {name: values.mean(axis=1) + blank for name, values in events.items()}
    table |= find_alternatives({name: draws[name] for name in ALTERNATIVE_QUANTITIES}, ordered)
    grid_quantiles = quantiles | {"feh": quantiles["feh"] + _get_alpha_offset(model, columns)}
    is_prior = find_prior_dominated(model, stars, grid_quantiles)
    table["prior_dominated"] = _join_names(is_prior)
    table["bad_band"] = _name_bad_bands(model, draws["bad_band"])
    table["chi2"] = draws["chi2"].min(axis=1).astype(float)
    table["p_value"] = chdtrc(diagnostics["n_data"][:, None], draws["chi2"][:, :_P_VALUE_DRAW_COUNT]).mean(
        axis=1
    )
    ess = diagnostics["ess"]
    flag_masks = {
        "grid_edge": _is_at_grid_edge(model, columns, draws).mean(axis=1) > _MAX_EDGE_FRACTION,
        "poor_fit": table["p_value"] < POOR_FIT_P_VALUE,
        "bad_band": table["bad_band"] != "",
        "multimodal": table["alternative_probability"] > 0,
        "prior_dominated": is_prior["mass"] | is_prior.get("age", False),
        "few_draws": (ess > 0) & has_few_draws(ess, target_ess),
        "no_data": diagnostics["n_data"] == 0,
        "failed": (ess == 0) & (diagnostics["n_data"] > 0),
    }
    return table | diagnostics | {"flag": _join_names(flag_masks)}


def assemble_result(
    model: StarModel, columns: Mapping[str, np.ndarray], objects: Objects, pooled: Columns, target_ess: int
) -> InferenceResult:
    """Assemble the result from the per-star `objects` and the `pooled` draws, with notes and the evidence."""
    table, priors = objects.columns, model.priors
    if np.isnan(table["mass_median"]).all():
        raise InputError(
            "No star can be fitted: there are no measurements, or no model that the priors allow comes near "
            "them. Check the units and the priors."
        )
    star_count = len(table["flag"])
    flag_counts = {name: int(objects.has_any_flag([name]).sum()) for name in FLAGS}
    notes = [
        *model.grid.notes,
        *(f"{n:,} of {star_count:,} stars {FLAGS[f]}: flag {f}." for f, n in flag_counts.items() if n),
    ]
    if len(bad_bands := np.unique(table["bad_band"][table["bad_band"] != ""])):
        notes.append(f"The bands that are down-weighted: {', '.join(bad_bands)}.")
    if star_count > 1:
        notes.append("The parameters above pool all the stars. For each one's: summary RUN --objects FILE.")
    else:
        notes += _describe_star({name: values[0] for name, values in table.items()}, model.has_binaries)
    if "l" not in columns and not (priors.distance and priors.ebv):
        notes.append(
            "No position is given, so the priors on distance and reddening are those of the whole sky."
        )
    if "alpha_fe" in columns and "feh" in priors.overridden:
        notes.append("With alpha_fe, the prior on feh and the fitted feh are the scaled-solar [M/H].")
    prior_descriptions = {name: text for name, _, text in PARAMETER_DESCRIPTIONS if text != "derived"}
    prior_descriptions |= {} if model.use_dust_map else {"ebv": "a smooth dust layer, with a tail for clouds"}
    prior_descriptions |= dict.fromkeys(priors.fixed, "fixed")
    if ebv_columns := [name for name in ("ebv_prior", "ebv_map") if name in columns]:
        sources = " or ".join(ebv_columns).replace("ebv_map", "the dust map")
        prior_descriptions["ebv"] = f"Normal about {sources}, above 0"
        notes += ["The prior given for ebv replaces each star's own."] * bool(priors.ebv)
    measured_names = [name + suffix for name in (*model.channels, "parallax") for suffix in ("", "_error")]
    fitted_bytes = (
        name.encode() + columns[name][table["ess"] > 0].tobytes()
        for name in measured_names
        if name in columns
    )
    details = {
        "grid": model.grid.name,
        "r_v": R_V,
        "flags": flag_counts,
        "priors": prior_descriptions,
        "shrinkage": False,
        "evidence_of": hashlib.sha256(b"".join(fitted_bytes)).hexdigest(),
    }
    result = pool_objects(objects, pooled, target_ess, THRESHOLDS)
    fixed = {name: np.full_like(result.draws[name], x) for name, x in priors.fixed.items()}
    return replace(result, draws={**result.draws, **fixed}, notes=tuple(notes), details=details)


def _describe_star(row: Mapping[str, float], has_binaries: bool) -> list[str]:
    notes = [
        f"The star has left the main sequence with probability {row['p_evolved']:.0%}, "
        + f"has a companion with {row['p_binary']:.0%}, " * has_binaries
        + f"and belongs to the halo with {row['p_halo']:.0%}."
    ]
    if row["alternative_probability"] > 0:
        values = ", ".join(
            f"{name} {row[f'alternative_{name}']:.3g} {UNITS[name]}" for name in ALTERNATIVE_QUANTITIES
        )
        notes.append(f"A second solution has probability {row['alternative_probability']:.0%}: {values}.")
    if row["prior_dominated"]:
        notes.append(f"These only repeat their priors: {str(row['prior_dominated']).replace('|', ', ')}.")
    return notes


def _get_alpha_offset(model: StarModel, columns: Mapping[str, np.ndarray]) -> np.ndarray:
    """Return the grid's metallicity less the reported ``feh``, shape (stars, 1). With its prior set, 0."""
    return np.float32(observables.compute_alpha_offset(columns)[:, None]) * (
        "feh" not in model.priors.overridden
    )


def _join_names(masks: Mapping[str, np.ndarray]) -> np.ndarray:
    """Return, for each row, the names of the `masks` that hold, separated by bars."""
    return np.array(["|".join(compress(masks, row)) for row in zip(*masks.values(), strict=True)])


def _name_bad_bands(model: StarModel, indices: np.ndarray) -> np.ndarray:
    """Return the most probable bad band of each star that probably has one, or else the empty string."""
    is_bad = indices >= 0
    return np.array(
        [
            model.channels[np.bincount(row[mask].astype(int)).argmax()] if fraction > 0.5 else ""
            for row, mask, fraction in zip(indices, is_bad, is_bad.mean(axis=1), strict=True)
        ]
    )


def _is_at_grid_edge(model: StarModel, columns: Mapping[str, np.ndarray], draws: Columns) -> np.ndarray:
    grid, phase, fixed = model.grid, draws["phase"], model.priors.fixed
    is_at_edge = (
        (phase < 2) | (phase > grid.shape[2] - 3) | (R_V * draws["ebv"] > MAX_AV) | (draws["teff"] < 2500)
    )
    if "feh" not in fixed:
        feh = draws["feh"] + _get_alpha_offset(model, columns)
        is_at_edge |= (feh < float(grid.feh[0]) + 0.04) | (feh > float(grid.feh[-1]) - 0.04)
    if "age" not in fixed:
        youngest, oldest = to_physical("age", grid.log_age[[0, -1]]).tolist()
        is_at_edge |= (draws["age"] < 1.1 * youngest) | (
            (draws["age"] > oldest / 1.1) & (oldest < UNIVERSE_AGE_GYR)
        )
    return is_at_edge
