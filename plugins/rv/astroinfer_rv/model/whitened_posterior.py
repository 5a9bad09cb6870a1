"""The posterior with its linear parameters whitened by their conditional means and covariance.

Given the periods, the orbit shapes and the noise, the velocities are linear in each planet's two amplitudes
K (cos ω, −sin ω), the offsets, the trend and the activity terms. Under Gaussian priors these would be exactly
normal and could be marginalised. Here Gaussian reference priors only define the coordinates: the density uses
the user's priors, so no reweighting is needed, and the linear coordinates are nearly standard normal for any
value of the others.

The reference prior of a planet's amplitudes has a scale s, an auxiliary coordinate with K² / 2s²
exponentially distributed. So s tracks K over the whole range of its prior, including undetectable amplitudes.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from astroinfer.sdk import (
    Data,
    Density,
    Family,
    InputError,
    Parameter,
    Params,
    Prior,
    Problem,
    Space,
    Tie,
    by_base,
    compiled,
    compute_log_coupling,
    pad,
)
from astroinfer_rv.model.batch_likelihood import BatchLikelihood
from astroinfer_rv.model.forward_model import (
    EVENT_NAMES,
    LINEAR_PREFIXES,
    SCALED_TERMS,
    build_scaled_basis,
    compute_mean_velocity,
)
from astroinfer_rv.model.likelihood import build_likelihood
from astroinfer_rv.model.noise import KERNEL_PARAMETERS
from astroinfer_rv.model.priors import ELEMENT_NAMES, group_exchangeable_planets
from astroinfer_rv.model.stability import NonCrossingConstraint
from astroinfer_rv.model.transforms import (
    Priors,
    build_transforms,
    convert_from_plane,
    convert_to_plane,
    is_uniform_on_circle,
)

_TWO_PI = 2 * np.pi
_TRANSFORM_CHUNK_SIZE = 256
_NOISE_NAMES = {"jitter", "dof", "outlier_fraction"}.union(*KERNEL_PARAMETERS.values())
# Under noise=auto, components that explain the same variance share a block. The rest form one more.
_NOISE_BLOCK_PREFIXES = (("gp_", "annual_"), ("cycle_", "red_", "drift_"))


@dataclass(frozen=True)
class _LogTransform:
    """Log frequency for a period; for ``k``, the log of the reference scale, which has no prior term here."""

    name: str
    gives = ()
    angles = (False,)

    @property
    def owns(self) -> tuple[str, ...]:
        return (self.name,)

    def forward(self, z: Any, values: Params, priors: Priors, data: Data) -> tuple[Params, Any]:
        if self.name.startswith("k["):
            return {self.name: jnp.exp(z[0])}, 0.0
        return {self.name: jnp.exp(-z[0])}, priors[self.name](jnp.exp(-z[0])) - z[0]

    def inverse(self, values: Params, priors: Priors, data: Data) -> list[Any]:
        return [np.log(values[self.name]) * (1 if self.name.startswith("k[") else -1)]


@dataclass(frozen=True)
class _ShapeTransform:
    """Cartesian coordinates for the eccentricity and the mean anomaly at the mean time of the data."""

    planet: int
    gives = ()
    angles = (False, False)

    @property
    def owns(self) -> tuple[str, ...]:
        return f"ecc[{self.planet}]", f"mean_anomaly[{self.planet}]"

    def forward(self, z: Any, values: Params, priors: Priors, data: Data) -> tuple[Params, Any]:
        prior = priors[self.owns[0]]
        ecc, central_anomaly, log_density = convert_from_plane(z[0], z[1], prior.high)
        elements = ecc, (central_anomaly - self._compute_phase_offset(values, data)) % _TWO_PI
        return dict(zip(self.owns, elements, strict=True)), log_density + prior.inside(ecc) - np.log(_TWO_PI)

    def inverse(self, values: Params, priors: Priors, data: Data) -> list[Any]:
        ecc, phase = (values[name] for name in self.owns)
        return convert_to_plane(
            ecc, phase + self._compute_phase_offset(values, data), priors[self.owns[0]].high
        )

    def _compute_phase_offset(self, values: Params, data: Data) -> Any:
        return _TWO_PI * (data["centre"] - data["epoch"]) / values[f"period[{self.planet}]"]


@dataclass(frozen=True)
class _Layout:
    """The static arguments of the compiled program.

    Attributes
    ----------
    linear_phases
        For each planet, the name of the angle that its two linear amplitudes determine; or "" if its priors
        constrain that angle.
    families
        Of each run of priors of one family: those planets' K, then the other linear parameters.
    """

    space: Space
    linear_phases: tuple[str, ...]
    families: tuple[Family, ...]


class WhitenedPosterior:
    """The posterior for one planet count, with whitened linear parameters.

    A point is `nonlinear_size` nonlinear coordinates followed by `linear_size` linear ones.

    Attributes
    ----------
    blocks
        Indices of the nonlinear coordinates of each planet, log frequency first; then one or more blocks of
        the noise's.
    groups
        Indices of the planets, grouped by identical priors.
    data
        The row arrays sorted by time, and the constants.
    linear_phases
        For each planet, the name of the angle that its two linear amplitudes determine, or "".
    phase_baseline
        Span in days of the data and any known event times, which sets the width of a periodogram peak.
    """

    def __init__(self, problem: Problem, parameters: Sequence[Parameter]) -> None:
        self.problem, self.parameters, self.planet_count = problem, parameters, problem.options["planets"]
        self.priors = {
            parameter.name: parameter.prior for parameter in parameters if parameter.prior is not None
        }
        self.ties = {name: prior.source for name, prior in self.priors.items() if isinstance(prior, Tie)}
        self.priors |= {name: self.priors[source] for name, source in self.ties.items()}
        self.groups = group_exchangeable_planets(parameters, self.planet_count)
        likelihood = build_likelihood(problem)
        order = np.argsort(likelihood.rows["time"], kind="stable")
        self.data = {name: column[order] for name, column in likelihood.rows.items()} | dict(
            likelihood.constants
        )
        self.linear_phases = tuple(_find_linear_phase(self.priors, i) for i in range(self.planet_count))
        self.linear_names = [
            parameter.name
            for parameter in parameters
            if parameter.free and parameter.name.startswith((*LINEAR_PREFIXES, *SCALED_TERMS))
        ]
        self.linear_size = 2 * sum(map(bool, self.linear_phases)) + len(self.linear_names)

        linear_phase_names = {f"{angle}[{i}]" for i, angle in enumerate(self.linear_phases) if angle}
        nonlinear_parameters = [
            replace(p, prior=0.0, joint=None)
            if self.ties.get(p.name, p.name) in (*linear_phase_names, *self.linear_names)
            else p
            for p in parameters
        ]
        transforms = self._build_transforms(nonlinear_parameters)
        # A joint prior may include linear parameters, so `evaluate_points` adds its coupling.
        self.joints = {p.joint.names: p.joint.pack_numbers() for p in parameters if p.joint}
        nonlinear_parameters = [replace(p, joint=None) for p in nonlinear_parameters]
        self.space = Space.of(nonlinear_parameters, transforms)
        self.prior_arguments = self.space.numbers(nonlinear_parameters)
        self.nonlinear_size = len(self.space.coordinates)
        indices = {name: i for i, name in enumerate(self.space.coordinates)}
        block_names = [
            [name for element in ELEMENT_NAMES if (name := f"{element}[{i}]") in indices]
            for i in range(self.planet_count)
        ]
        prefix_groups = _NOISE_BLOCK_PREFIXES if problem.options["noise"] == "auto" else ()
        noise_names = [[name for name in indices if name.startswith(group)] for group in prefix_groups]
        assigned = {name for names in (*block_names, *noise_names) for name in names}
        block_names += [[name for name in indices if name not in assigned], *filter(None, noise_names)]
        self.blocks = [np.array([indices[name] for name in names], dtype=int) for names in block_names]
        event_priors = [p for name, p in self.priors.items() if name.startswith(EVENT_NAMES)]
        event_times = [p if isinstance(p, float) else p.spread[0] for p in event_priors if _get_width(p) < 1]
        self.phase_baseline = max(float(np.ptp([*self.data["time"], *event_times])), 1e-3)
        self._compile_programs(len(order))

    def evaluate_points(self, points: np.ndarray) -> np.ndarray:
        """Evaluate the posterior at `points`.

        Parameters
        ----------
        points
            Shape (n, nonlinear_size + linear_size).

        Returns
        -------
        ndarray
            One row per point: the log density, the log-likelihood, then the parameter values.
        """
        # With unit cosine amplitudes, each linear planet's K is its reference scale.
        is_cosine = np.arange(self.linear_size) < sum(map(bool, self.linear_phases))
        table = self._transform_points(points, np.tile(1.0 * is_cosine, (len(points), 1)))
        inputs = self._collect_inputs(
            dict(zip(self.space.flat_names, table.T[1:], strict=False)), len(points)
        )
        solved = self.likelihood.evaluate_draws(inputs, points[:, self.nonlinear_size :])
        table = self._transform_points(points, solved[:, 2:])
        evaluations = np.column_stack([table[:, 0] + solved[:, 0] + solved[:, 1], solved[:, 0], table[:, 1:]])
        for names, numbers in self.joints.items():
            values = self.unpack_parameters(evaluations)
            evaluations[:, 0] += compute_log_coupling(numbers, np.column_stack([values[n] for n in names]))
        # The density is periodic in each angle, so restrict angles to [0, 2π). NaN means that rounding broke
        # the Cholesky factorisation at an extreme point.
        angles = points[:, : self.nonlinear_size][:, self.space.angles]
        evaluations[
            np.isnan(evaluations[:, 0]) | ((angles < 0) | (angles >= _TWO_PI)).any(axis=1), 0
        ] = -np.inf
        return evaluations

    def unpack_parameters(self, evaluations: np.ndarray) -> dict[str, np.ndarray]:
        """Extract the parameter values from the output of `evaluate_points`.

        Parameters
        ----------
        evaluations
            One row, or n rows.

        Returns
        -------
        dict[str, ndarray]
            Values by full name: scalars, or shape (n,).
        """
        values = dict(zip(self.space.flat_names, evaluations.T[2:], strict=False))
        values |= dict(zip(self.linear_names, evaluations.T[2 + len(values) :], strict=True))
        return values | {name: values[source] for name, source in self.ties.items()}

    def compute_coordinates(self, values: Mapping[str, Any]) -> np.ndarray:
        """Convert parameter values to nonlinear coordinates.

        Parameters
        ----------
        values
            Parameter values by full name, such as ``period[0]``.

        Returns
        -------
        ndarray
            Shape (..., nonlinear_size), with angles in [0, 2π).
        """
        z = self.space.inverse(values, self.prior_arguments, self.data)
        return np.where(self.space.angles, z % _TWO_PI, z)

    def sample_prior(self, rng: np.random.Generator, size: int) -> dict[str, np.ndarray]:
        """Draw a Latin hypercube sample of the nonlinear parameters from their priors.

        Parameters
        ----------
        rng
            Source of random numbers.
        size
            Number of draws.

        Returns
        -------
        dict[str, ndarray]
            Values by full name, shape (size,).
        """
        levels = (np.arange(size) + 0.5) / size
        return {name: rng.permutation(self.priors[name].quantile(levels)) for name in self.space.coordinates}

    def uses_eccentricity_plane(self, planet: int) -> bool:
        """Test whether a planet's eccentricity and mean anomaly are sampled as Cartesian coordinates.

        Parameters
        ----------
        planet
            Planet index, from 0.

        Returns
        -------
        bool
            True if ω is a linear phase and the eccentricity's prior starts at 0.
        """
        ecc = self.priors[f"ecc[{planet}]"]
        return self.linear_phases[planet] == "omega" and isinstance(ecc, Prior) and ecc.low == 0

    def _build_transforms(self, nonlinear_parameters: Sequence[Parameter]) -> list[Any]:
        """Build the transforms of the nonlinear parameters."""
        free_names = {parameter.name for parameter in nonlinear_parameters if parameter.free}
        transforms = list[Any]()
        for i, angle in enumerate(self.linear_phases):
            transforms += [_LogTransform(f"period[{i}]")] * (f"period[{i}]" in free_names)
            if not angle:
                transforms += build_transforms(nonlinear_parameters, [i])
                continue
            transforms += [_ShapeTransform(i)] * self.uses_eccentricity_plane(i) + [_LogTransform(f"k[{i}]")]
        return transforms + [NonCrossingConstraint(self.planet_count)] * ("forbids_crossing" in self.data)

    def _transform_points(self, points: np.ndarray, coefficients: np.ndarray) -> np.ndarray:
        """Apply `_transform_point` to `points` with the linear `coefficients`, shape (n, linear_size)."""
        table, size = np.hstack([points[:, : self.nonlinear_size], coefficients]), _TRANSFORM_CHUNK_SIZE
        chunks = (pad(table[start : start + size], size) for start in range(0, len(table), size))
        return np.concatenate([np.asarray(self.transform_program(self.arguments, x)) for x in chunks])[
            : len(points)
        ]

    def _collect_inputs(self, values: Mapping[str, np.ndarray], count: int) -> dict[str, Any]:
        """Arrange the `count` draws of `values`, by full name, as the inputs of `BatchLikelihood`."""
        params, phases = by_base(values, np.column_stack), np.array(self.linear_phases, dtype=str)
        orbits = np.stack([params.get(name, np.zeros((count, 0))) for name in ELEMENT_NAMES[:5]], axis=-1)
        orbits[:, phases == "mean_anomaly", -1] = 0
        scales = [
            values[SCALED_TERMS[name]] if name in SCALED_TERMS else np.ones(count)
            for name in self.linear_names
        ]
        return {
            "noise": {name: value for name, value in params.items() if name in _NOISE_NAMES},
            "linear_orbits": orbits[:, phases != ""],
            "other_orbits": orbits[:, phases == ""],
            "scales": np.reshape(scales, (len(scales), count)).T,
        }

    def _build_columns(self) -> np.ndarray:
        """Return each linear term at its prior's width, then the velocities less the terms' medians."""
        names = [name for name in self.priors if name.startswith(LINEAR_PREFIXES)]

        def compute_linear_velocity(values: Mapping[str, float]) -> np.ndarray:
            terms = {name: values.get(self.ties.get(name, name), 0.0) for name in names}
            return compute_mean_velocity(by_base(terms, np.array), self.data)

        columns = {}
        for base, terms in by_base(
            {name: name for name in SCALED_TERMS if name in self.priors}, list
        ).items():
            for name, column in zip(terms, build_scaled_basis(self.data, base), strict=False):
                if name not in self.linear_names or abs(self.priors[name].spread[0]) > 1e-6:
                    raise InputError(f"{name} needs a prior centred on 0. Put yours on {SCALED_TERMS[name]}.")
                columns[name] = column * self.priors[name].spread[1]
        medians = {n: self.priors[n].spread[0] if n in self.linear_names else self.priors[n] for n in names}
        return np.column_stack(
            [
                *(
                    columns[name]
                    if name in columns
                    else compute_linear_velocity({name: self.priors[name].spread[1]})
                    for name in self.linear_names
                ),
                self.data["rv"] - compute_linear_velocity(medians),
            ]
        )

    def _compile_programs(self, row_count: int) -> None:
        """Prepare the likelihood, and compile the transform."""
        kernel = {
            name: self.priors.get(name, 0.0) for name in KERNEL_PARAMETERS[self.problem.options["noise"]]
        }
        is_dense = "gp_decay" in kernel
        is_fixed = (
            is_dense and self.data["instrument"].shape[1] == 1 and not any(map(_get_width, kernel.values()))
        )
        self.likelihood = BatchLikelihood(
            self.data, self._build_columns(), self.problem.options["noise"], kernel if is_fixed else None
        )
        noise_cost = row_count / 20 if is_dense and not is_fixed else 3 * len(kernel) / 4
        self.cost = row_count * (2 + self.planet_count + noise_cost)
        constants = {
            name: np.asarray(self.data[name], dtype=float)
            for name in ("epoch", "centre", "forbids_crossing", "log_allowed_fraction")
            if name in self.data
        }
        amplitude_priors = [self.priors[f"k[{i}]"] for i, angle in enumerate(self.linear_phases) if angle]
        runs = [
            (family, np.column_stack([prior.numbers() for prior in run]))
            for priors in (amplitude_priors, [self.priors[name] for name in self.linear_names])
            for family, run in groupby(priors, lambda prior: prior.family)
        ]
        layout = _Layout(self.space, self.linear_phases, tuple(family for family, _ in runs))
        arguments = {"numbers": self.prior_arguments, "linear": [x for _, x in runs], "data": constants}
        self.arguments = jax.device_put(arguments)
        example_points = np.zeros((_TRANSFORM_CHUNK_SIZE, self.nonlinear_size + self.linear_size))
        self.transform_program = compiled(
            _transform_batch, layout, self.arguments, example_points, portable=True
        )


def _get_width(prior: Prior | float) -> float:
    """Return the prior's width, or 0 for a fixed value."""
    return prior.spread[1] if isinstance(prior, Prior) else 0.0


