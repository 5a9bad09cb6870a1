"""Simulation of true parameters, data and the resulting posteriors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from astroinfer.design.forecast import Forecast
from astroinfer.errors import InputError, create_unknown_name_error
from astroinfer.inference.optimize.newton import search_from_prior
from astroinfer.inference.smc.posterior_update import ParticleSet
from astroinfer.model.definition import Structure, real_number
from astroinfer.model.design import Design, Offer
from astroinfer.model.likelihood import Likelihood
from astroinfer.model.names import get_prior_override, split_name
from astroinfer.model.parameters import sample_free_parameters
from astroinfer.model.posterior import Posterior
from astroinfer.model.predictive import simulate_replicates
from astroinfer.runs.diagnostics import unwrap

Draws = dict[str, np.ndarray]


@dataclass(frozen=True)
class SimulationModel:
    """A model and its current data.

    Attributes
    ----------
    size
        Number of particles that represent a posterior.
    """

    posterior: Posterior
    structure: Structure
    size: int = 1024

    @property
    def free(self) -> list[str]:
        """The names of the free parameters."""
        return [parameter.name for parameter in self.posterior.parameters if parameter.free]

    def draw_truth(self, fixed_values: Mapping[str, float], rng: np.random.Generator) -> Draws:
        """Draw true values of all the likelihood's parameters.

        Parameters
        ----------
        fixed_values
            Values by name. Other free parameters are drawn from their priors.
        rng
            Random number generator.

        Returns
        -------
        Draws
            Values by name, each of shape (1,).
        """
        for name in fixed_values:
            if name not in {*self.free, *(split_name(free_name)[0] for free_name in self.free)}:
                raise create_unknown_name_error("free parameter", name, self.free)
        values = {}
        for parameter in (parameter for parameter in self.posterior.parameters if parameter.free):
            value = get_prior_override(fixed_values, parameter.name)
            if value is None:
                continue
            try:
                value = real_number(value)
            except ValueError:
                raise InputError(
                    f"The truth of {parameter.name} is '{value}', but must be a number."
                ) from None
            if not parameter.prior.low <= value <= parameter.prior.high:
                raise InputError(
                    f"The truth of {parameter.name}, {value:g}, is outside its prior, {parameter.prior}."
                )
            values[parameter.name] = np.clip(
                value, *np.nextafter([parameter.prior.low, parameter.prior.high], [np.inf, -np.inf])
            )
        points = self.posterior.coordinates(sample_free_parameters(self.posterior.parameters, rng, 1, values))
        return self.posterior.named(self.posterior.evaluate(points).values)

    def simulate_posterior(self, truth: Draws, rng: np.random.Generator) -> Posterior:
        """Return the posterior given a replicate of the current data, simulated from `truth`.

        Parameters
        ----------
        truth
            True parameter values by name, each of shape (1,).
        rng
            Random number generator.
        """
        likelihood = self.posterior.likelihood
        observed = likelihood.rows[likelihood.observed]
        values = simulate_replicates(self.posterior, truth, rng)[0]
        rows = {
            **likelihood.rows,
            likelihood.observed: np.where(np.isnan(values), observed, values).astype(observed.dtype),
        }
        return replace(self.posterior, likelihood=replace(likelihood, rows=rows))

    def initialise_particles(self, posterior: Posterior, rng: np.random.Generator) -> ParticleSet:
        """Initialise particles from the model's mode search.

        Parameters
        ----------
        posterior
            The posterior density.
        rng
            Random number generator.

        Returns
        -------
        Cloud
            `size` particles of `posterior`.
        """
        search = (self.structure.search or search_from_prior)(posterior, rng)
        if search.failure_reason:
            raise InputError(
                f"The starting data constrain the model too weakly to simulate from: {search.failure_reason}."
            )
        return ParticleSet.from_modes(posterior, search.modes, self.size, rng)

    def derive_reported_draws(self, values: Draws, rng: np.random.Generator) -> Draws:
        """Add the derived parameters, and unwrap circular parameters around their means.

        Parameters
        ----------
        values
            Draws of the likelihood's parameters, by name.
        rng
            Random number generator.

        Returns
        -------
        Draws
            Draws of every parameter that a fit reports.
        """
        values = values | dict(self.structure.derive(values, rng)) if self.structure.derive else values
        return {
            p.name: unwrap(values[p.name]) if p.circular else values[p.name]
            for p in self.posterior.parameters
        }


@dataclass(frozen=True)
class CandidateSimulator:
    """Simulator of a model's candidate observations, which appends their outcomes to the data."""

    design: Design
    offer: Offer

    @property
    def can_append(self) -> bool:
        """Whether outcomes can be added to the likelihood, as plain rows or through `Design.absorb`."""
        differs_from_data = self.design.outcome or self.offer.outcome or self.offer.shared_noise
        return not self.offer.local and bool(self.design.absorb or not differs_from_data)

    def select_rows(self, rows: Sequence[int] | np.ndarray) -> CandidateSimulator:
        """Return the simulator of a subset of the candidates.

        Parameters
        ----------
        rows
            Indices of the candidates.
        """
        selected_columns = {name: column[np.asarray(rows)] for name, column in self.offer.rows.items()}
        return replace(self, offer=replace(self.offer, rows=selected_columns))

    def build_forecast(self, particles: ParticleSet, values: Draws) -> Forecast:
        """Build the candidates' forecast.

        Parameters
        ----------
        particles
            Particles of the current posterior.
        values
            Draws of `particles`, by parameter name.
        """
        return Forecast.from_posterior(
            particles.posterior, self.offer, values, particles.ess, self.design.outcome
        )

    def simulate_observations(
        self, particles: ParticleSet, rows: Sequence[int], truth: Draws, rng: np.random.Generator
    ) -> tuple[ParticleSet, list[np.ndarray]]:
        """Simulate observations and update the posterior.

        Parameters
        ----------
        particles
            Particles of the current posterior.
        rows
            Indices of the candidates.
        truth
            True parameter values by name, each of shape (1,).
        rng
            Random number generator.

        Returns
        -------
        tuple[Cloud, list[numpy.ndarray]]
            The updated particles, and the outcome of each of `rows`.
        """
        # A separate stream makes the noise independent of how many random numbers the moves consumed.
        posterior, outcomes, noise_rng = particles.posterior, [], rng.spawn(1)[0]
        for offer in (self.select_rows([row]).offer for row in rows):
            outcomes.append(
                Forecast.from_posterior(posterior, offer, truth, 1, self.design.outcome).simulate(
                    0, noise_rng
                )[0][0]
            )
            likelihood = (self.design.absorb or _append_row)(posterior.likelihood, offer.rows, outcomes[-1])
            posterior = replace(posterior, likelihood=likelihood)
        return particles.update_posterior(posterior, rng), outcomes


def _append_row(likelihood: Likelihood, rows: Mapping[str, np.ndarray], outcome: np.ndarray) -> Likelihood:
    """Return `likelihood` with one more row: a candidate's `rows`, of length 1, and its `outcome`."""
    new_row = {**rows, likelihood.observed: outcome[None]}
    if missing := likelihood.rows.keys() - new_row.keys():
        raise InputError(
            f"The model's candidates lack {', '.join(sorted(missing))}, so its design needs `absorb`."
        )
    columns = {
        name: np.concatenate([old, new_row[name].astype(old.dtype)]) for name, old in likelihood.rows.items()
    }
    return replace(likelihood, rows=columns)
