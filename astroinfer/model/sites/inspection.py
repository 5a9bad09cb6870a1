"""Finding a NumPyro model's sites, their shapes and their dependencies, from one abstract execution."""

import inspect
import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import handlers
from numpyro.distributions import constraints

from astroinfer.errors import ModelError
from astroinfer.model import program_analysis
from astroinfer.model.likelihood import Data
from astroinfer.model.sites.program import (
    LatentSite,
    ObservedSite,
    ReportedSite,
    SiteProgram,
    compute_site_terms,
)
from astroinfer.model.sites.transforms import (
    SiteTransform,
    get_base_support,
    is_improper,
    remove_independence,
    unwrap_distribution,
)

MAX_DETERMINISTIC_SIZE = 2000
_MARKER_COUNT = 64  # sites beyond this number share markers, which only overstates their dependencies
_OPERATIONS_PER_TERM = 12
_CENSORED = (dist.LeftCensoredDistribution, dist.RightCensoredDistribution, dist.IntervalCensoredDistribution)
_RESERVED_LABELS = ("chain", "draw")


def inspect_sites(
    call: Callable[[Data], Any], data: Data, constants: Mapping[str, np.ndarray]
) -> tuple[SiteProgram, Any]:
    """Trace a model without evaluating it.

    Parameters
    ----------
    call
        Runs the model on the arguments in `data`.
    data
        The arguments that are traced.
    constants
        The arguments that are not traced, by the names under which to record them as sources.

    Returns
    -------
    program : SiteProgram
        The model and its sites.
    closed_program
        Its jaxpr, whose last inputs are the values of `data`.
    """
    marked_names: list[str] = []
    traces: list[Mapping[str, Any]] = []
    records: dict[str, dict[str, Any]] = {}

    def run_model(markers: list[Any], arrays: list[Any]) -> list[tuple[list, list]]:
        def substitute_marker(site: Mapping[str, Any]) -> Any:
            if site["type"] != "sample" or site["is_observed"] or site["value"] is not None:
                return None
            if site["name"] not in marked_names:
                marked_names.append(site["name"])
            marker = markers[marked_names.index(site["name"]) % _MARKER_COUNT]
            shape = site["kwargs"]["sample_shape"] + site["fn"].shape()
            if site["fn"].support.is_discrete:
                return jnp.full(shape, marker.astype(int))
            _check_latent_site(site)
            return jnp.full(shape, marker)

        model = handlers.trace(handlers.substitute(call, substitute_fn=substitute_marker))
        trace = model.get_trace(dict(zip(data, arrays, strict=True)))
        traces.append({n: site for n, site in trace.items() if site["type"] in ("sample", "deterministic")})
        for name, site in traces[0].items():
            if site["type"] == "sample":
                is_argument = any(site["value"] is array for array in (*arrays, *constants.values()))
                records[name] = _describe_site(site) | {"is_argument": is_argument}
        return [(_list_tracers(site.get("fn")), _list_tracers(site["value"])) for site in traces[0].values()]

    closed_program, outputs = jax.make_jaxpr(run_model, return_shape=True)(
        [0.0] * _MARKER_COUNT, list(data.values())
    )
    dependencies = iter(program_analysis.find_dependencies(closed_program.jaxpr))

    def read_dependencies(leaves: list) -> tuple[frozenset[str], list[str]]:
        indices = frozenset().union(*(next(dependencies) for _ in leaves))
        parents = frozenset(name for i, name in enumerate(marked_names) if i % _MARKER_COUNT in indices)
        return parents, [name for i, name in enumerate(data, _MARKER_COUNT) if i in indices]

    trace = traces[0]
    discrete = tuple(name for name in marked_names if records[name]["is_discrete"])
    latent, deterministic, observed = [], [], []
    for (name, site), (distribution_leaves, value_leaves) in zip(trace.items(), outputs, strict=True):
        parents, (value_parents, sources) = (
            read_dependencies(distribution_leaves)[0],
            read_dependencies(value_leaves),
        )
        if site["type"] == "deterministic":
            if hasattr(site["value"], "shape") and value_parents.isdisjoint(discrete):
                shape = site["value"].shape
                if 0 < math.prod(shape) <= MAX_DETERMINISTIC_SIZE:
                    deterministic.append(ReportedSite(name, _create_label(name), shape))
        elif name in discrete:
            _check_discrete_site(site)
        elif name in marked_names:
            latent.append(_build_latent_site(site, records[name], parents - {name}, discrete))
        else:
            if isinstance(site["value"], np.ndarray):
                sources = [key for key, array in constants.items() if np.shares_memory(array, site["value"])]
            source = sources[0] if len(sources) == 1 else ""
            observed.append(_build_observed_site(site, records[name], not value_parents, source))
    labels = [site.label for site in (*latent, *deterministic)]
    for label in (label for label in labels if label in _RESERVED_LABELS or labels.count(label) > 1):
        raise ModelError(f"the site name '{label}' is reserved, or is used twice. Choose another.")
    sample_sites = [site for site in trace.values() if site["type"] == "sample"]
    term_count = sum(math.prod(record["term_shape"]) for record in records.values())
    program = SiteProgram(
        call,
        tuple(latent),
        tuple(deterministic),
        tuple(sorted((site for site in observed if site.term_count), key=lambda site: site.name)),
        discrete,
        max((-frame.dim for site in sample_sites for frame in site["cond_indep_stack"]), default=0),
        _has_row_classes(trace, discrete, latent, observed),
        program_analysis.count_operations(closed_program.jaxpr) + _OPERATIONS_PER_TERM * term_count,
    )
    return program, closed_program


