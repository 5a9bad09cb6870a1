"""Populations of a bounded quantity, such as eccentricity: a beta distribution, and a histogram."""

from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from astroinfer.builtin import gaussian
from astroinfer.builtin.default_priors import POSITIVE
from astroinfer.builtin.model_checks import check_beta, check_histogram
from astroinfer.sdk import (
    Data,
    Draws,
    InputError,
    Levels,
    Likelihood,
    Model,
    Option,
    Parameter,
    Params,
    Problem,
    Selection,
    Structure,
    hierarchy,
    real_number,
    whole_number,
)


def _parse_detection_curve(value: Any) -> list[list[float]]:
    """Parse ``x:probability`` pairs with increasing x."""
    try:
        pairs = [pair.split(":") for pair in value.split(",")] if isinstance(value, str) else value
        curve = np.array([[real_number(x), real_number(probability)] for x, probability in pairs])
        if (np.diff(curve[:, 0]) > 0).all() and curve[:, 1].min() >= 0 and 0 < curve[:, 1].max() <= 1:
            return curve.tolist()
    except TypeError, ValueError, IndexError:
        pass
    raise ValueError("rising values, each with its probability, such as 0:1,0.5:0.8,1:0.2")


_DETECTION_OPTION = Option(
    "detection",
    _parse_detection_curve,
    None,
    "the detection probability against the true value, as 0:1,1:0.2",
)
_X_ROLE = replace(gaussian.X_ROLE, aliases=("value", "ecc", "eccentricity"))
BETA = Model(
    name="beta",
    summary="A beta distribution of true values from 0 to 1, such as eccentricities",
    roles=(_X_ROLE,),
    options=(_DETECTION_OPTION,),
    parameters=(
        ("a", "", "LogUniform(0.2, 100)"),
        ("b", "", "LogUniform(0.2, 100)"),
        ("mean", "", "derived"),
        ("sd", "", "derived"),
        ("x_true", "", "for each object"),
    ),
    check=check_beta,
    conventions=("x_true ~ Beta(a, b). A measurement in a table is x ~ Normal(x_true, x_error).",),
    true=("x_true",),
)
HISTOGRAM = Model(
    name="histogram",
    summary="A histogram of true values, deconvolved from their errors",
    roles=(_X_ROLE,),
    options=(
        Option("bins", whole_number(2, 50), 5, "how many, of equal width"),
        Option("low", real_number, 0.0, "the first edge"),
        Option("high", real_number, 1.0, "the last edge"),
        _DETECTION_OPTION,
    ),
    parameters=(
        ("step[i]", "", "Normal(0, 1); the change in ln height from bin i to the next"),
        ("fraction[i]", "", "derived: the population's fraction in bin i"),
        ("x_true", "", "for each object"),
    ),
    check=check_histogram,
    conventions=(
        "x_true is uniform within each bin. A measurement in a table is x ~ Normal(x_true, x_error).",
    ),
    true=("x_true",),
)


@dataclass(frozen=True)
class _DetectionCurve:
    values: tuple[float, ...]
    probabilities: tuple[float, ...]

    def __call__(self, x: Any) -> Any:
        return jnp.interp(x, np.array(self.values), np.array(self.probabilities))


def _build_selection(problem: Problem, low: float, high: float) -> Selection | None:
    curve = problem.options["detection"]
    return curve and Selection(((low, high),), _DetectionCurve(*zip(*curve, strict=True)), "detection")


def _build_beta_population(params: Params, row: Data) -> Any:
    from numpyro.distributions import Beta

    return Beta(params["a"], params["b"], validate_args=False)


def _declare_beta_priors(problem: Problem) -> list[Parameter]:
    shapes = [Parameter(name, "LogUniform(0.2, 100)", label=f"${name}$", bounds=POSITIVE) for name in "ab"]
    return [*shapes, Parameter("mean"), Parameter("sd")]


def _build_beta_likelihood(problem: Problem) -> Likelihood:
    _check_range(problem, 0, 1)
    # In logits a beta has exponential tails, so the quadrature's error changes as its nodes move.
    selection = _build_selection(problem, 0.0, 1.0)
    levels = Levels(
        ("x",),
        BETA.true,
        _build_beta_population,
        gaussian.build_measurement,
        selection=selection,
        exact_gradient=True,
    )
    return hierarchy(levels, problem.data.columns, portable=True)


