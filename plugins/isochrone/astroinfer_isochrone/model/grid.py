"""Stellar models on a grid in [Fe/H], log age and evolutionary phase, and their observables."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np

from astroinfer_isochrone.model import observables, phases
from astroinfer_isochrone.model.bands import BANDS, COLOURS
from astroinfer_isochrone.model.interpolation import build_interpolation_matrix

BUNDLED_GRID_PATH = Path(__file__).parent / "mist.npz"
QUANTISATION_STEPS = {
    "eep": 0.01,
    "log_teff": 1e-4,
    "logg": 1e-3,
    "log_l": 2e-4,
    "log_step": 2e-4,
    "band": 5e-4,
}
MAX_AV = 6.0
"""The largest A_V in MIST's extinction tables, in mag."""
AUXILIARY_COLUMNS = (
    "is_pre_main_sequence",
    "turn_off_mass",
    "teff_scale",
    "mass",
    "mass_step",
    "error_scale",
    "log_teff",
    "logg",
    "log_l",
)
"""The last columns of `Grid.build_table`."""
_SOLAR_BOLOMETRIC = 4.74


def compute_extinction_curvature(av: Any) -> Any:
    """Return the term c of a band's extinction, ``av * (k1 + k2 * c)``, for `av` in mag.

    Extinction is not linear in A_V, because dust reddens the spectrum inside the band.
    """
    return av / (1 + av / 12)


def compute_error_scale(log_teff: np.ndarray) -> np.ndarray:
    """Return the model error relative to the Sun's. In open clusters it increases below 5,000 K."""
    return 1 + 5 / (1 + np.exp(np.minimum((log_teff - 3.625) / 0.03, 50)))


def compute_teff_scale(log_teff: np.ndarray, logg: np.ndarray) -> np.ndarray:
    """Return the error of a model's log Teff relative to the Sun's. It is least for F and G dwarfs."""
    scale = np.interp(log_teff, (3.55, 3.72, 3.83, 4.1), (2.5, 1.0, 1.0, 3.0))
    return np.maximum(scale, np.interp(logg, (3.0, 3.8), (1.75, 1.0)))


def to_fractional_index(nodes: np.ndarray, values: Any) -> np.ndarray:
    """Return the fractional index of `values` in the increasing array `nodes`, clipped to its range."""
    return np.interp(values, nodes, np.arange(len(nodes)))