def _list_tracers(tree: Any) -> list[Any]:
    return [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.core.Tracer)]


def _describe_site(site: Mapping[str, Any]) -> dict[str, Any]:
    """Return the properties of a sample site that can be computed only while it is being traced."""
    distribution = site["fn"]
    is_observed, is_discrete = site["is_observed"], bool(getattr(distribution.support, "is_discrete", False))
    if is_observed and not isinstance(distribution, dist.Unit):
        _check_observed_shape(site)
    record = {"is_discrete": is_discrete, "term_shape": jnp.shape(compute_site_terms(site))}
    record["event_shape"] = remove_independence(distribution).event_shape
    if not is_observed and not is_discrete:
        transform = SiteTransform(distribution)
        is_constant = not isinstance(transform.scale, jax.core.Tracer)
        record["coordinate_shape"] = tuple(transform.bijection.inverse_shape(jnp.shape(site["value"])))
        record["unit_step"] = 1 / max(1.0, float(np.max(transform.scale))) if is_constant else 1.0
        record["has_location"], record["support"] = transform.has_location, get_base_support(distribution)
    return record


def _check_observed_shape(site: Mapping[str, Any]) -> None:
    """Refuse a value that is broadcast against its distribution, as (n, 1) is against (n,)."""
    shape, value_shape = site["fn"].shape(), jnp.shape(site["value"])
    if len(shape) and len(value_shape):
        size = math.prod(np.broadcast_shapes(shape, value_shape))
        if size > max(math.prod(shape), math.prod(value_shape)):
            raise ModelError(
                f"the site '{site['name']}' has a distribution of shape {shape} and a value of shape "
                f"{value_shape}, so each datum would count {size // math.prod(value_shape)} times. Give them "
                "the same shape."
            )


def _check_latent_site(site: Mapping[str, Any]) -> None:
    try:
        dist.biject_to(site["fn"].support)
    except NotImplementedError:
        raise ModelError(
            f"the support of the site '{site['name']}' has no bijection from the real numbers. "
            "Reparameterise it with numpyro.handlers.reparam."
        ) from None
    if isinstance(unwrap_distribution(site["fn"]), dist.Delta):
        raise ModelError(f"the site '{site['name']}' is a Delta. Use numpyro.deterministic.")


def _check_discrete_site(site: Mapping[str, Any]) -> None:
    if not site["fn"].has_enumerate_support:
        raise ModelError(
            f"the site '{site['name']}' is not observed, and its "
            f"{type(unwrap_distribution(site['fn'])).__name__} "
            "distribution cannot be enumerated. Observe it, or give it a finite range with Categorical."
        )


def _create_label(name: str) -> str:
    """Return `name` without the characters that parameter names and run files reserve."""
    return re.sub(r"[\[/]", "_", str(name).replace("]", ""))


