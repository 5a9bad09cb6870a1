"""Priors that involve several parameters: ties, and joint normal distributions."""

import ast
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np

from astroinfer.errors import InputError
from astroinfer.model.names import is_parameter_name
from astroinfer.model.priors import Prior, evaluate_number, parse_prior

_JOINT_FAMILY = "MultivariateNormal"
_JOINT_START = re.compile(rf"\s*{_JOINT_FAMILY}\s*\((\s*[\[(]|.*=\s*\[)")  # not a NumPyro site's description
_JOINT_ARGUMENTS = ("loc", "covariance_matrix", "names")
_MIN_MASS = 1e-3  # within the bounds; rejection sampling and the normaliser both need it
_MAX_REJECTION_BATCHES = 200


@dataclass(frozen=True)
class Tie:
    """The prior of a parameter that always equals the free parameter `source`."""

    source: str

    def __str__(self) -> str:
        return self.source


@dataclass(frozen=True)
class JointPrior:
    """A multivariate normal distribution of n parameters, truncated to their bounds and renormalised.

    Each member also has an ordinary `Prior`, its truncated marginal, which sets its transform and proposals.
    `compute_log_coupling` converts the product of those into the joint density.

    Attributes
    ----------
    names, loc, covariance
        The members' full names, their n means, and n rows of n covariances, in the members' units.
    bounds
        The lower and upper limit of each member; empty until `within` is called.
    """

    names: tuple[str, ...]
    loc: tuple[float, ...]
    covariance: tuple[tuple[float, ...], ...]
    bounds: tuple[tuple[float, float], ...] = ()

    def __str__(self) -> str:
        covariance = [list(row) for row in self.covariance]
        return f"{_JOINT_FAMILY}({list(self.loc)}, {covariance}, names={list(self.names)})"

    def within(self, bounds: Sequence[tuple[float, float]]) -> JointPrior:
        """Truncate to `bounds`, one pair for each member; raise `InputError` if little mass is left."""
        truncated = replace(self, bounds=tuple((float(low), float(high)) for low, high in bounds))
        if not _compute_mass(truncated) > _MIN_MASS:
            raise InputError(f"under {_MIN_MASS:.1%} of its probability lies within the parameters' ranges")
        return truncated

    def get_marginal(self, name: str) -> Prior:
        """Return the normal marginal distribution of the member `name`, truncated to its own bounds."""
        index = self.names.index(name)
        prior = parse_prior(f"Normal({self.loc[index]!r}, {self.covariance[index][index] ** 0.5!r})")
        assert isinstance(prior, Prior)
        return prior.within(*self.bounds[index]) if self.bounds else prior.within(-np.inf, np.inf)

    def shift_member(self, name: str, shift: float) -> JointPrior:
        """Return a copy in which `shift` is added to the mean of the member `name`."""
        means = (x + shift * (member == name) for member, x in zip(self.names, self.loc, strict=True))
        return replace(self, loc=tuple(means))

    def pack_numbers(self) -> dict[str, np.ndarray]:
        """Return the arrays that `compute_log_coupling` takes."""
        scale, correlation = _standardise(self)
        log_masses = np.log([self.get_marginal(name).mass for name in self.names])
        constant = log_masses.sum() - np.log(_compute_mass(self)) - np.linalg.slogdet(correlation)[1] / 2
        excess_precision = np.linalg.inv(correlation) - np.eye(len(scale))
        return {
            "loc": np.array(self.loc),
            "scale": scale,
            "excess_precision": excess_precision,
            "constant": np.array(constant),
        }

    def sample(
        self, rng: np.random.Generator, size: int, fixed_values: Mapping[str, Any] | None = None
    ) -> dict[str, np.ndarray]:
        """Draw from the truncated distribution, by rejection.

        Parameters
        ----------
        rng, size
            The random generator, and the number of draws.
        fixed_values
            Values by full name. The draws are conditional on those of members.

        Returns
        -------
        dict of ndarray
            The draws of each other member, shape (size,).
        """
        fixed_values, (scale, correlation) = fixed_values or {}, _standardise(self)
        loc, is_fixed = np.array(self.loc), np.array([name in fixed_values for name in self.names])
        names, is_free = [name for name in self.names if name not in fixed_values], ~is_fixed
        values = np.array([float(fixed_values[name]) for name in self.names if name in fixed_values])
        cross = correlation[np.ix_(is_fixed, is_free)]
        regression = np.linalg.solve(correlation[np.ix_(is_fixed, is_fixed)], cross).T
        mean = regression @ ((values - loc[is_fixed]) / scale[is_fixed])
        factor = np.linalg.cholesky(correlation[np.ix_(is_free, is_free)] - regression @ cross)
        (low, high), accepted = np.array(self.bounds)[is_free].T, np.zeros((0, len(names)))
        for _ in range(_MAX_REJECTION_BATCHES):
            scores = mean + rng.normal(size=(max(8 * size, 1024), len(names))) @ factor.T
            x = loc[is_free] + scale[is_free] * scores
            if len(accepted := np.vstack([accepted, x[((x > low) & (x < high)).all(axis=1)]])) >= size:
                return dict(zip(names, accepted[:size].T, strict=True))
        raise InputError(f"Too few draws of the joint prior of {', '.join(self.names)} lie in their ranges.")


