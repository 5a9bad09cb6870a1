"""The declaration of a hierarchical model, p(θ) ∏ p(x_i | θ) p(y_i | x_i)."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from astroinfer.model.hierarchical.selection import Selection
from astroinfer.model.likelihood import Data, Params


@dataclass(frozen=True)
class Levels:
    """The distributions of a hierarchical model.

    Each function describes one object, whose columns and the likelihood's constants are in `row`. It
    returns a NumPyro distribution, or a list of independent ones with one per component.

    Attributes
    ----------
    observed
        The measured columns. Several are stacked along a last axis. NaN marks a missing value.
    true
        The names of the true value's components. With one, `x` is a number, and otherwise a vector.
    population
        ``(params, row)`` to p(x | θ).
    measurement
        ``(x, params, row)`` to p(y | x).
    marginal
        Optional: ``(params, row)`` to p(y | θ), before selection. A model with no true values has only
        this.
    conditional
        Optional: ``(params, row)`` to p(x | θ, y), for exact draws.
    classes
        Optional: ``(params, row)`` to probabilities by name, such as that of being an outlier. They are
        averaged over the posterior for the table of objects.
    units, bounds
        Of each true value. Bounds are needed only where the population does not give its support.
    exact_gradient
        Whether the gradient follows the quadrature's nodes as they move with the parameters. Otherwise it
        is cheaper, and differs from the computed density's derivative by about the rule's error.
    selection
        Optional: the selection function.
    """

    observed: tuple[str, ...]
    true: tuple[str, ...] = ()
    population: Callable[[Params, Data], Any] | None = None
    measurement: Callable[[Any, Params, Data], Any] | None = None
    marginal: Callable[[Params, Data], Any] | None = None
    conditional: Callable[[Params, Data], Any] | None = None
    selection: Selection | None = None
    classes: Callable[[Params, Data], Any] | None = None
    units: tuple[str, ...] = ()
    bounds: tuple[tuple[float, ...], ...] = ()
    exact_gradient: bool = False

    @property
    def key(self) -> str:
        """The key of the measurement in the likelihood's rows."""
        return ",".join(self.observed)

    @property
    def cut(self) -> Selection | None:
        """The selection, if it acts on the true values."""
        return self.selection if self.selection and self.selection.kind == "true" else None
