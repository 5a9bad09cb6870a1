"""Simulated data from a NumPyro model: new tables, and the replicates of the model check."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from astroinfer.builtin.arguments import Arguments, get_argument_name
from astroinfer.comparison.discrepancies import check_noise_scale
from astroinfer.comparison.replicate_tests import impute_limits, select_draws
from astroinfer.errors import InputError
from astroinfer.inference.sampler import wrap_key_data
from astroinfer.model.names import format_named_values
from astroinfer.model.sites.outcome import SiteOutcome
from astroinfer.model.sites.program import SiteProgram
from astroinfer.runtime.compilation import IF_POSSIBLE, compiled
from astroinfer.runtime.splitmix import wrap_splitmix_key
from astroinfer.sdk import Data, Discrepancy, Params, Problem, Run, check_replicates

type Binder = Callable[[Problem], tuple[Arguments, SiteProgram]]

_MAX_COVARIATES = 4
_MAX_RECOMPILATIONS = 4
# NumPy draws these, since JAX's samplers take longer to compile than the model itself.
_NUMPY_SAMPLERS: dict[str, tuple[tuple[str, ...], Callable[..., np.ndarray]]] = {
    "Normal": (("loc", "scale"), lambda rng, loc, scale: loc + scale * rng.normal(size=loc.shape)),
    "LogNormal": (("loc", "scale"), lambda rng, loc, scale: np.exp(loc + scale * rng.normal(size=loc.shape))),
    "StudentT": (("df", "loc", "scale"), lambda rng, df, loc, scale: loc + scale * rng.standard_t(df)),
    "Gamma": (("concentration", "rate"), lambda rng, shape, rate: rng.standard_gamma(shape) / rate),
    "Poisson": (("rate",), lambda rng, rate: rng.poisson(rate)),
    "GammaPoisson": (
        ("concentration", "rate"),
        lambda rng, a, rate: rng.poisson(rng.standard_gamma(a) / rate),
    ),
    "BernoulliProbs": (("probs",), lambda rng, probs: rng.uniform(size=probs.shape) < probs),
    "BinomialProbs": (
        ("total_count", "probs"),
        lambda rng, count, probs: rng.binomial(count.astype(int), probs),
    ),
}
_NUMPY_SAMPLERS |= {
    "BernoulliLogits": _NUMPY_SAMPLERS["BernoulliProbs"],
    "BinomialLogits": _NUMPY_SAMPLERS["BinomialProbs"],
    "NegativeBinomial2": _NUMPY_SAMPLERS["GammaPoisson"],
}


def stack_latent_draws(program: SiteProgram, draws: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return the `draws` of each latent site by label, shape (draws, elements)."""
    return {
        site.label: np.stack([draws[name] for name in site.element_names], axis=-1) for site in program.latent
    }


def get_observed_values(program: SiteProgram, arguments: Arguments) -> dict[str, np.ndarray]:
    """Return the value of each observed site that holds data, by name."""
    sites = [site for site in program.observed if site.is_data]
    if all(site.is_argument for site in sites):
        return {site.name: arguments.arrays[get_argument_name(site.source)] for site in sites}
    params = {site.label: np.zeros(site.shape) for site in program.latent}
    collect = compiled(SiteOutcome.collect_values, SiteOutcome(program), params, arguments.constants)
    return jax.device_get(collect(params, arguments.constants))