def _find_linear_phase(priors: Mapping[str, Any], planet: int) -> str:
    """Return the name of the angle that the planet's two linear amplitudes determine, or an empty string."""

    def has_uniform_prior(name: str) -> bool:
        return isinstance(prior := priors.get(f"{name}[{planet}]"), Prior) and is_uniform_on_circle(prior)

    if not (_get_width(priors[f"k[{planet}]"]) and has_uniform_prior("mean_anomaly")):
        return ""
    is_circular = priors[f"ecc[{planet}]"] == 0 and not _get_width(priors[f"omega[{planet}]"])
    return "omega" if has_uniform_prior("omega") else "mean_anomaly" if is_circular else ""


def _transform_batch(layout: _Layout, arguments: Mapping[str, Any], points: Any) -> Any:
    """Map `_transform_point` over `points`."""
    return jax.vmap(lambda point: _transform_point(layout, arguments, point))(points)


def _transform_point(layout: _Layout, arguments: Mapping[str, Any], point: Any) -> Any:
    """Return the log prior and the parameter values, at nonlinear coordinates and coefficients."""
    nonlinear_size = len(layout.space.coordinates)
    params, prior_terms = layout.space.forward(
        point[:nonlinear_size], arguments["numbers"], arguments["data"]
    )
    coefficients = point[nonlinear_size:]
    linear_planets = np.flatnonzero([bool(angle) for angle in layout.linear_phases])
    n, log_density = len(linear_planets), prior_terms.sum()
    for j, i in enumerate(linear_planets):
        a, b, name = coefficients[j], coefficients[n + j], layout.linear_phases[i]
        k, angle = params["k"][i] * jnp.sqrt(a * a + b * b), jnp.arctan2(-b, a) - params["omega"][i]
        params |= {"k": params["k"].at[i].set(k), name: params[name].at[i].set(angle % _TWO_PI)}
        log_density += jnp.log(k / _TWO_PI) - (a * a + b * b) / 2
    values = jnp.concatenate([params.get("k", jnp.zeros(0))[linear_planets], coefficients[2 * n :]])
    start, linear_values = 0, [jnp.zeros(0)]
    for family, numbers in zip(layout.families, arguments["linear"], strict=True):
        prior, x = Density(family, numbers), values[start : start + numbers.shape[1]]
        if start >= n:
            linear_values.append(x := prior.median + prior.width * x)
            log_density += jnp.log(prior.width).sum()
        log_density, start = log_density + _compute_penalised_log_prior(prior, x).sum(), start + len(x)
    return jnp.concatenate([log_density[None], layout.space.flatten(params), *linear_values])


def _compute_penalised_log_prior(prior: Density, x: Any) -> Any:
    """Return the log prior, with a steep finite penalty outside its support that tempering can follow."""
    overshoot = jnp.maximum(prior.low - x, x - prior.high) / prior.width
    return jnp.where(overshoot < 0, prior(x), -1e6 - 1e9 * overshoot)