def compute_log_coupling(numbers: Mapping[str, Any], x: Any) -> Any:
    """Compute the log of a joint prior's density over the product of its members' priors, in NumPy or JAX.

    Parameters
    ----------
    numbers
        The output of `JointPrior.pack_numbers`.
    x
        The members' values, shape (..., n).

    Returns
    -------
    array
        Shape (...).
    """
    scores = (x - numbers["loc"]) / numbers["scale"]
    return numbers["constant"] - ((scores @ numbers["excess_precision"]) * scores).sum(axis=-1) / 2


def parse_dependent_prior(specification: Any, names: Sequence[str] = ()) -> Tie | JointPrior | None:
    """Parse a tie or a joint prior.

    Parameters
    ----------
    specification
        A parameter's name, or a ``MultivariateNormal`` as text or as a NumPyro distribution.
    names
        The members of a joint prior that does not list them itself.

    Returns
    -------
    Tie, JointPrior or None
        None if `specification` is a prior of one parameter.
    """
    if isinstance(specification, Tie | JointPrior):
        return specification
    if is_parameter_name(specification):
        return Tie(specification.strip())
    if type(specification).__name__ == _JOINT_FAMILY:
        prior = _create_joint_prior(specification.loc, specification.covariance_matrix, names)
        if (np.spacing(np.abs(np.asarray(specification.loc))) > 0.01 * _standardise(prior)[0]).any():
            raise InputError(
                f"The means of the joint prior of {', '.join(names)} are {specification.loc.dtype}, which is "
                "too coarse "
                f"for their widths. Give the prior as text, f'{_JOINT_FAMILY}({{mean.tolist()}}, "
                "{covariance.tolist()})', or call numpyro.enable_x64() first."
            )
        return prior
    if not (isinstance(specification, str) and _JOINT_START.match(specification)):
        return None
    try:
        call = ast.parse(specification.strip().replace("−", "-"), mode="eval").body
        if not (isinstance(call, ast.Call) and getattr(call.func, "id", "") == _JOINT_FAMILY):
            raise ValueError(specification)
        nodes = dict(zip(_JOINT_ARGUMENTS[: len(call.args)], call.args, strict=True))
        nodes |= {str(keyword.arg): keyword.value for keyword in call.keywords}
        arguments: dict[str, Any] = {"names": list(names)} | {
            name: _evaluate_literal(node) for name, node in nodes.items()
        }
        if arguments.keys() != set(_JOINT_ARGUMENTS) or not isinstance(arguments["names"], list):
            raise ValueError(specification)
    except SyntaxError, ValueError, ArithmeticError, RecursionError, MemoryError:
        raise InputError(
            f"Write a joint prior as a,b={_JOINT_FAMILY}([0, 0], [[1, 0.5], [0.5, 1]]), with the means and "
            "then the covariance matrix."
        ) from None
    return _create_joint_prior(**arguments)