def simulate_columns(
    bind: Binder, problem: Problem, draws: Mapping[str, np.ndarray], rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """Draw the observed columns of `problem` anew, at one draw of the parameters.

    A site may depend on observed values before it, as in an autoregression. So the simulation is repeated on
    its own output, with the same random numbers, until that no longer changes.

    Parameters
    ----------
    bind
        Returns a problem's arguments and sites.
    problem
        The model and the other columns.
    draws
        The parameter values by full name, each of shape (1,).
    rng
        The random generator.
    """
    arguments, program = bind(problem)
    params, keys = stack_latent_draws(program, draws), rng.integers(2**32, size=(1, 2), dtype=np.uint32)
    _simulate_sites(program, arguments, params, keys)  # refuses factors
    values, columns = get_observed_values(program, arguments), dict(problem.data.columns)
    sources = {site.name: get_argument_name(site.source) for site in program.observed}
    for site in program.observed:
        if site.is_censored:
            raise InputError(
                f"The model does not say which values of '{site.name}' become limits, so it cannot simulate "
                "them."
            )
        column = columns.get(sources[site.name], np.zeros(0))[-np.prod(site.shape, dtype=int) :]
        if len(site.shape) != 1 or not np.array_equal(column, values[site.name], equal_nan=True):
            raise InputError(
                f"The site '{site.name}' does not observe a column as it is, so its draws cannot be written "
                "to a table. Transform the data beforehand, and pass obs=COLUMN."
            )
    for _ in range(len(problem.data) + 2 if arguments.is_traced else _MAX_RECOMPILATIONS):
        results, previous = _simulate_sites(program, arguments, params, keys), dict(columns)
        for name, source in sources.items():
            simulated = results[name][0][0]
            columns[source] = np.concatenate([previous[source][: -len(simulated)], simulated])
            if np.isinf(simulated).any() or np.isnan(simulated).all():
                first_values = format_named_values({k: v for k, v in list(draws.items())[:12]})
                raise InputError(
                    f"No finite data could be drawn at {first_values}. Fix the parameters with --prior."
                )
        if all(np.array_equal(columns[name], previous[name], equal_nan=True) for name in sources.values()):
            return {name: columns[name] for name in sources.values()}
        if arguments.is_traced:
            changed = {name: columns[name].astype(arguments.arrays[name].dtype) for name in sources.values()}
            arguments = replace(arguments, arrays={**arguments.arrays, **changed})
        else:
            arguments, program = bind(replace(problem, data=replace(problem.data, columns=dict(columns))))
    raise InputError(
        "The model's distributions depend on the data that they describe, so it cannot be simulated."
    )


def check_sites(
    arguments: Arguments, program: SiteProgram, problem: Problem, run: Run, rng: np.random.Generator
) -> list[Discrepancy]:
    """Test each observed site against replicates at the draws of `run`."""
    size = sum(np.prod(site.shape, dtype=int) for site in program.observed)
    params = stack_latent_draws(program, select_draws(run.draws, int(size), rng))
    keys = rng.integers(2**32, size=(len(next(iter(params.values()))), 2), dtype=np.uint32)
    results, values = (
        _simulate_sites(program, arguments, params, keys),
        get_observed_values(program, arguments),
    )
    sources = {site.name: get_argument_name(site.source) for site in program.observed}
    covariates = {
        name: column
        for name, column in problem.data.columns.items()
        if name in arguments.arrays
        and arguments.arrays[name].dtype.kind == "f"
        and name not in sources.values()
        and "err" not in name.lower()
        and len(np.unique(column)) > 2
    }
    tests: list[Discrepancy] = []
    for site in program.observed:
        replicates, limits, scales = (array.reshape(len(keys), -1) for array in results[site.name])
        observed = impute_limits(
            np.broadcast_to(values[site.name], site.shape).ravel(), replicates, limits[0]
        )
        rows = np.flatnonzero(np.isfinite(observed) & np.isfinite(replicates).all(axis=0))
        is_column = site.shape == (len(problem.data),)
        site_tests = check_replicates(
            observed[rows],
            replicates[:, rows],
            site.name,
            {name: column[rows] for name, column in list(covariates.items())[: _MAX_COVARIATES * is_column]},
            locate=lambda index, rows=rows, noun="row" if is_column else "element": (
                f"{noun} {rows[index] + 1}"
            ),
        )
        errors = problem.data.columns.get(f"{sources[site.name]}_error")
        if site_tests and is_column and site.is_argument and errors is not None:
            site_tests += check_noise_scale(site.name, scales[:, rows], errors[rows])
        tests += site_tests
    return tests


def _simulate_sites(
    program: SiteProgram, arguments: Arguments, params: Params, keys: np.ndarray
) -> dict[str, Any]:
    """Return each site's draws, NaN where it is masked, `SiteDraws.sides` and `SiteDraws.scales`."""
    inputs, portable = (params, arguments.constants, keys), bool(program.source_key) and IF_POSSIBLE
    try:
        simulate = compiled(_simulate_batch, (program, wrap_splitmix_key), *inputs, portable=portable)
    except NotImplementedError:  # JAX's Poisson sampler accepts only Threefry keys
        try:
            simulate = compiled(_simulate_batch, (program, wrap_key_data), *inputs, portable=portable)
        except NotImplementedError:
            raise InputError(
                "An observed site's distribution has no sample method, which simulation needs."
            ) from None
    outputs, results = jax.device_get(simulate(*inputs)), {}
    for i, site in enumerate(program.observed):
        values, mask, sides, scales = outputs[site.name]
        draws = values[0]
        if site.family in _NUMPY_SAMPLERS:
            valid_values = [np.where(mask, array, 1.0) for array in values]
            try:
                with np.errstate(all="ignore"):
                    draws = _NUMPY_SAMPLERS[site.family][1](
                        np.random.default_rng([*keys[0], i]), *valid_values
                    )
            except ValueError:  # an argument is out of range
                draws = np.nan
        results[site.name] = np.where(mask, draws, np.nan), sides, scales
    return results


def _simulate_batch(static: tuple[SiteProgram, Any], params: Params, data: Data, keys: Any) -> Any:
    (program, wrap_key), deferred = static, {family: names for family, (names, _) in _NUMPY_SAMPLERS.items()}

    def simulate_draw(draw: tuple) -> dict[str, tuple]:
        results = SiteOutcome(program).simulate_sites(draw[0], data, wrap_key(draw[1]), deferred)
        return {name: tuple(site_draws) for name, site_draws in results.items()}

    return jax.lax.map(simulate_draw, (params, keys))
