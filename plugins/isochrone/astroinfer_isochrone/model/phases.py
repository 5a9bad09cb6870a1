"""Resampling of isochrones to common equivalent evolutionary phases (Dotter 2016), for interpolation.

From the middle of the main sequence on, the nodes are MIST's own points (EEPs). Below it they are evenly
spaced along the isochrone, because the EEP of a dwarf changes with age while the star itself does not.
"""

from collections.abc import Mapping, Sequence

import numpy as np

PRIMARY_EEPS = (353, 454, 605, 631, 707, 808)
"""The EEPs of mid main sequence, its end, the red-giant tip, the start and end of core helium burning, and
the first thermal pulse."""
_SEGMENT_COUNTS = (120, 101, 75, 26, 76, 34)
NODE_COUNT = sum(_SEGMENT_COUNTS) + 1
_PRIMARY_NODES = np.cumsum((0, *_SEGMENT_COUNTS))
MAIN_SEQUENCE_END = int(_PRIMARY_NODES[2])
CORE_HELIUM_BURNING = (int(_PRIMARY_NODES[4]), int(_PRIMARY_NODES[5]))
STATE_BY_NODE = ((200, MAIN_SEQUENCE_END + 2, 232, 305, 315, 398, 402), (0, 0.5, 1, 1, 2, 2, 1))
"""Nodes, and their evolutionary states on the scale of `observables.STATE_VALUES`."""
PRE_MAIN_SEQUENCE_END_EEP = 202
_TEFF_WEIGHT = 6.0  # colours change about this much faster with log Teff than magnitudes with log L
_MIN_MASS_STEP = 1e-11

Isochrone = Mapping[str, np.ndarray]


def compute_arc_length(isochrone: Isochrone) -> np.ndarray:
    """Return the strictly increasing arc length from the first row, in the Hertzsprung-Russell diagram."""
    steps = np.hypot(np.diff(isochrone["log_l"]), _TEFF_WEIGHT * np.diff(isochrone["log_teff"]))
    return np.concatenate([[0], np.cumsum(steps + 1e-9)])


def resample_by_eep(isochrone: Isochrone, eep: np.ndarray) -> dict[str, np.ndarray]:
    """Resample `isochrone` to the common nodes, given MIST's `eep` of each row."""
    length = compute_arc_length(isochrone)
    dwarfs = np.linspace(0, np.interp(PRIMARY_EEPS[0], eep, length), _SEGMENT_COUNTS[0], endpoint=False)
    evolved = np.interp(np.arange(_SEGMENT_COUNTS[0], NODE_COUNT), _PRIMARY_NODES[1:], PRIMARY_EEPS)
    return _resample(isochrone, eep, np.concatenate([np.interp(dwarfs, length, eep), evolved]))


def resample_by_primary_eeps(isochrone: Isochrone, rows: Sequence[int | np.integer]) -> dict[str, np.ndarray]:
    """Resample `isochrone` to the common nodes, given its `rows` at all `PRIMARY_EEPS` but the first."""
    length = compute_arc_length(isochrone)
    ends = length[np.maximum.accumulate(np.clip([0, *rows], 0, len(length) - 1))]
    return _resample(isochrone, length, np.interp(np.arange(NODE_COUNT), np.delete(_PRIMARY_NODES, 1), ends))


def _resample(isochrone: Isochrone, coordinate: np.ndarray, nodes: np.ndarray) -> dict[str, np.ndarray]:
    """Interpolate at `nodes`. Phases beyond the isochrone repeat its last row, and so contain no stars."""
    resampled = {name: np.interp(nodes, coordinate, column) for name, column in isochrone.items()}
    steps = np.maximum(np.diff(np.maximum.accumulate(resampled["mass"])), _MIN_MASS_STEP)
    return resampled | {"mass": resampled["mass"][0] + np.concatenate([[0], steps.cumsum()])}
