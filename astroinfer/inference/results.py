"""The result of fitting one model, before it becomes a run."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from astroinfer.model.posterior import Posterior
from astroinfer.runs.diagnostics import ConvergenceDiagnostics
from astroinfer.runs.objects import Objects
from astroinfer.runs.run import Average


@dataclass(frozen=True)
class InferenceResult:
    """A completed fit, from which the pipeline builds a `Run`.

    Attributes
    ----------
    sampler
        The name of the algorithm.
    draws
        The posterior draws by parameter name, each of shape (chains, draws).
    diagnostics
        ESS and R-hat by parameter name.
    stats
        Per-draw statistics, shape (chains, draws). ``mode``, the index of each draw's mode, is required.
    failure_reason
        Why the fit did not converge, and what to try. Empty if it converged.
    notes, details, objects, log_evidence, average, pixels
        As in `Run`.
    selected_options
        Options that the fit selected, such as the most probable number of planets. `draws` and
        `log_evidence` are those of the model with these options, and later commands rebuild that model.
    posterior, points
        The density that was sampled, and the draws' coordinates in it, shape (chains, draws, d); None for
        a kernel that works in coordinates of its own.
    """

    sampler: str
    draws: Mapping[str, np.ndarray]
    diagnostics: Mapping[str, ConvergenceDiagnostics]
    stats: Mapping[str, np.ndarray]
    failure_reason: str = ""
    notes: tuple[str, ...] = ()
    details: Mapping[str, Any] = field(default_factory=dict)
    objects: Objects | None = None
    log_evidence: Mapping[str, float] | None = None
    selected_options: Mapping[str, Any] = field(default_factory=dict)
    average: Average | None = None
    posterior: Posterior | None = None
    points: np.ndarray | None = None
    pixels: Objects | None = None
