"""The result of a fit."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from astroinfer.model.names import is_parameter_name, split_name
from astroinfer.runs.diagnostics import unwrap
from astroinfer.runs.model_check import NOT_RECORDED, ModelCheck
from astroinfer.runs.objects import Objects
from astroinfer.runs.summary import Summary, statistics
from astroinfer.tables.roles import Dataset


@dataclass(frozen=True)
class ParameterMetadata:
    """The unit, label, prior and diagnostics of one parameter. The run file stores these field names.

    Attributes
    ----------
    prior
        The resolved prior as text, the name of the parameter that this one is tied to, the value of a
        fixed parameter, or None for a derived one.
    """

    unit: str = ""
    label: str = ""
    circular: bool = False
    prior: str | float | None = None
    ess_bulk: float | None = None
    ess_tail: float | None = None
    r_hat: float | None = None

    @property
    def is_free(self) -> bool:
        """Whether the parameter was sampled: it is neither fixed, tied nor derived."""
        return isinstance(self.prior, str) and not is_parameter_name(self.prior)


@dataclass(frozen=True, eq=False)
class Average:
    """Model-averaged draws of several nested models, in proportion to their probabilities, for planning.

    Attributes
    ----------
    options
        The options of the largest model, whose parameters every draw has.
    draws
        The draws by full parameter name, each of shape (chains, draws).
    """

    options: Mapping[str, Any]
    draws: Mapping[str, np.ndarray]


@dataclass(frozen=True, repr=False, eq=False)
class Run:
    """The result of a fit, with everything needed to summarise it, reproduce it and plan from it.

    Attributes
    ----------
    posterior
        Equally weighted draws of each parameter, shape (chains, draws), by full name.
    stats
        The sampler's statistics of each draw, shape (chains, draws). ``mode`` indexes separate modes from 0,
        in order of decreasing weight.
    doubt
        Why the run is not converged, and what to try. Empty if it is.
    objects
        The per-object results of a hierarchical model.
    pixels
        The sightlines of a 3D map, with their draws. `SkyMap.read` takes them.
    sha256
        The hash of the user's model file; empty for a registered model.
    given
        The user's request, as arguments of `astroinfer.fit`, from which a report builds its command.
    model, options
        The model's name, and the value of each of its options.
    data
        The validated data, in the model's units.
    quantities
        The unit, label, prior and diagnostics of each parameter.
    sampler, seed, ess
        The method that ran, its random seed, and the target effective sample size.
    log_evidence
        ``value`` and ``error`` of ln Z, or None.
    details
        Further results of the model and the method.
    average
        Model-averaged draws, if the fit compared several models.
    model_check
        Whether the model describes the data, and if not, the likely causes.
    """

    model: str
    data: Dataset
    options: Mapping[str, Any]
    quantities: Mapping[str, ParameterMetadata]
    posterior: Mapping[str, np.ndarray]
    stats: Mapping[str, np.ndarray]
    sampler: str
    seed: int
    ess: int
    doubt: str = ""
    log_evidence: Mapping[str, float] | None = None
    details: Mapping[str, Any] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    conventions: tuple[str, ...] = ()
    versions: Mapping[str, str] = field(default_factory=dict)
    path: Path | None = None
    objects: Objects | None = None
    sha256: str = ""
    average: Average | None = None
    given: Mapping[str, Any] = field(default_factory=dict)
    model_check: ModelCheck = NOT_RECORDED
    pixels: Objects | None = None

    @property
    def point(self) -> bool:
        """Whether the run is a point estimate, which has no uncertainty."""
        return self.stats["mode"].size == 1

    @property
    def converged(self) -> bool:
        """Whether the run passed its convergence checks. If not, `doubt` gives the reason."""
        return not self.doubt

    @property
    def priors(self) -> dict[str, str | float]:
        """Every resolved prior, in the form that `fit` takes."""
        return {
            name: metadata.prior for name, metadata in self.quantities.items() if metadata.prior is not None
        }

    @property
    def draws(self) -> dict[str, np.ndarray]:
        """Equally weighted draws of all modes, by parameter, each of shape (chains * draws,)."""
        return {name: values.ravel() for name, values in self.posterior.items()}

    def averaged(self) -> Run:
        """Return a run whose posterior is the model `average`; or this run, if it has none."""
        if not self.average:
            return self
        draws = self.average.draws
        metadata_by_base = {
            split_name(name)[0]: replace(metadata, prior=None) for name, metadata in self.quantities.items()
        }
        return replace(
            self,
            posterior=draws,
            stats={"mode": np.zeros(next(iter(draws.values())).shape, dtype=int)},
            quantities={
                name: self.quantities.get(name)
                or metadata_by_base.get(split_name(name)[0], ParameterMetadata())
                for name in draws
            },
            details={**self.details, "settled": self.average.options},
        )

    @property
    def likeliest(self) -> int:
        """The index in `mode_draws` of the highest-density draw; without densities, of the most central."""
        if "lp" in self.stats:
            return int(self.stats["lp"][self.stats["mode"] == 0].argmax())
        varying_draws = (x for x in self.mode_draws().values() if np.ptp(x) > 0)
        return int(np.argmin(sum(((x - np.median(x)) / x.std()) ** 2 for x in varying_draws)))

    def mode_draws(self, mode: int = 0) -> dict[str, np.ndarray]:
        """Return the draws of one mode, with angles unwrapped around their circular mean.

        Parameters
        ----------
        mode
            The mode's index, in order of decreasing weight.

        Returns
        -------
        dict of ndarray
            By parameter, each of shape (draws in the mode,).
        """
        in_mode = self.stats["mode"] == mode
        return {
            name: unwrap(values[in_mode]) if self.quantities[name].circular else values[in_mode]
            for name, values in self.posterior.items()
        }

    def summary(self) -> Summary:
        """Return a `Summary` of the highest-weight mode, with the convergence status and notes."""
        parameters = {}
        for name, values in self.mode_draws().items():
            metadata = self.quantities[name]
            diagnostics = {
                "ess_bulk": metadata.ess_bulk,
                "ess_tail": metadata.ess_tail,
                "r_hat": metadata.r_hat,
            }
            summarised_values = np.array([metadata.prior]) if isinstance(metadata.prior, float) else values
            row = statistics(summarised_values)
            if self.point:
                row = dict.fromkeys(row) | {"mean": row["mean"], "median": row["median"]}
            # A model's prior that is not a named distribution has a text description.
            prior = self.details.get("priors", {}).get(name) if metadata.prior is None else metadata.prior
            parameters[name] = row | diagnostics | {"unit": metadata.unit, "prior": prior}
        return Summary(
            model=self.model,
            n_data=len(self.data),
            converged=self.converged,
            seed=self.seed,
            sampler=self.sampler,
            parameters=parameters,
            log_evidence=self.log_evidence,
            details=self.details,
            notes=[
                note
                for note in (*self.model_check.failures, self.doubt, *self.data.notes, *self.notes)
                if note
            ],
            conventions=list(self.conventions),
            options=self.options,
            time_system=self.data.time_system or None,
            time_offset=self.data.time_offset,
            run=str(self.path) if self.path else None,
            model_check=self.model_check,
        )

    def __repr__(self) -> str:
        return repr(self.summary())
