"""A survey's selection function S: the probability that a star observed at a position is catalogued."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from astroinfer.sdk import InputError, kpc_of, sky_angles
from astroinfer_halo.model.galactocentric_frame import GalactocentricFrame
from astroinfer_halo.model.photometry import BRIGHTEST_MAGNITUDE, Dust, PhotometricSelection
from astroinfer_halo.model.queried_completeness import tabulate_completeness
from astroinfer_halo.model.sky_regions import CompletenessMap, SphericalBox
from astroinfer_halo.options import MAX_DISTANCE_KPC, evaluate_completeness_function, get_registered_function

ANY_MAGNITUDE = (-np.inf, np.inf)
_EDGE_TOLERANCE_FACTOR = 1 + 1e-10


@dataclass(frozen=True)
class RadialSelection:
    """A field's selection along a line of sight.

    Attributes
    ----------
    near, far
        Limits on the distance from the Sun, in kpc.
    inner, outer
        Limits on the distance from the Galactic centre, in kpc.
    table
        Distances in kpc and the completeness at each, interpolated linearly in magnitude; or empty.
    completeness_function
        A user's function of l, b and distance, or None.
    photometric
        The selection in magnitude and colour, unless it is absent or was converted to one in distance.
    """

    near: float
    far: float
    inner: float
    outer: float
    table: tuple[tuple[float, ...], ...] = ()
    completeness_function: Callable[..., Any] | None = None
    photometric: PhotometricSelection | None = None

    def evaluate(self, directions: np.ndarray, distances: np.ndarray, radii: np.ndarray) -> np.ndarray:
        """Evaluate the completeness along lines of sight, without `photometric`.

        Parameters
        ----------
        directions
            Galactic unit vectors, shape (n, 1, 3).
        distances
            Distances from the Sun in kpc, shape (n, m).
        radii
            Distances from the Galactic centre in kpc, shape (n, m).

        Returns
        -------
        np.ndarray
            Probabilities, shape (n, m).
        """
        inside = (distances * _EDGE_TOLERANCE_FACTOR >= self.near) & (
            distances <= self.far * _EDGE_TOLERANCE_FACTOR
        )
        completeness = 1.0 * (
            inside
            & (radii * _EDGE_TOLERANCE_FACTOR >= self.inner)
            & (radii <= self.outer * _EDGE_TOLERANCE_FACTOR)
        )
        if self.table:
            completeness *= np.interp(
                np.log(np.maximum(distances, 1e-9)), np.log(self.table[0]), self.table[1]
            )
        if self.completeness_function:
            is_positive = completeness > 0
            lon, lat = (
                np.broadcast_to(angle, completeness.shape)[is_positive] for angle in sky_angles(directions)
            )
            completeness[is_positive] *= evaluate_completeness_function(
                self.completeness_function, lon, lat, distances[is_positive]
            )
        return completeness


@dataclass(frozen=True, eq=False)
class SurveyField:
    """One field of a survey.

    Attributes
    ----------
    box, map
        The footprint is their intersection; `map` may be None.
    min_abs_sin_b
        Sine of the minimum absolute Galactic latitude.
    completeness
        A constant factor.
    radial_selection
        The selection along each line of sight.
    amplitudes
        A further factor on the sky, from a queried selection function; or None.
    """

    box: SphericalBox
    map: CompletenessMap | None
    min_abs_sin_b: float
    completeness: float
    radial_selection: RadialSelection
    amplitudes: CompletenessMap | None = None

    @property
    def bounding_region(self) -> SphericalBox | CompletenessMap:
        """A region that contains the field and can be sampled uniformly."""
        return self.map if self.map and self.map.area <= self.box.area else self.box

    def evaluate(self, directions: np.ndarray) -> np.ndarray:
        """Evaluate the completeness on the sky.

        Parameters
        ----------
        directions
            Galactic unit vectors, shape (n, 3).

        Returns
        -------
        np.ndarray
            Probabilities, shape (n,).
        """
        completeness = self.completeness * (
            self.box.evaluate(directions)
            & (np.abs(directions[:, 2]) * _EDGE_TOLERANCE_FACTOR >= self.min_abs_sin_b)
        )
        for factor in filter(None, (self.map, self.amplitudes)):
            completeness = completeness * factor.evaluate(directions)
        return completeness


@dataclass(frozen=True, eq=False)
class Survey:
    """The union of fields, minus masks. Where fields overlap, the highest completeness applies.

    Attributes
    ----------
    frame
        The Galactocentric frame.
    fields, masks
        The included and the excluded regions.
    identity
        JSON text of the options that define the selection.
    magnitude_range
        The range of the tracers' absolute magnitudes, which bounds their distances. None if limits in
        magnitude were converted to distances, for standard candles with no dust.
    dust
        The extinction, or None.
    """

    frame: GalactocentricFrame
    fields: tuple[SurveyField, ...]
    masks: tuple[SphericalBox, ...]
    identity: str
    magnitude_range: tuple[float, float] | None = None
    dust: Dust | None = None

    @staticmethod
    def from_options(
        options: Mapping[str, Any], magnitude_range: tuple[float, float] | None = None
    ) -> Survey:
        """Build the survey that a fit's options describe.

        Parameters
        ----------
        options
            The fit's resolved options.
        magnitude_range
            The attribute of that name.

        Returns
        -------
        Survey
            The survey, cached by its `identity`.
        """
        if not options["fields"]:
            raise InputError(
                "halo needs the survey's selection, since ignoring it gives a wrong slope. Describe each "
                "field under [[options.fields]] in a file for -c; 'astroinfer case copy globular-clusters "
                "DIR' gives an example. For a catalogue that is complete over the whole sky, write "
                """--set 'fields={all_sky = true, distance = ["0 kpc", "100 kpc"]}'."""
            )
        found_masks = options["substructure"] if isinstance(options["substructure"], list) else []
        keys = ("fields", "r_sun", "z_sun")
        keys += ("dust", "extinction_coefficient") if magnitude_range else ("absolute_magnitude",)
        description = {key: options[key] for key in keys} | {
            "masks": [*(options["masks"] or ()), *found_masks]
        }
        for field in options["fields"]:  # the caches must not hide a function that is no longer registered
            if isinstance(field.get("completeness"), dict) and "hash" in field["completeness"]:
                get_registered_function(field["completeness"])
        return _build_survey(json.dumps(description, sort_keys=True), magnitude_range)

    @cached_property
    def colour_steps(self) -> list[float]:
        """The increasing colours at which the completeness may change; empty if it does not use colour."""
        curves = filter(None, (selection.photometric for selection in self.radial_selections))
        return sorted({step for curve in curves for step in curve.colour_steps})

    def compute_extinction(self, directions: np.ndarray) -> np.ndarray:
        """Return the extinction in mag, shape (n,), at Galactic unit vectors of shape (n, 3)."""
        return self.dust.compute_extinction(directions) if self.dust else np.zeros(len(directions))

    @cached_property
    def radial_selections(self) -> tuple[RadialSelection, ...]:
        """The distinct radial selections of the fields."""
        return tuple(dict.fromkeys(field.radial_selection for field in self.fields))

    @property
    def near(self) -> float:
        """The minimum selected distance from the Sun, in kpc."""
        return min(radial_selection.near for radial_selection in self.radial_selections)

    @property
    def far(self) -> float:
        """The maximum selected distance from the Sun, in kpc."""
        return max(radial_selection.far for radial_selection in self.radial_selections)

    def is_masked(self, directions: np.ndarray) -> np.ndarray:
        """Test which directions lie in a mask.

        Parameters
        ----------
        directions
            Galactic unit vectors, shape (n, 3).

        Returns
        -------
        np.ndarray
            Booleans, shape (n,).
        """
        in_mask = np.zeros(len(directions), dtype=bool)
        for mask in self.masks:
            in_mask |= mask.evaluate(directions)
        return in_mask

    def compute_sky_completeness(self, directions: np.ndarray) -> np.ndarray:
        """Evaluate the completeness on the sky for each of `radial_selections`.

        Parameters
        ----------
        directions
            Galactic unit vectors, shape (n, 3).

        Returns
        -------
        np.ndarray
            Probabilities, shape (radial selections, n).
        """
        completeness = np.zeros((len(self.radial_selections), len(directions)))
        for field in self.fields:
            row = completeness[self.radial_selections.index(field.radial_selection)]
            np.maximum(row, field.evaluate(directions), out=row)
        return completeness * ~self.is_masked(directions)

    def compute_selection(
        self,
        directions: np.ndarray,
        distances: np.ndarray,
        sky_completeness: np.ndarray | None = None,
        magnitudes: np.ndarray | None = None,
        colours: np.ndarray | None = None,
    ) -> np.ndarray:
        """Evaluate the selection function S.

        Parameters
        ----------
        directions
            Galactic unit vectors, shape (n, 3).
        distances
            Observed distances from the Sun in kpc, shape (n,) or (n, m).
        sky_completeness
            The result of `compute_sky_completeness`, if already computed.
        magnitudes, colours
            Apparent magnitudes and colours, shape (n,). Without them, the result omits their selection.

        Returns
        -------
        np.ndarray
            Probabilities, with the shape of `distances`.
        """
        sky_completeness = (
            self.compute_sky_completeness(directions) if sky_completeness is None else sky_completeness
        )
        distance_grid = distances.reshape(len(directions), -1 if len(directions) else 1)
        radii = self.frame.compute_radius(directions[:, None], distance_grid)
        selection = np.zeros(distance_grid.shape)
        for radial_selection, completeness in zip(self.radial_selections, sky_completeness, strict=True):
            rows = slice(None) if completeness.all() else completeness > 0
            field_selection = completeness[rows, None] * radial_selection.evaluate(
                directions[rows, None], distance_grid[rows], radii[rows]
            )
            if radial_selection.photometric and magnitudes is not None and colours is not None:
                field_selection *= radial_selection.photometric.evaluate(magnitudes[rows], colours[rows])[
                    :, None
                ]
            selection[rows] = np.maximum(selection[rows], field_selection)
        return selection.reshape(distances.shape)


@lru_cache(maxsize=16)
def _build_survey(identity: str, magnitude_range: tuple[float, float] | None) -> Survey:
    """Build a survey from the JSON text of its options."""
    options = json.loads(identity)
    if not abs(options["z_sun"]) < options["r_sun"]:
        raise InputError("r_sun must be above zero, and above z_sun.")
    frame, fields = GalactocentricFrame(options["r_sun"], options["z_sun"]), []
    dust = Dust.from_option(options["dust"]) if options.get("extinction_coefficient") else None
    dust = dust and replace(dust, coefficient=options["extinction_coefficient"])
    for field_number, region_options in enumerate(options["fields"], 1):
        for field in _build_fields(json.dumps(region_options, sort_keys=True), frame.r_sun):
            selection = field.radial_selection
            if selection.photometric and magnitude_range:
                selection = _limit_distances(selection, magnitude_range, dust is not None)
            elif selection.photometric:
                selection = _convert_to_distances(selection, options["absolute_magnitude"], field_number)
            if not selection.far <= MAX_DISTANCE_KPC:
                raise InputError(
                    f"Field {field_number} needs a far limit within {MAX_DISTANCE_KPC:,} kpc, since no "
                    "survey is complete to any depth. Give its distance, magnitude or galactocentric."
                )
            if selection.near < selection.far:
                fields.append(replace(field, radial_selection=selection))
            elif not magnitude_range or field.radial_selection.near >= field.radial_selection.far:
                raise InputError(
                    f"Field {field_number} has zero volume: its limits in distance do not overlap."
                )
    if not fields:
        raise InputError(
            "The fields have zero volume: their limits in distance and magnitude do not overlap."
        )
    return Survey(
        frame, tuple(fields), tuple(map(build_box, options["masks"])), identity, magnitude_range, dust
    )


@lru_cache(maxsize=1024)
def _build_fields(description: str, r_sun: float) -> tuple[SurveyField, ...]:
    """Build a field from the JSON text of its options. A queried selection function gives several."""
    options = json.loads(description)
    inner, outer = (np.inf if end is None else end for end in options.get("galactocentric", (0.0, None)))
    near, far = (np.inf if end is None else end for end in options.get("distance", (0.0, None)))
    curve = options["completeness"] if isinstance(options.get("completeness"), dict) else {}
    selection = RadialSelection(
        max(near, inner - r_sun, 0.0),
        min(far, outer + r_sun),
        inner,
        outer,
        completeness_function=get_registered_function(curve) if "function" in curve else None,
        photometric=PhotometricSelection.from_field(options),
    )
    map_options = options.get("map")
    field = SurveyField(
        build_box(options),
        map_options and CompletenessMap.read_fits(Path(map_options["file"]), map_options.get("frame", "")),
        float(np.sin(np.radians(options.get("min_abs_b", 0)))),
        1.0 if curve else options.get("completeness", 1.0),
        selection,
    )
    if "query" not in curve:
        return (field,)
    clusters = tabulate_completeness(
        get_registered_function(curve), field.bounding_region, selection.photometric
    )
    return tuple(
        replace(field, amplitudes=amplitudes, radial_selection=replace(selection, photometric=photometric))
        for amplitudes, photometric in clusters
    )


def build_box(region_options: Mapping[str, Any]) -> SphericalBox:
    """Return the box, cone or stream of a region; by default the whole sky."""
    constructors: dict[str, Callable[..., SphericalBox]] = {
        "box": SphericalBox.from_limits,
        "cone": SphericalBox.from_cone,
        "stream": SphericalBox.from_stream,
    }
    return next(
        (
            constructor(**region_options[key])
            for key, constructor in constructors.items()
            if key in region_options
        ),
        SphericalBox(np.eye(3)),
    )


def _limit_distances(
    selection: RadialSelection, magnitude_range: tuple[float, float], has_dust: bool
) -> RadialSelection:
    """Narrow the limits in distance to those at which some tracer can be selected."""
    curve = selection.photometric
    assert curve
    near = 0.0 if has_dust else float(kpc_of(curve.bright - magnitude_range[1]))
    far = float(kpc_of(curve.faint - magnitude_range[0]))
    if np.isfinite(curve.faint) and selection.far == np.inf:
        far = min(far, MAX_DISTANCE_KPC)
    return replace(selection, near=max(selection.near, near), far=min(selection.far, far))


def _convert_to_distances(
    selection: RadialSelection, absolute_magnitude: float | None, field_number: int
) -> RadialSelection:
    """Replace the selection in magnitude by the equivalent one in distance, for standard candles."""
    curve = selection.photometric
    assert curve
    if absolute_magnitude is None:
        raise InputError(f"Field {field_number} uses magnitudes, so set the tracers' absolute_magnitude.")
    near, far, *distances = kpc_of(
        np.array([curve.bright, curve.faint, *curve.magnitudes]) - absolute_magnitude
    ).tolist()
    return replace(
        selection,
        near=max(selection.near, near) if curve.bright > BRIGHTEST_MAGNITUDE else selection.near,
        far=min(selection.far, far),
        table=(tuple(distances), curve.values[0]) if distances else (),
        photometric=None,
    )
