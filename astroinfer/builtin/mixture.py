"""Density deconvolution with a Dirichlet-process mixture of Gaussians."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np

from astroinfer.builtin import gaussian, mixture_results
from astroinfer.builtin.default_priors import POSITIVE
from astroinfer.builtin.mixture_results import create_plots
from astroinfer.inference.mcmc import dirichlet_process
from astroinfer.inference.mcmc.dirichlet_process import MixtureState
from astroinfer.inference.sampler import draw_key_data
from astroinfer.runtime.compilation import compiled
from astroinfer.runtime.threads import thread_map
from astroinfer.sdk import (
    ConvergenceReport,
    Draws,
    IncrementalKernel,
    InferenceResult,
    InputError,
    Kernel,
    Likelihood,
    Model,
    Option,
    Parameter,
    Problem,
    Role,
    StoppingCriteria,
    Structure,
    resolve,
    whole_number,
)

__all__ = ["MODEL", "build_kernel", "build_structure", "create_plots", "declare_priors"]
AXES = ("x", "y", "z", "w")
MAX_POINTS = 20_000
_CHAIN_COUNT, _MAX_STORED_DRAWS, _WARM_UP_CHUNKS = 4, 2048, 8
_SWEEPS_PER_EFFECTIVE_DRAW = 1000  # the budget per target effective draw, with up to 512 points

MODEL = Model(
    name="mixture",
    summary="A density of any shape in 1 to 4 dimensions, as a Dirichlet-process mixture of Gaussians",
    roles=(
        replace(gaussian.X_ROLE, blank=None),
        *(Role(name, measured=True, required=False) for name in AXES[1:]),
    ),
    options=(Option("max_components", whole_number(4, 64), 16, "where the process is cut off"),),
    parameters=(
        ("alpha", "", "Exponential(20); the concentration"),
        ("components", "", "derived: how many hold a point"),
        ("mean[AXIS]", "", "derived: of the whole population"),
        ("sd[AXIS]", "", "derived"),
        ("x_true, membership[k]", "", "for each object"),
    ),
    check=mixture_results.check_model,
    conventions=(
        "In units of the data's mean and standard deviation, each component has mean ~ Normal(0, 3) and "
        "precision ~ Wishart(d + 3, I / 2 beta), with beta ~ Exponential(2). Errors are Gaussian and "
        "independent. The density, mean and sd are those of the components that hold a point.",
    ),
)


def declare_priors(problem: Problem) -> list[Parameter]:
    """Return the derived moments and component count, and the concentration ``alpha``."""
    moments = [Parameter(f"{kind}[{axis}]") for kind in ("mean", "sd") for axis in _get_axes(problem)]
    return [
        Parameter("components"),
        *moments,
        Parameter("alpha", "Exponential(20)", bounds=(1e-6, POSITIVE[1])),
    ]


def build_structure(problem: Problem) -> Structure:
    """Return the simulator of `problem`."""
    quantiles = _compute_alpha_quantiles(resolve(declare_priors(problem), problem.priors))
    return Structure(simulate=partial(_simulate_from_prior, problem, quantiles))


def build_kernel(problem: Problem, parameters: Sequence[Parameter]) -> IncrementalKernel:
    """Return the Gibbs sampler of `problem`, given its resolved `parameters`."""
    return _GibbsKernel(problem, parameters)


def _compute_alpha_quantiles(parameters: Sequence[Parameter]) -> np.ndarray:
    alpha = parameters[-1]
    return alpha.prior.quantile((np.arange(256) + 0.5) / 256) if alpha.free else np.full(256, alpha.prior)


def _get_axes(problem: Problem) -> list[str]:
    return [name for name in AXES if name in problem.data.columns]


def _extract_points(problem: Problem) -> tuple[np.ndarray, np.ndarray, mixture_results.Standardisation]:
    """Return the points and errors, each of shape (n, d), and their standardisation."""
    points, errors = (
        np.column_stack([problem.data.columns[axis + suffix] for axis in _get_axes(problem)])
        for suffix in ("", "_error")
    )
    width = np.maximum(points.std(axis=0), np.median(errors, axis=0))
    return points, errors, mixture_results.Standardisation(_get_axes(problem), points.mean(axis=0), width)


class _GibbsKernel(IncrementalKernel):
    """Blocked Gibbs chains of the Dirichlet-process mixture."""

    name = "gibbs"
    exclusive_reason = "its number of components varies, so it has no fixed set of parameters"
    remedy = "Try a larger --budget, or a smaller --ess"

    def __init__(self, problem: Problem, parameters: Sequence[Parameter]) -> None:
        self.problem, self.parameters, self.thinning = problem, parameters, 4

    def start(self, criteria: StoppingCriteria, rng: np.random.Generator, previous: Kernel | None) -> None:
        super().start(criteria, rng, previous)
        points, errors, self.scaling = _extract_points(self.problem)
        if len(points) > MAX_POINTS:
            raise InputError(
                f"mixture takes at most {MAX_POINTS:,} points, not {len(points):,}. Fit a random subset."
            )
        self.quantiles, width = _compute_alpha_quantiles(self.parameters), self.scaling.width
        rows = {"points": (points - self.scaling.origin) / width, "variances": (errors / width) ** 2}
        outcome: Any = dirichlet_process.compute_responsibilities  # The likelihood only pads the rows.
        self.data = jax.device_put(
            Likelihood(outcome, "points", rows, {"quantiles": self.quantiles}).padded()
        )
        max_components = self.problem.options["max_components"]
        self.states = [
            _create_initial_state(rows["points"], max_components, rng) for _ in range(_CHAIN_COUNT)
        ]
        criteria.progress("Compiling", 0.0)
        example = (self.data, self.states[0], np.int64(1), draw_key_data(rng))
        self.program = compiled(dirichlet_process.run_chunk, None, *example, portable=True)
        self._run_chains(_WARM_UP_CHUNKS)

    def advance(self, criteria: StoppingCriteria, report: ConvergenceReport | None) -> bool:
        if report is None:
            self.history = self._run_chains(8)
            return True
        draw_count = self.history.concentration_logit.shape[1]
        size_factor = max(min(1, 512 / len(self.problem.data)), 0.1)
        max_sweeps = criteria.budget * _SWEEPS_PER_EFFECTIVE_DRAW * max(criteria.ess, 1000) * size_factor
        if _CHAIN_COUNT * draw_count * self.thinning > max_sweeps:
            return False
        if draw_count > max(_MAX_STORED_DRAWS, criteria.ess):
            self.history = MixtureState(*(field[:, 1::2] for field in self.history))
            self.thinning, draw_count = 2 * self.thinning, draw_count // 2
        states = self._run_chains(int(draw_count * report.get_growth(0.2) / dirichlet_process.CHUNK_SIZE) + 1)
        self.history = MixtureState(
            *(np.concatenate(pair, axis=1) for pair in zip(self.history, states, strict=True))
        )
        return True

    def collect_draws(self) -> Draws:
        states = self._discard_burn_in()
        alpha = dirichlet_process.compute_concentration(states.concentration_logit, self.quantiles)
        return mixture_results.compute_moments(states, self.scaling) | {"alpha": alpha}

    def complete_result(self, result: InferenceResult) -> InferenceResult:
        max_components, failure_reason = self.problem.options["max_components"], result.failure_reason
        if np.mean(result.draws["components"] > 0.75 * max_components) > 0.02:
            failure_reason = (
                f"the points fill most of the {max_components} components allowed. Raise max_components"
            )
        details, notes, objects = mixture_results.summarise_chains(
            self._discard_burn_in(), self.scaling, self.data, len(self.problem.data), self.rng
        )
        return replace(result, failure_reason=failure_reason, notes=notes, details=details, objects=objects)

    def _discard_burn_in(self) -> MixtureState:
        return MixtureState(*(field[:, field.shape[1] // 10 :] for field in self.history))

    def _run_chains(self, chunk_count: int) -> MixtureState:
        def run_chain(job: tuple) -> list[np.ndarray]:
            results, (state, rng) = [], job
            for _ in range(chunk_count):
                results.append(
                    jax.device_get(
                        self.program(self.data, state, np.int64(self.thinning), draw_key_data(rng))
                    )
                )
                state = tuple(field[-1] for field in results[-1])
            return [np.concatenate(field) for field in zip(*results, strict=True)]

        chains = thread_map(run_chain, zip(self.states, self.rng.spawn(_CHAIN_COUNT), strict=True))
        self.states = [tuple(field[-1] for field in trace) for trace in chains]
        return MixtureState(*map(np.array, zip(*chains, strict=True)))


def _create_initial_state(points: np.ndarray, max_components: int, rng: np.random.Generator) -> tuple:
    """Start with every component occupied, because components merge far more readily than they split."""
    covariances = np.tile(0.1 * np.eye(points.shape[1]), (max_components, 1, 1))
    return (
        np.zeros(max_components),
        rng.choice(points, max_components),
        covariances,
        np.zeros(max_components),
        np.float64(0),
    )


def _simulate_from_prior(
    problem: Problem, quantiles: np.ndarray, rng: np.random.Generator
) -> tuple[dict, dict]:
    """Return parameter values and data columns drawn from the prior."""
    from scipy.stats import invwishart

    (points, errors, scaling), max_components = _extract_points(problem), problem.options["max_components"]
    alpha, beta, d = rng.choice(quantiles), rng.exponential(1 / dirichlet_process.BETA_RATE), points.shape[1]
    weights, means = (
        rng.dirichlet(np.full(max_components, alpha / max_components)),
        rng.normal(0, dirichlet_process.MEAN_PRIOR_SD, (max_components, d)),
    )
    covariances = invwishart.rvs(
        d + dirichlet_process.WISHART_EXTRA_DOF, 2 * beta * np.eye(d), max_components, rng
    ).reshape(max_components, d, d)
    assignments = rng.choice(max_components, len(points), p=weights)
    true_values = means[assignments] + np.einsum(
        "nij,nj->ni", np.linalg.cholesky(covariances)[assignments], rng.normal(size=points.shape)
    )
    true_values = scaling.origin + scaling.width * true_values
    state = MixtureState(
        np.log(weights + 1e-300), means, covariances, np.bincount(assignments, minlength=max_components), 0.0
    )
    values = {name: float(value) for name, value in mixture_results.compute_moments(state, scaling).items()}
    names = [*scaling.axes, *(f"{axis}_true" for axis in scaling.axes)]
    return values | {"alpha": float(alpha)}, dict(
        zip(names, np.hstack([rng.normal(true_values, errors), true_values]).T, strict=True)
    )
