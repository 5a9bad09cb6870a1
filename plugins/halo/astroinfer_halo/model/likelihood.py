"""The likelihood: each star's density, convolved with its distance error, over the survey's integral."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from astroinfer.sdk import (
    Data,
    InputError,
    Integral,
    Likelihood,
    Normalised,
    Params,
    Problem,
    kpc_of,
    nodes,
    resample_systematic,
    unit_vectors,
)
from astroinfer_halo.model.break_corrections import compute_error_rule_correction, compute_smoothing_term
from astroinfer_halo.model.catalogue import LOG_DISTANCE_PER_MAGNITUDE
from astroinfer_halo.model.density import DensityLaw, fast_log
from astroinfer_halo.model.node_rules import (
    build_error_quadrature,
    build_quadrature_rules,
    compute_cell_sizes,
    get_effective_level,
)
from astroinfer_halo.model.photometry import Tracers
from astroinfer_halo.model.selection_function import Survey
from astroinfer_halo.model.tracer_quadrature import (
    assign_colour_bins,
    build_tracer_constants,
    compute_log_normaliser_table,
    compute_tracer_cell_sizes,
    interpolate_table,
)
from astroinfer_halo.model.tracer_selection import build_selection, compute_mean_selection
from astroinfer_halo.replicates import ReplicateSampler
from astroinfer_halo.simulation import SurveySimulator

_LARGE_STAR_COUNT = 20_000  # above this, the coarsest quadrature is seldom accurate enough


@dataclass(frozen=True)
class HaloModel:
    """The model in the core's `Selected` protocol. The observable is a star's offset from the Sun in kpc.

    Attributes
    ----------
    density_law
        The functional form of the density.
    has_distance_errors
        Whether to integrate over each star's distance error.
    has_contaminant
        Whether to add a population that is uniform on the sky and in distance modulus.
    smooths_breaks
        Whether `log_density` is smoothed over ``break_half_width`` in ln r, for the normaliser's nodes.
    """

    density_law: DensityLaw
    has_distance_errors: bool
    has_contaminant: bool
    smooths_breaks: bool = False

    def log_density(self, params: Params, data: Data, points: Any) -> Any:
        """Evaluate the log density at Galactocentric positions.

        Parameters
        ----------
        params
            Parameter values by name.
        data
            Likelihood rows and constants, including ``r_sun`` and ``r_inner`` in kpc.
        points
            Galactocentric x, y and z in kpc, shape (3, ...).

        Returns
        -------
        array
            ln ρ minus its value at r = ``r_sun``, shape (...).
        """
        law = self.density_law
        squared_radius = law.compute_squared_radius(params, points)
        log_density = law.log_profile(params, data, squared_radius)
        if self.smooths_breaks and "break_half_width" in data:
            squared_radius = jnp.maximum(squared_radius, data["r_inner"] ** 2)
            log_density += compute_smoothing_term(law, params, squared_radius, data["break_half_width"])
        return log_density

    def compute_log_integrals(self, params: Params, data: Data) -> Any:
        """Compute ln ∫ρS for each tabulated error and tracer, with breaks smoothed; shape (sets,)."""
        smoothed = replace(self, smooths_breaks=True)
        if "responses" not in data:
            return Normalised(smoothed).log_integrals(params, data)
        log_densities = smoothed.log_density(params, data, data["selection_nodes"])
        return compute_log_normaliser_table(log_densities, data, len(data.get("interpolation", [0])))

    def log_normalisers(self, params: Params, data: Data, log_integrals: Any) -> Any:
        """Interpolate each star's log normaliser in its absolute magnitude and squared distance error.

        Parameters
        ----------
        params
            Parameter values by name.
        data
            Likelihood rows and constants, including ``r_sun`` and ``r_inner`` in kpc.
        log_integrals
            The result of `compute_log_integrals`.

        Returns
        -------
        array
            Shape (stars,), or a scalar if all stars share it.
        """
        log_reference = log_integrals[0]
        if "magnitude_grid" in data:
            table = jnp.exp(log_integrals - log_reference).reshape(-1, data["responses"].shape[-1])
            log_integrals = log_reference + fast_log(interpolate_table(table, data))
        log_normaliser = log_integrals[0]
        if len(log_integrals) > 1:
            log_normaliser, scaled_variance = 0.0, data["error"] ** 2 / data["error_range"] ** 2
            for coefficient in data["interpolation"] @ log_integrals:
                log_normaliser = log_normaliser * scaled_variance + coefficient
        if "planned_counts" in data:
            log_planned = jnp.log(self.compute_planned_integrals(params, data).sum() + 1e-300)
            log_covered = log_reference if "magnitude_grid" in data else log_normaliser
            log_normaliser = log_normaliser + jax.nn.softplus(log_planned - log_covered)
        return (
            log_normaliser - jnp.log1p(-params["contamination"]) if self.has_contaminant else log_normaliser
        )

    def terms(self, params: Params, data: Data, observed: Any, log_normalisers: Any) -> Any:
        """Evaluate each star's log-likelihood.

        Parameters
        ----------
        params
            Parameter values by name.
        data
            Likelihood rows and constants, including ``r_sun`` and ``r_inner`` in kpc.
        observed
            Observed offsets from the Sun in kpc, on the Galactocentric axes, shape (stars, 3).
        log_normalisers
            The result of `log_normalisers`.

        Returns
        -------
        array
            Shape (stars,).
        """
        offsets = [observed[:, i] for i in range(3)]

        def locate(distance_factor: Any) -> list[Any]:
            return [x * distance_factor + data["sun"][i] for i, x in enumerate(offsets)]

        def log_density(distance_factor: Any) -> Any:
            return self.log_density(params, data, locate(distance_factor))

        def add_node(total: Any, node: Any) -> tuple[Any, None]:
            shift = data["error"] * node[0]
            return total + node[1] * jnp.exp(log_density(jnp.exp(shift)) + 3 * shift), None

        if self.has_distance_errors:  # one node at a time, so that memory does not grow with their number
            initial_total = jnp.full(len(observed), 1e-300)
            total = jax.lax.scan(jax.checkpoint(add_node), initial_total, data["error_rule"])[0]
            if "break_half_width" in data:
                correction = compute_error_rule_correction(self.density_law, params, data, locate)
                total = jnp.maximum(total + correction, total / 2)  # a first-order term can exceed the sum
            log_terms = fast_log(total)
        else:
            log_terms = log_density(1.0)
        log_terms = log_terms - log_normalisers
        if self.has_contaminant:
            volume = data["contaminant_volume"]
            volume = interpolate_table(volume, data) if "magnitude_grid" in data else volume
            log_contaminant_density = -1.5 * fast_log(sum(x * x for x in offsets)) - jnp.log(volume)
            log_terms = jnp.logaddexp(log_terms, jnp.log(params["contamination"]) + log_contaminant_density)
        if "planned_counts" in data:  # a campaign's counts in new fields, divided equally among the rows
            planned, log_total = (
                self.compute_planned_integrals(params, data) + 1e-300,
                jnp.mean(log_normalisers),
            )
            if "magnitude_grid" in data:
                log_total = jnp.logaddexp(self.compute_log_integrals(params, data)[0], jnp.log(planned.sum()))
            log_bin_probabilities = jnp.log(planned) - log_total
            log_terms = log_terms + data["planned_counts"] @ log_bin_probabilities / data["selection_rows"]
        return log_terms + data["log_selection"]

    def compute_planned_integrals(self, params: Params, data: Data) -> Any:
        """Integrate ρS over each distance bin of the fields that a campaign has added.

        Parameters
        ----------
        params
            Parameter values by name.
        data
            Likelihood rows and constants, including ``r_sun`` and ``r_inner`` in kpc.

        Returns
        -------
        array
            Integrals in kpc³, shape (bins,).
        """
        points = jnp.moveaxis(data["planned_points"], -1, 0)
        return (jnp.exp(self.log_density(params, data, points)) * data["planned_volumes"]).sum(axis=-1)


@dataclass(frozen=True)
class HaloOutcome(Normalised):
    """The outcome, with breaks smoothed at the normaliser's nodes only. The stars' terms are unsmoothed."""

    model: HaloModel

    def log_integrals(self, params: Params, data: Data) -> Any:
        """Compute ln ∫ρS on each set of nodes in `data`; shape (sets,)."""
        return self.model.compute_log_integrals(params, data)


def get_length_scales(options: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Extract and validate the constants that `DensityLaw` needs.

    Parameters
    ----------
    options
        The fit's resolved options.

    Returns
    -------
    dict[str, np.ndarray]
        ``r_sun`` and ``r_inner`` in kpc.
    """
    if not options["r_inner"] > 0:
        raise InputError("r_inner must be above zero, since a steep cusp has no finite integral.")
    return {name: np.array(options[name]) for name in ("r_sun", "r_inner")}