def _build_latent_site(
    site: Mapping[str, Any], record: Mapping[str, Any], parents: frozenset[str], discrete: tuple[str, ...]
) -> LatentSite:
    shape, support, distribution = jnp.shape(site["value"]), record["support"], site["fn"]
    base = unwrap_distribution(distribution)
    texts: list[str | None] = list(_describe_prior(distribution, shape, parents))
    if support in (constraints.corr_cholesky, constraints.lower_cholesky, constraints.corr_matrix):
        rows, columns = (np.broadcast_to(index, shape).ravel() for index in np.indices(shape[-2:]))
        is_constant = rows == columns if support is constraints.corr_matrix else rows < columns
        is_constant |= (rows + columns == 0) & (support is constraints.corr_cholesky)
        texts = [None if flag else text for flag, text in zip(is_constant, texts, strict=True)]
    is_standardised = parents.isdisjoint(discrete)
    return LatentSite(
        site["name"],
        _create_label(site["name"]),
        shape,
        record["coordinate_shape"],
        parents,
        tuple(texts),
        record["unit_step"] if is_standardised else 1.0,
        is_elementwise=not support.event_dim
        and (not record["event_shape"] or isinstance(base, dist.ImproperUniform)),
        is_standardised=is_standardised,
        is_adaptive=is_standardised and bool(parents) and record["has_location"],
        is_proper=not is_improper(distribution),
    )


def _build_observed_site(
    site: Mapping[str, Any], record: Mapping[str, Any], is_constant: bool, source: str
) -> ObservedSite:
    distribution, base = site["fn"], unwrap_distribution(site["fn"])
    is_data = is_constant and not isinstance(base, dist.Unit)
    return ObservedSite(
        site["name"],
        record["term_shape"],
        record["event_shape"] if is_data else (),
        is_data,
        source if is_data else "",
        is_data and record["is_argument"] and bool(source),
        type(base.base_dist if isinstance(base, _CENSORED) else base).__name__,
        isinstance(base, _CENSORED),
        is_multivariate_normal=is_data
        and type(distribution) is dist.MultivariateNormal
        and not record["term_shape"]
        and site["scale"] is None,
    )


def _has_row_classes(
    trace: Mapping[str, Any], discrete: tuple[str, ...], latent: list, observed: list[ObservedSite]
) -> bool:
    if len(observed) != 1 or any(site.parents.intersection(discrete) for site in latent):
        return False
    sites = [trace[name] for name in (*discrete, observed[0].name)]
    plates = {tuple(frame.name for frame in site["cond_indep_stack"]) for site in sites}
    return (
        len(plates) == 1
        and len(observed[0].batch_shape) == 1 == len(plates.pop())
        and not any(site.get("_control_flow_done") for site in sites)
        and all(site["fn"].batch_shape == observed[0].batch_shape for site in sites)
    )


def _describe_prior(distribution: Any, shape: tuple[int, ...], parents: frozenset[str]) -> list[str]:
    """Return each element's prior as text, which ``--prior`` can parse only if it is the exact prior."""
    base, size = unwrap_distribution(distribution), math.prod(shape)
    if is_improper(distribution):
        return ["improper flat"] * size
    limits = {}
    if type(base).__name__.endswith("TruncatedDistribution"):
        limits = {f"{name}=": vars(base)[name] for name in ("low", "high") if name in vars(base)}
        base = base.base_dist
    family = type(base).__name__
    names = [name for name in inspect.signature(type(base)).parameters if name != "validate_args"]
    prefixes, values = [*[""] * len(names), *limits], [*map(vars(base).get, names), *limits.values()]
    is_numeric = all(isinstance(value, int | float | np.ndarray | np.number | jax.Array) for value in values)
    if parents:
        return [f"{family} given {', '.join(sorted(map(_create_label, parents))[:4])}"] * size
    if base.event_shape or not is_numeric or _list_tracers(values):
        return [f"{family} of the model"] * size
    columns = [np.broadcast_to(np.asarray(value, float), shape).ravel().tolist() for value in values]
    return [
        f"{family}({', '.join(p + repr(x).removesuffix('.0') for p, x in zip(prefixes, row, strict=True))})"
        for row in zip(*columns, strict=True)
    ]