def expand_joint_priors(priors: Mapping[Any, Any]) -> dict[str, Any]:
    """Replace each joint prior by one entry for each member, whose text lists all the members.

    Parameters
    ----------
    priors
        Overrides by name. A joint prior's key may be a tuple of names, or names separated by commas.

    Returns
    -------
    dict
        Overrides by single name.
    """
    expanded: dict[str, Any] = {}
    for key, specification in priors.items():
        parts = key if isinstance(key, tuple) else re.split(r",(?![^\[]*\])", str(key))
        names = [str(part).strip() for part in parts]
        entries = {key: specification}
        if isinstance(prior := parse_dependent_prior(specification, names), JointPrior):
            entries = dict.fromkeys(prior.names, str(prior))
            if not set(names) <= set(prior.names):
                raise InputError(
                    f"The prior of {', '.join(names)} is one of {', '.join(prior.names)}. Rename it."
                )
        elif not isinstance(key, str) or len(names) > 1:
            raise InputError(f"The key {key} takes a joint prior, which must be a {_JOINT_FAMILY}.")
        for name, entry in entries.items():
            if name in expanded and expanded[name] != entry:
                raise InputError(
                    f"{name} has both a joint prior and another prior. Keep one; to replace a joint prior, "
                    "give each of its parameters a new prior."
                )
            expanded[name] = entry
    return expanded


def format_prior(specification: Any) -> str:
    """Return the canonical text of any prior specification."""
    return str(parse_dependent_prior(specification) or parse_prior(specification))


def _evaluate_literal(node: ast.expr) -> Any:
    """Evaluate a number, a string, or nested lists of them."""
    if isinstance(node, ast.List | ast.Tuple):
        return [_evaluate_literal(element) for element in node.elts]
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        return node.value
    return evaluate_number(node)


def _create_joint_prior(loc: Any, covariance_matrix: Any, names: Sequence[str]) -> JointPrior:
    """Validate the arguments of a joint prior."""
    names, count = tuple(map(str, names)), len(names)
    prefix = f"The joint prior of {', '.join(names)}"
    if count < 2 or len(set(names)) < count:
        raise InputError(f"{prefix} needs two or more different parameters, as in ('a', 'b') or a,b.")
    try:
        loc, covariance = np.asarray(loc, dtype=float), np.asarray(covariance_matrix, dtype=float)
        if loc.shape != (count,) or covariance.shape != (count, count):
            raise ValueError(names)
    except ValueError:
        raise InputError(
            f"{prefix} needs {count} means, and a {count} by {count} covariance matrix."
        ) from None
    prior = JointPrior(
        names, tuple(loc.tolist()), tuple(map(tuple, ((covariance + covariance.T) / 2).tolist()))
    )
    if np.isfinite(loc).all() and np.isfinite(covariance).all() and (np.diag(covariance) > 0).all():
        scale, correlation = _standardise(prior)
        is_symmetric = np.allclose(covariance / np.outer(scale, scale), correlation, rtol=0, atol=1e-6)
        if is_symmetric and np.linalg.eigvalsh(correlation)[0] > 1e-9:
            return prior
    raise InputError(f"{prefix} needs finite means, and a symmetric, positive definite covariance matrix.")


def _standardise(prior: JointPrior) -> tuple[np.ndarray, np.ndarray]:
    """Return the standard deviations and the correlation matrix."""
    scale = np.sqrt(np.diag(prior.covariance))
    return scale, np.array(prior.covariance) / np.outer(scale, scale)


@lru_cache(maxsize=64)
def _compute_mass(prior: JointPrior) -> float:
    """Return the probability of the untruncated distribution within the bounds, to about 1e-5."""
    scale, correlation = _standardise(prior)
    low, high = (np.array(prior.bounds).T - prior.loc) / scale
    if not (is_truncated := (low > -8) | (high < 8)).any():
        return 1.0
    from scipy.stats import multivariate_normal

    distribution = multivariate_normal(cov=correlation[np.ix_(is_truncated, is_truncated)], seed=0)
    return float(distribution.cdf(high[is_truncated], lower_limit=low[is_truncated]))