@dataclass(frozen=True, eq=False)
class Grid:
    """Isochrones at the nodes of `phases`. Between them, everything is linear in all three coordinates.

    Attributes
    ----------
    feh, log_age
        Increasing, with at least two entries. An axis with one value has it twice.
    columns
        Initial ``mass``, ``log_teff``, ``logg``, ``log_l`` and any bands that the models came with, each of
        shape (feh, log age, phase). Other bands come from MIST's bolometric corrections.
    phase_nodes
        The index of each of its phase nodes among all the common nodes.
    """

    name: str
    feh: np.ndarray
    log_age: np.ndarray
    columns: Mapping[str, np.ndarray]
    notes: tuple[str, ...] = ()
    phase_nodes: np.ndarray = field(default_factory=lambda: np.arange(phases.NODE_COUNT))
    _channels: dict[str, np.ndarray] = field(default_factory=dict)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.columns["mass"].shape

    def select_phases(self, nodes: np.ndarray) -> Grid:
        """Return a grid that has only the phase `nodes`."""
        columns = {name: values[..., nodes] for name, values in self.columns.items()}
        return Grid(self.name, self.feh, self.log_age, columns, self.notes, self.phase_nodes[nodes])

    def get_channel(self, name: str) -> np.ndarray:
        """Return an observable at 10 pc without dust, and how it responds to dust and temperature.

        Parameters
        ----------
        name
            A band, a colour, ``feh`` at the surface, or a name that `observables.compute_model_values` takes.

        Returns
        -------
        numpy.ndarray
            The value, k1 and k2 (see `compute_extinction_curvature`), and the derivative with respect to log
            Teff at fixed mass and luminosity; shape (4, *shape).
        """
        if name in COLOURS:
            return self.get_channel(COLOURS[name][0]) - self.get_channel(COLOURS[name][1])
        if name not in self._channels:
            self._channels[name] = (
                self._compute_photometry(name) if name in BANDS else self._compute_observable(name)
            )
        return self._channels[name]

    def build_table(self, channels: Sequence[str]) -> np.ndarray:
        """Tabulate `channels` at every node.

        Returns
        -------
        numpy.ndarray
            Shape (*shape, columns): four blocks for the rows of `get_channel`, then `AUXILIARY_COLUMNS`.
        """
        coefficients = [self.get_channel(name) for name in channels]
        columns = [channel[i] for i in range(4) for channel in coefficients] + self._auxiliary_columns
        table = np.empty((*self.shape, len(columns)), np.float32)
        for i in range(len(table)):  # one metallicity at a time, which stays in the cache
            table[i] = np.moveaxis(np.array([column[i] for column in columns]), 0, -1)
        return table

    def interpolate(self, values: np.ndarray, *indices: np.ndarray) -> np.ndarray:
        """Interpolate `values`, whose leading axes are the grid's, at fractional `indices` on those axes."""
        points, axes = np.broadcast_arrays(*indices), values.shape[: len(indices)]
        matrix = build_interpolation_matrix(axes, [x.ravel().astype(values.dtype) for x in points])
        return (matrix @ values.reshape(matrix.shape[1], -1)).reshape(
            *points[0].shape, *values.shape[len(axes) :]
        )

    def locate_stars(self, feh: np.ndarray, log_age: np.ndarray, mass: np.ndarray) -> tuple[np.ndarray, ...]:
        """Find the fractional grid indices of stars.

        Parameters
        ----------
        feh, log_age, mass
            Initial [Fe/H], log10 of the age in years, and initial mass in Msun, shape (stars,).

        Returns
        -------
        tuple of numpy.ndarray
            The indices in [Fe/H], age and phase. The phase is NaN if the mass is outside the isochrone.
        """
        indices, phases = (to_fractional_index(self.feh, feh), to_fractional_index(self.log_age, log_age)), []
        for block in np.array_split(np.arange(len(mass)), len(mass) // 4096 + 1):
            masses, rows = (
                self.interpolate(self.columns["mass"], *(x[block] for x in indices)),
                np.arange(len(block)),
            )
            node = np.clip((masses <= mass[block, None]).sum(axis=1) - 1, 0, self.shape[2] - 2)
            fraction = (mass[block] - masses[rows, node]) / (masses[rows, node + 1] - masses[rows, node])
            phases.append(np.where((fraction >= 0) & (fraction <= 1), node + fraction, np.nan))
        return (*indices, np.concatenate(phases))

    def _compute_photometry(self, band: str) -> np.ndarray:
        corrections = _decode_array(band, "band", 2)
        slope = -np.gradient(corrections[0], _load_array("bc_log_teff"), axis=1)
        table = np.ascontiguousarray(np.reshape([*corrections, slope], (4, -1)).T, np.float32)
        coefficients = np.reshape((self._bolometric_matrix @ table).T, (4, *self.shape), copy=True)
        coefficients[0] = self.columns.get(
            band, _SOLAR_BOLOMETRIC - 2.5 * self.columns["log_l"] - coefficients[0]
        )
        return coefficients

    def _compute_observable(self, name: str) -> np.ndarray:
        coefficients, phase = np.zeros((4, *self.shape), np.float32), self.phase_nodes
        if name != "feh":
            coefficients[0] = observables.compute_model_values(name, {**self.columns, "phase": phase})
            coefficients[3] = (
                np.log(10) * coefficients[0] if name == "teff" else observables.TEFF_SLOPES.get(name, 0)
            )
        elif "surface_feh" in self.columns:
            coefficients[0] = self.columns["surface_feh"]
        else:
            change = observables.compute_surface_feh_change(
                self.columns["log_teff"], self.log_age[:, None], phase
            )
            coefficients[0] = self.feh[:, None, None] + change * self.name.startswith("MIST")
        return coefficients

    @cached_property
    def _auxiliary_columns(self) -> list[np.ndarray]:
        mass, log_teff = self.columns["mass"], self.columns["log_teff"]
        if "eep" in self.columns:
            is_contracting = self.columns["eep"] < phases.PRE_MAIN_SEQUENCE_END_EEP
        else:  # about 40 Myr for the Sun
            is_contracting = 10 ** self.log_age[:, None] < np.minimum(4e7 / mass**2, 6e8)
        columns = {
            **self.columns,
            "is_pre_main_sequence": is_contracting,
            "turn_off_mass": mass[..., self.phase_nodes.searchsorted(phases.MAIN_SEQUENCE_END), None]
            + 0 * mass,
            "teff_scale": compute_teff_scale(log_teff, self.columns["logg"]),
            "mass_step": np.gradient(mass, axis=-1),
            "error_scale": compute_error_scale(log_teff),
        }
        return [columns[name].astype(np.float32) for name in AUXILIARY_COLUMNS]

    @cached_property
    def _bolometric_matrix(self) -> Any:
        axes = [_load_array(name) for name in ("feh", "bc_log_teff", "bc_logg")]
        values = self.feh[:, None, None], self.columns["log_teff"], self.columns["logg"]
        indices = np.broadcast_arrays(
            *(to_fractional_index(*pair) for pair in zip(axes, values, strict=True))
        )
        return build_interpolation_matrix(
            [len(axis) for axis in axes], [np.float32(x.ravel()) for x in indices]
        )


def compute_observables(rows: Any, channel_count: int, av: Any) -> Any:
    """Compute reddened observables at 10 pc, with NumPy or JAX.

    Parameters
    ----------
    rows
        Rows of `Grid.build_table`, shape (..., columns).
    channel_count
        The number of channels in `rows`.
    av
        A_V in mag, shape (...).

    Returns
    -------
    array
        Shape (..., channel_count).
    """
    value, k1, k2 = (rows[..., i * channel_count : (i + 1) * channel_count] for i in range(3))
    return apply_extinction(value, k1, k2, av[..., None])


def apply_extinction(value: Any, k1: Any, k2: Any, av: Any) -> Any:
    """Add the extinction for `av` (mag) to a channel's `value`, given its coefficients `k1` and `k2`."""
    return value + av * (k1 + k2 * compute_extinction_curvature(av))


@cache
def load_bundled_grid() -> Grid:
    """Load MIST v1.2 with rotation (v/v_crit = 0.4), from 3 Myr to 16 Gyr, up to the first thermal pulse."""
    columns = {name: _decode_array(name, name) for name in ("eep", "log_teff", "logg", "log_l")}
    columns["mass"] = np.exp(_decode_array("log_step", "log_step")).cumsum(axis=-1)
    return Grid("MIST v1.2", _load_array("feh"), _load_array("log_age"), columns)


def _load_array(name: str) -> np.ndarray:
    with np.load(BUNDLED_GRID_PATH) as file:
        return file[name]


def _decode_array(name: str, step_name: str, axis: int = -1) -> np.ndarray:
    """Load an array that is stored as quantised differences along `axis`."""
    return _load_array(name).cumsum(axis=axis) * QUANTISATION_STEPS[step_name]
