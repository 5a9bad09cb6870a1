"""The likelihood, specified as the distribution of the observations."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from astroinfer.model.hierarchical.selection import Integral
from astroinfer.model.parameters import Parameter
from astroinfer.runtime.compilation import IF_POSSIBLE, bucket, pad

Params = Mapping[str, Any]
Data = Mapping[str, Any]


@dataclass(frozen=True)
class Likelihood:
    """Independent rows of data, each drawn from a distribution that depends on the parameters.

    Attributes
    ----------
    outcome
        A pure JAX function of the parameters and the data (`rows` and `constants` in one dict), giving a
        NumPyro distribution over all the rows. Fits, simulations and plans all use it.
    observed
        The key in `rows` of the measurement that `outcome` describes.
    rows
        Numeric arrays with one row per observation.
    constants
        Other numbers. They are passed as arguments, so other data reuse the compiled program.
    portable
        Declares that `outcome` and the model's charts depend only on their arguments and on the source of
        their own package. The traced program is then cached on disk, which halves the start-up time.
    traceable
        False where the model is plain NumPy behind a callback, which only gradient-free methods take.
    owner, labels
        If several data rows are grouped into one row here: each data row's group index, and the group
        names.
    doubt
        If not empty, the reason why the terms are unreliable. No conclusion may then be drawn from them.
    has_unverified_peaks
        Whether `doubt` concerns peaks of the true values, which samplers of those values may also miss.
    inexact
        Why the terms are, on purpose, not the density of what the model's simulator draws, as when they
        are tempered. ``plugins check`` then says so, and tests only that the truth is recovered.
    weights
        Multiply the rows' terms, for cross-validation and tempering. By default they are 1.
    explain
        Takes parameters at which the likelihood is NaN and the failing row, and returns a diagnosis.
    integral
        How the selection's integral is computed. `hierarchy` sets it; a `Normalised` outcome needs it.
    total
        With a selection: the name of a derived parameter for the density's normalisation. The row count is
        then modelled as Poisson instead of being conditioned on.
    coordinates
        Resolved parameters that `outcome` takes instead of the model's. Only the core's samplers then use
        the likelihood, even if the model's kernel is exclusive, and ``astroinfer_results`` converts their
        draws. Checks, comparisons and plans treat the model as having no likelihood.
    sequence
        For `Correlated` noise with a finite state: the key in `rows` that orders them. The distribution then
        has ``compute_final_state(observed)``, giving a vector, and ``forecast(state, is_joint)``, which
        returns its rows' conditional mean, and their covariance or variance. Plans of later rows use these.
    build_posterior
        Takes the resolved parameters and this likelihood, and returns a subclass of `Posterior`.
    is_self_contained
        Whether `outcome` comes from a user's file that reads nothing else, so that its traces may be stored.
    tolerates_nan
        Whether a NaN counts as a density of zero, as in a search far from the posterior.
    """

    outcome: Callable[[Params, Data], Any]
    observed: str
    rows: Mapping[str, np.ndarray]
    constants: Mapping[str, Any] = field(default_factory=dict)
    portable: bool = False
    traceable: bool = True
    owner: np.ndarray | None = None
    labels: np.ndarray | None = None
    doubt: str = ""
    weights: np.ndarray | None = None
    explain: Callable[[Params, Data], str] | None = None
    integral: Integral | None = None
    total: str = ""
    inexact: str = ""
    has_unverified_peaks: bool = False
    coordinates: Sequence[Parameter] = ()
    sequence: str = ""
    build_posterior: Callable[..., Any] | None = None
    tolerates_nan: bool = False
    is_self_contained: bool = False

    @property
    def portability(self) -> bool | str:
        """The argument `portable` of `compiled`, for programs that contain `outcome`."""
        return self.portable or (self.is_self_contained and self.traceable and IF_POSSIBLE)

    @property
    def levels(self) -> Any:
        """The `Levels` of a hierarchy, or None."""
        return getattr(self.outcome, "levels", None)

    @property
    def survey_integral(self) -> Integral | None:
        """`integral`, if the objects share it as in a survey, and are not those of a hierarchy."""
        return None if self.levels else self.integral

    @property
    def cost(self) -> int:
        """The approximate number of density evaluations in one evaluation of the likelihood."""
        width = getattr(self.outcome, "width", None)
        return len(self) * (width({**self.rows, **self.constants}) if width else 1)

    def __len__(self) -> int:
        return len(self.rows[self.observed])

    def padded(self) -> dict[str, np.ndarray]:
        """Pad the rows to a standard length, so that compiled programs can be reused.

        Returns
        -------
        dict
            The padded rows, the constants, and ``weight``, which is 0 for the padding.
        """
        length = bucket(len(self))
        rows = {name: pad(np.asarray(column), length) for name, column in self.rows.items()}
        constants = {name: np.asarray(value) for name, value in self.constants.items()}
        weight = np.zeros(length)
        weight[: len(self)] = 1 if self.weights is None else self.weights
        return rows | constants | {"weight": weight}