def build_model(problem: Problem) -> HaloModel:
    """Build the model that the options and the data's errors require.

    Parameters
    ----------
    problem
        The data, options and prior overrides of the fit.

    Returns
    -------
    HaloModel
        The model.
    """
    has_distance_errors = bool(problem.data.columns["distmod_error"].any())
    return HaloModel(
        DensityLaw.from_options(problem.options), has_distance_errors, problem.options["contaminant"]
    )


def build_likelihood(problem: Problem) -> Likelihood:
    """Build the likelihood of the stars that `prepare_problem` selected.

    Parameters
    ----------
    problem
        The data, options and prior overrides of the fit.

    Returns
    -------
    Likelihood
        The likelihood, with a refinable selection integral.
    """
    halo, columns, simulator = (
        build_model(problem),
        problem.data.columns,
        SurveySimulator.from_problem(problem),
    )
    # Shuffle, because the core's checks would mistake sorting by position for correlated residuals.
    order = np.random.default_rng(0).permutation(len(problem.data))
    directions, distances = unit_vectors(columns["l"], columns["b"])[order], kpc_of(columns["distmod"][order])
    errors = LOG_DISTANCE_PER_MAGNITUDE * columns["distmod_error"][order]
    survey, tracers = simulator.survey, simulator.tracers and simulator.tracers.select_stars(order)
    simulator, selection = (
        replace(simulator, tracers=tracers),
        compute_mean_selection(survey, tracers, directions, distances),
    )
    if not selection.all():
        raise InputError(
            f"{np.sum(selection == 0):,} of the run's stars are outside the selection that the options now "
            "describe. Keep the run's fields, masks and dust (dust=none if it had none), or fit all the "
            "stars again."
        )
    rows = {
        "offset": directions @ survey.frame.matrix.T * distances[:, None],
        "log_selection": np.log(selection),
    } | ({"error": errors} if halo.has_distance_errors else {})
    identity = survey.identity
    if tracers and tracers.is_conditional:
        rows |= {
            "absolute_magnitude": tracers.absolute_magnitudes,
            "colour_bin": assign_colour_bins(survey, tracers)[1],
        }
    elif tracers:
        identity += repr([problem.options[key] for key in ("luminosity_function", "absolute_magnitude")])
    error_range = (float(errors.min()), float(errors.max()))
    initial_level = int(len(order) > _LARGE_STAR_COUNT)
    integral = Integral(
        partial(_build_constants, survey, tracers, halo, error_range, len(order)),
        finest=4,
        level=initial_level,
        identity=identity,
        # Sampling the dust leaves a constant error in ln L, which is cheaper to report than to remove.
        strict_level_count=0 if survey.dust else 2,
        replicate=ReplicateSampler(simulator, errors),
        source=None if halo.has_contaminant else partial(simulator.make_position_sampler, error_range[0]),
    )
    return Likelihood(
        HaloOutcome(halo),
        "offset",
        rows,
        {**get_length_scales(problem.options), "sun": survey.frame.sun, **integral.constants(initial_level)},
        portable=True,
        labels=order + 1,
        integral=integral,
        total="rho_sun" * (problem.options["process"] == "poisson"),
    )


