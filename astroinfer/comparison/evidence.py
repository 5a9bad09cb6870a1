"""Evidence estimates by two independent methods: bridge sampling and tempered SMC."""

from dataclasses import replace

import numpy as np

from astroinfer.comparison.fitted_model import FittedModel
from astroinfer.errors import InputError, create_unknown_name_error
from astroinfer.inference.evidence import estimate_bridge_evidence
from astroinfer.inference.hierarchical.selection_normaliser import get_log_likelihood_error
from astroinfer.inference.importance.bridge_sampling import Evidence
from astroinfer.inference.smc import tempered
from astroinfer.runs.run import Run

METHODS = ("bridge", "smc")
_REPEAT_COUNT, _PARTICLE_COUNT = 12, 2048
_MAX_SCATTER = 1.0


def attach_evidence(fitted: FittedModel, rng: np.random.Generator, method: str = "bridge") -> Run:
    """Return the run with `log_evidence` set.

    Parameters
    ----------
    fitted
        The run and its model.
    rng
        Random number generator.
    method
        One of `METHODS`.
    """
    if method not in METHODS:
        raise create_unknown_name_error("method", method, METHODS)
    if method == "bridge" and fitted.run.log_evidence and fitted.run.sampler not in fitted.registry.samplers:
        return fitted.run  # the model's kernel covers more of the posterior than Gaussian proposals
    evidence = (estimate_run_evidence if method == "bridge" else estimate_smc_evidence)(fitted, rng)
    return replace(
        fitted.run, log_evidence=evidence._asdict(), details={**fitted.run.details, "evidence": method}
    )


def estimate_run_evidence(fitted: FittedModel, rng: np.random.Generator) -> Evidence:
    """Estimate the evidence of the stored run `fitted` by bridge sampling."""
    run = fitted.run
    return estimate_bridge_evidence(
        fitted.posterior, fitted.modes, fitted.mode_points, run.stats["mode"], run.details, rng
    )


def estimate_smc_evidence(fitted: FittedModel, rng: np.random.Generator) -> Evidence:
    """Estimate the evidence by tempered SMC from the prior, independently of the run's draws.

    Parameters
    ----------
    fitted
        The run and its model.
    rng
        Random number generator.

    Returns
    -------
    Evidence
        ln Z and its standard error over independent repeats.
    """
    posterior = fitted.posterior
    if len(posterior.likelihood) > tempered.MAX_ROWS:
        raise InputError(f"SMC takes at most {tempered.MAX_ROWS:,} rows. Use --method bridge.")
    values = np.zeros(0)
    for generator in rng.spawn(_REPEAT_COUNT):
        values = np.append(values, tempered.estimate_log_evidence(posterior, generator, _PARTICLE_COUNT))
        if not np.ptp(values) < 6 * _MAX_SCATTER:
            break
    value = np.logaddexp.reduce(values) - np.log(len(values))
    # Repeats that all miss a narrow mode agree with each other, but are below the bridge estimate.
    bridge_evidence = estimate_run_evidence(fitted, rng)
    error = float(np.exp(values - value).std(ddof=1) / np.sqrt(len(values)))
    if not values.std() < _MAX_SCATTER or value < bridge_evidence.value - 0.1 - 6 * np.hypot(
        error, bridge_evidence.error
    ):
        raise InputError(
            f"SMC did not find this posterior: {len(values)} repeats gave ln Z from {values.min():.1f} to "
            f"{values.max():.1f}, and the run's modes give {bridge_evidence.value:.1f}. Use --method bridge."
        )
    return Evidence(float(value), float(np.hypot(error, get_log_likelihood_error(fitted.run.details))))