def _derive_beta_moments(draws: Draws, rng: np.random.Generator) -> Draws:
    mean = draws["a"] / (draws["a"] + draws["b"])
    return {"mean": mean, "sd": np.sqrt(mean * (1 - mean) / (draws["a"] + draws["b"] + 1))}


def _compute_bin_fractions(steps: Any) -> Any:
    """Map a random walk in log density to bin fractions. A flat Dirichlet prior would add a count per bin."""
    xp = steps.__array_namespace__()
    log_densities = xp.concatenate([xp.zeros_like(steps[:1]), xp.cumsum(steps, axis=0)])
    densities = xp.exp(log_densities - log_densities.max(axis=0))
    return densities / densities.sum(axis=0)


class _HistogramDensity:
    """A piecewise constant density on equal bins; convolved with a Gaussian if `error` is given."""

    def __init__(self, params: Params, row: Data, error: Any = None) -> None:
        self.fractions, self.error = _compute_bin_fractions(params["step"]), error
        self.edges = jnp.linspace(row["low"], row["high"], len(self.fractions) + 1)
        self.width = self.edges[1] - self.edges[0]
        self.support = SimpleNamespace(lower_bound=row["low"], upper_bound=row["high"])

    def log_prob(self, x: Any) -> Any:
        if self.error is None:
            index = jnp.clip((x - self.edges[0]) // self.width, 0, len(self.fractions) - 1).astype(int)
            return jnp.log(self.fractions / self.width)[index]
        z_scores = (self.edges - x) / self.error
        sign = jnp.where(z_scores[0] > 0, -1.0, 1.0)  # differences in the lower tail keep precision
        return jnp.log(sign * jnp.diff(jax.scipy.special.ndtr(sign * z_scores)) @ self.fractions / self.width)

    def sample(self, key: Any) -> Any:
        return jnp.interp(jax.random.uniform(key), jnp.append(0.0, jnp.cumsum(self.fractions)), self.edges)


def _build_histogram_marginal(params: Params, row: Data) -> _HistogramDensity:
    return _HistogramDensity(params, row, row["x_error"])


def _declare_histogram_priors(problem: Problem) -> list[Parameter]:
    bins = problem.options["bins"]
    steps = [Parameter(f"step[{i}]", "Normal(0, 1)") for i in range(bins - 1)]
    return [*(Parameter(f"fraction[{i}]") for i in range(bins)), *steps]


def _build_histogram_likelihood(problem: Problem) -> Likelihood:
    low, high = problem.options["low"], problem.options["high"]
    _check_range(problem, low, high)
    selection = _build_selection(problem, low, high)
    selection = selection and replace(selection, cells=problem.options["bins"])
    levels = Levels(
        ("x",),
        HISTOGRAM.true,
        _HistogramDensity,
        gaussian.build_measurement,
        _build_histogram_marginal,
        selection=selection,
    )
    return hierarchy(levels, problem.data.columns, constants={"low": low, "high": high}, portable=True)


def _build_histogram_structure(problem: Problem) -> Structure:
    bins = problem.options["bins"]

    def derive_fractions(draws: Draws, rng: np.random.Generator) -> Draws:
        fractions = _compute_bin_fractions(np.array([draws[f"step[{i}]"] for i in range(bins - 1)]))
        return {f"fraction[{i}]": values for i, values in enumerate(fractions)}

    edges = np.linspace(problem.options["low"], problem.options["high"], bins + 1)
    note = f"The bins' edges are {', '.join(f'{edge:g}' for edge in edges)}."
    return Structure(derive=derive_fractions, details={"edges": edges.tolist()}, notes=[note])


def _check_range(problem: Problem, low: float, high: float) -> None:
    if not low < high:
        raise InputError(f"The option low is {low:g}, but must be below high, {high:g}.")
    x, error = problem.data.columns["x"], problem.data.columns["x_error"]
    for i in np.flatnonzero((x < low - 6 * error) | (x > high + 6 * error))[:1]:
        raise InputError(
            f"Object {i + 1}, at {x[i]:g} ± {error[i]:g}, lies far outside {low:g} to {high:g}. "
            "Use histogram with --set low= and --set high=, or gaussian."
        )


beta = SimpleNamespace(
    MODEL=BETA,
    declare_priors=_declare_beta_priors,
    build_likelihood=_build_beta_likelihood,
    build_structure=lambda problem: Structure(derive=_derive_beta_moments),
)
histogram = SimpleNamespace(
    MODEL=HISTOGRAM,
    declare_priors=_declare_histogram_priors,
    build_likelihood=_build_histogram_likelihood,
    build_structure=_build_histogram_structure,
)
