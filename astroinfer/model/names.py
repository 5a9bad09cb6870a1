"""Parameter names: ``slope``, or ``period[0]`` for an element of a vector."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np


def split_name(name: str) -> tuple[str, str | None]:
    """Split ``offset[HET/HRS]`` into ``("offset", "HET/HRS")``, and ``slope`` into ``("slope", None)``."""
    base, bracket, index = name.partition("[")
    return base, index[:-1] if bracket else None


def is_parameter_name(prior: Any) -> bool:
    """Return whether `prior` is text in the form of a parameter's name, and so a tie to that parameter."""
    pattern = r"(?!(?:pi|inf|nan)$)[^\W\d]\w*(?:\[.*\])?"
    return isinstance(prior, str) and re.fullmatch(pattern, prior.strip()) is not None


def by_base(values: Mapping[str, Any], stack: Callable[[list[Any]], Any]) -> dict[str, Any]:
    """Stack the elements of each vector parameter under its base name, as the likelihood takes them.

    Parameters
    ----------
    values
        Values by full name, such as ``period[0]``.
    stack
        Combines a list of elements, for example `numpy.array`.

    Returns
    -------
    dict
        Values by base name.
    """
    groups: dict[str, list[Any]] = {}
    for name, value in values.items():
        groups.setdefault(split_name(name)[0], []).append(value)
    return {base: group[0] if base in values else stack(group) for base, group in groups.items()}


def get_prior_override(priors: Mapping[str, Any], name: str) -> Any:
    """Return the entry of `priors` for `name`, or else for its base name; None if there is neither."""
    return priors.get(name, priors.get(split_name(name)[0]))


def format_named_values(values: Mapping[str, Any]) -> str:
    """Format `values` as ``name = value`` pairs for a message, truncating arrays to four elements."""

    def format_value(value: Any) -> str:
        numbers = [f"{element:.6g}" for element in np.ravel(value)]
        return (
            numbers[0] if len(numbers) == 1 else f"[{', '.join(numbers[:4])}{', ...' * (len(numbers) > 4)}]"
        )

    return ", ".join(f"{name} = {format_value(value)}" for name, value in values.items())
