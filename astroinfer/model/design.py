"""The records that a plugin's design hook returns to describe candidate observations."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from astroinfer.model.likelihood import Data, Likelihood, Params
from astroinfer.tables.roles import Dataset, Role

VectorMoments = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray, np.ndarray]]


@dataclass(frozen=True)
class Offer:
    """Candidate observations in the model's representation.

    Attributes
    ----------
    rows
        Numeric arrays with one row per candidate, in the form that the outcome takes.
    filled
        Columns absent from the user's table, with the model's default values. Plans display them.
    constants
        Overrides of the likelihood's constants, such as the past data that correlated noise depends on.
    cost
        Each candidate's cost, in any one unit. Plans rank by gain over cost.
    local
        Draws of parameters that belong to each candidate's own object, shape (candidates, draws) with as
        many draws as the run has. The outcome gets each as a vector over its rows.
    shared_noise
        Takes a candidate's index and gives the covariance of its noise with every other's, from correlated
        noise or an uncalibrated instrument. The outcome's own variance includes it. Schedules use it.
    clashes
        Takes a candidate's index and returns which others are incompatible with it, such as overlapping
        fields.
    vector_moments
        For a vector outcome: takes indices of the draws, and gives the means, shape (candidates, components,
        indices), and the standard deviations of each component's own noise and of its response to one noise
        variable that all share, shape (candidates, components). Schedules then need no refits.
    outcome
        Replaces `Design.outcome`, where the distribution depends on the table of candidates as a whole.
    """

    rows: Mapping[str, np.ndarray]
    filled: Mapping[str, np.ndarray] = field(default_factory=dict)
    constants: Mapping[str, Any] = field(default_factory=dict)
    cost: np.ndarray | None = None
    local: Mapping[str, np.ndarray] = field(default_factory=dict)
    shared_noise: Callable[[int], np.ndarray] | None = None
    notes: Sequence[str] = ()
    clashes: Callable[[int], np.ndarray] | None = None
    vector_moments: VectorMoments | None = None
    outcome: Callable[[Params, Data], Any] | None = None


@dataclass(frozen=True)
class Design:
    """The specification of a model's candidate observations.

    Attributes
    ----------
    roles
        The columns of a table of candidates.
    offer
        Takes such a table and the `Run`'s draws by name, and gives the `Offer`.
    axis
        The role that ``--start``, ``--end`` and ``--step`` sweep. If its kind is ``time``, plans get dates
        and visibility.
    outcome
        The distribution of each candidate's outcome (a number, a count or a vector) given the parameters
        and the data so far. By default it is the likelihood's own.
    absorb
        For campaigns: takes the likelihood, one candidate's `Offer.rows` and its outcome, and returns the
        likelihood with that observation. By default the row is appended.
    target
        The object's right ascension and declination in degrees. `position` parses an option for it.
    menu
        The default table of candidates.
    aimed
        Takes the names of a plan's target parameters, and returns an `offer` function specialised to them.
    bind_run
        Takes the `Run`, and returns the design that replaces this one: for candidates that need more of the
        run than its draws, such as its map.
    refits
        Whether a schedule may refit the model to simulated outcomes. If false, each gain is scaled by a
        Gaussian approximation.
    """

    roles: tuple[Role, ...]
    offer: Callable[[Dataset, Mapping[str, np.ndarray]], Offer]
    axis: str = ""
    outcome: Callable[[Params, Data], Any] | None = None
    absorb: Callable[[Likelihood, Mapping[str, np.ndarray], np.ndarray], Likelihood] | None = None
    target: Sequence[float] | None = None
    menu: Dataset | None = None
    aimed: Callable[[Sequence[str]], Callable[[Dataset, Mapping[str, np.ndarray]], Offer]] | None = None
    refits: bool = True
    bind_run: Callable[[Any], Design] | None = None

    @staticmethod
    def position(given: Any) -> list[float]:
        """Parse a right ascension and declination (ICRS) into degrees.

        Parameters
        ----------
        given
            Text or a pair, in degrees or in sexagesimal hours and degrees; a pair of angles; or a
            `SkyCoord`.

        Returns
        -------
        list of float
            Right ascension and declination in degrees.
        """
        if hasattr(given, "icrs"):
            given = [given.icrs.ra, given.icrs.dec]
        if isinstance(given, list | tuple | np.ndarray):
            fields = list(given)
        elif "," in (text := str(given)):
            fields = text.split(",")
        else:
            words = text.split()
            half = len(words) // 2
            fields = [] if len(words) % 2 else [" ".join(words[:half]), " ".join(words[half:])]
        with suppress(ValueError, TypeError, Warning):
            ra_field, dec_field = fields
            ra, dec = _parse_angle(ra_field, "hourangle"), _parse_angle(dec_field, "deg")
            if 0 <= ra < 360 and abs(dec) <= 90:
                return [ra, dec]
        raise ValueError(
            "RA,DEC in degrees, such as 355.46,-5.99, or sexagesimal, such as 23:41:51.5,-05:59:09"
        )


def _parse_angle(value: Any, sexagesimal_unit: str) -> float:
    """Return an angle in degrees. A plain number is in degrees, and unmarked fields in `sexagesimal_unit`."""
    if not hasattr(value, "unit"):
        value = str(value).replace("−", "-").strip().lower()
        with suppress(ValueError):
            return float(value)
    from astropy.coordinates import Angle

    with warnings.catch_warnings(action="error"):  # astropy only warns of 60 minutes or seconds
        return float(Angle(value, unit=sexagesimal_unit if isinstance(value, str) else "deg").degree)