def subsample_quadrature(problem: Problem, params: Params, node_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Select a few quadrature nodes that each carry an equal fraction of ∫ρS, for `Tracers.reference`.

    Parameters
    ----------
    problem
        The data, options and prior overrides of the fit.
    params
        Parameter values near which the rule is accurate.
    node_count
        Number of nodes.

    Returns
    -------
    points : ndarray
        Galactocentric positions in kpc, shape (3, node_count).
    weights : ndarray
        Volumes in kpc³, shape (node_count,).
    """
    density_law = DensityLaw.from_options(problem.options)
    error = LOG_DISTANCE_PER_MAGNITUDE * np.median(problem.data.columns["distmod_error"])
    survey, tracers = build_selection(problem)
    if tracers:
        constants = build_tracer_constants(survey, tracers, density_law.axisymmetric, (error,), 0)
        row_factors = constants["responses"][0, ..., 0].ravel()[constants["row_groups"]]
        points = constants["selection_nodes"].reshape(3, -1)
        weights = (constants["selection_weights"] * row_factors[:, None]).ravel()
    else:
        points, weights = build_quadrature_rules(survey, density_law.axisymmetric, (error,), 0)[0][0]
    density = np.exp(density_law.log_density(params, get_length_scales(problem.options), points))
    masses = weights * density
    indices = resample_systematic(masses, None, node_count)
    return points[:, indices], masses.sum() / node_count / density[indices]


def _build_constants(
    survey: Survey,
    tracers: Tracers | None,
    halo: HaloModel,
    error_range: tuple[float, float],
    row_count: int,
    level: int,
) -> dict:
    """Return the quadrature constants at `level`, for ln-distance errors within `error_range`."""
    low, high = error_range
    error_count = 1 if high - low <= 1e-3 * high else 2 + (high > 0.1) + (high > 0.25) + (level > 0)
    variances = (low**2 + high**2) / 2 - (high**2 - low**2) / 2 * np.cos(np.linspace(0, np.pi, error_count))
    errors = tuple(np.sqrt(variances.clip(0))) if error_count > 1 else ((low + high) / 2,)
    axisymmetric, effective_level = halo.density_law.axisymmetric, get_effective_level(errors, level)
    if tracers:
        constants = build_tracer_constants(survey, tracers, axisymmetric, errors, level)
        constants["selection_rows"] = np.array(float(row_count))
        half_width = (1.5 if axisymmetric else 1) * compute_tracer_cell_sizes(axisymmetric, effective_level)[
            0
        ]
    else:
        rules, contaminant_volume = build_quadrature_rules(survey, axisymmetric, errors, level)
        constants = nodes(rules, row_count) | {"contaminant_volume": np.array(contaminant_volume)}
        half_width = (3 if axisymmetric else 1.5) * compute_cell_sizes(axisymmetric, effective_level)[0]
    if halo.has_distance_errors:
        constants["error_rule"] = build_error_quadrature(level)
    # The constant enables both break corrections. Catalogues that are accurate at level 0 avoid their cost.
    if level > 0 and halo.density_law.profile in ("broken", "double"):
        constants["break_half_width"] = np.array(half_width)
    if error_count > 1:
        constants |= {
            "error_range": np.array(high),
            "interpolation": np.linalg.inv(np.vander(variances / high**2)),
        }
    if halo.has_contaminant and any(
        selection.near < 0.1 and not (selection.photometric and selection.photometric.bright > 0)
        for selection in survey.radial_selections
    ):
        raise InputError("A contaminant is uniform in distance modulus, so every field needs a near limit.")
    return constants
