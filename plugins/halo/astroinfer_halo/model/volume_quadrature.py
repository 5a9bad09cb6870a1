"""Quadrature over a survey's volume, with panels that end at every discontinuity of the selection.

The sky is scanned in rings about the direction of the Galactic centre. Every edge of a box, cone or mask
is a circle, so its intersections with a ring are known exactly, as are those of each line of sight with
the distance limits. Between them the integrand is smooth, and Gauss-Legendre quadrature converges fast.
"""

from collections.abc import Iterator
from functools import cache, lru_cache
from itertools import pairwise

import numpy as np

from astroinfer.sdk import Condenser, InputError
from astroinfer_halo.model.galactocentric_frame import CENTRE_AXES
from astroinfer_halo.model.selection_function import Survey

REFINEMENT_FACTOR = 1.5  # ratio of the node counts along each axis at successive levels
_DISTANCE_OFFSET = 2.0  # kpc; panels are uniform in ln(distance + offset)
# Galactocentric radii in kpc at which panels also end, to resolve a central cusp.
_CUSP_RADII = np.array([0.25, 0.5, 1, 2])
CHUNK_SIZE = 2**16
_MAX_UNPRUNED_CIRCLES = 8  # the number of intersections is quadratic in that of the circles
_get_gauss_legendre = cache(np.polynomial.legendre.leggauss)


def generate_volume_nodes(
    survey: Survey, level: float
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Generate quadrature nodes over the survey's volume, in chunks.

    Parameters
    ----------
    survey
        The selection function.
    level
        Refinement level; 0 is the coarsest.

    Yields
    ------
    directions : ndarray
        Galactic unit vectors, shape (n, 3).
    distances : ndarray
        Distances from the Sun in kpc, shape (n,).
    weights : ndarray
        S times the volume element in kpc³, shape (n,).
    """
    directions, areas, sky_completeness, _ = build_sky_quadrature(survey, level)
    step, is_empty = 0.1 / REFINEMENT_FACTOR**level, True
    grid = np.arange(
        np.log(survey.near + _DISTANCE_OFFSET) - step, np.log(survey.far + _DISTANCE_OFFSET) + step, step
    )
    chunk_length = max(1, CHUNK_SIZE // (3 * (len(grid) + len(_get_boundary_distances(survey)))))
    for start in range(0, len(areas), chunk_length):
        chunk = slice(start, start + chunk_length)
        chunk_directions = directions[chunk]
        # Panels are staggered between lines of sight, so that errors at a density break cancel.
        stagger = step * ((start + np.arange(len(chunk_directions)))[:, None] * 0.6180339887 % 1)
        distances, lengths = build_sightline_quadrature(
            survey, chunk_directions, np.exp(grid + stagger) - _DISTANCE_OFFSET, 3
        )
        weights = (
            survey.compute_selection(chunk_directions, distances, sky_completeness[:, chunk])
            * lengths
            * distances**2
            * areas[chunk, None]
        )
        if (is_positive := weights > 0).any():
            is_empty = False
            yield chunk_directions[is_positive.nonzero()[0]], distances[is_positive], weights[is_positive]
    if is_empty:
        raise InputError("The fields have zero volume within their limits and masks. Check them.")


def build_sightline_quadrature(
    survey: Survey, directions: np.ndarray, edges: np.ndarray, order: int
) -> tuple[np.ndarray, np.ndarray]:
    """Build a Gauss-Legendre rule along each line of sight, with panels that also end at the survey's limits.

    Parameters
    ----------
    survey
        The selection function.
    directions
        Galactic unit vectors, shape (n, 3).
    edges
        Distances in kpc at which panels end, shape (n, m).
    order
        The number of nodes in a panel.

    Returns
    -------
    distances, lengths : ndarray
        Nodes and weights in kpc, shape (n, nodes).
    """
    tangent_distance = survey.frame.r_sun * (directions @ CENTRE_AXES[:1].T)
    half_chord = _get_boundary_radii(survey) ** 2 - survey.frame.r_sun**2 + tangent_distance**2
    half_chord = np.sqrt(np.where(half_chord > 0, half_chord, np.inf))
    limits = np.tile(_get_boundary_distances(survey), (len(directions), 1))
    all_edges = np.hstack([edges, limits, tangent_distance - half_chord, tangent_distance + half_chord])
    return _build_panel_quadrature(np.sort(all_edges.clip(survey.near, survey.far)), order)


@lru_cache(maxsize=16)
def build_sky_quadrature(
    survey: Survey, level: float, axisymmetric: bool = False
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Build a quadrature rule over the survey's footprint.

    Parameters
    ----------
    survey
        The selection function.
    level
        Refinement level; 0 is the coarsest.
    axisymmetric
        Whether the integrand is symmetric under y → −y, so that the nodes may be reflected to one side.

    Returns
    -------
    directions : ndarray
        Galactic unit vectors, shape (n, 3).
    areas : ndarray
        Solid angles in steradians, shape (n,).
    sky_completeness : ndarray
        `Survey.compute_sky_completeness` at the nodes.
    extinctions : ndarray
        In mag, shape (n,).
    """
    # Dust and queried completeness vary within a degree, so they are sampled densely and then condensed.
    has_fine_structure = bool(survey.dust or any(field.amplitudes for field in survey.fields))
    resolution, map_fields = REFINEMENT_FACTOR**level, [field for field in survey.fields if field.map]
    rules = []
    for i, field in enumerate(map_fields):  # where maps overlap, the first supplies the nodes
        assert field.map is not None
        directions, areas = field.map.build_quadrature(5e4 * resolution**2)
        is_included = np.all(
            [
                field.evaluate(directions) > 0,
                *(earlier_field.evaluate(directions) == 0 for earlier_field in map_fields[:i]),
            ],
            axis=0,
        )
        rules.append((directions[is_included], areas[is_included]))
    if len(map_fields) < len(survey.fields):
        directions, areas = _build_ring_quadrature(
            survey, resolution * (3 if map_fields else 1), 5 if has_fine_structure and not map_fields else 1
        )
        is_included = np.all([areas > 0, *(field.evaluate(directions) == 0 for field in map_fields)], axis=0)
        rules.append((directions[is_included], areas[is_included]))
    directions, areas = (np.concatenate(arrays) for arrays in zip(*rules, strict=True))
    sky_completeness = survey.compute_sky_completeness(directions)
    is_covered = sky_completeness.any(axis=0)
    directions, areas = directions[is_covered], areas[is_covered]
    rule = directions, areas, sky_completeness[:, is_covered], survey.compute_extinction(directions)
    if len(areas) <= 8000 * resolution**2:
        return rule
    if axisymmetric and not any(selection.completeness_function for selection in survey.radial_selections):
        directions = directions - 2 * np.outer((directions @ CENTRE_AXES[1]).clip(max=0), CENTRE_AXES[1])
    return _condense_directions(directions, *rule[1:], resolution, 2 if has_fine_structure else 1)


def _get_boundary_distances(survey: Survey) -> np.ndarray:
    """Return the distances from the Sun in kpc at which panels end."""
    return np.unique(
        [
            limit
            for selection in survey.radial_selections
            for limit in (selection.near, selection.far, *(selection.table[0] if selection.table else ()))
        ]
    )


def _get_boundary_radii(survey: Survey) -> np.ndarray:
    """Return the Galactocentric radii in kpc at which panels end."""
    limits = [
        limit
        for radial_selection in survey.radial_selections
        for limit in (radial_selection.inner, radial_selection.outer)
        if 0 < limit < np.inf
    ]
    return np.unique(
        [
            *limits,
            *_CUSP_RADII[
                min(radial_selection.inner for radial_selection in survey.radial_selections) < _CUSP_RADII
            ],
        ]
    )


def _build_panel_quadrature(edges: np.ndarray, order: int) -> tuple[np.ndarray, np.ndarray]:
    """Return Gauss-Legendre nodes and weights of `order` between the `edges` of each row."""
    nodes, weights = _get_gauss_legendre(order)
    half_widths = np.diff(edges)[..., None] / 2
    return (edges[:, :-1, None] + half_widths * (1 + nodes)).reshape(len(edges), -1), (
        half_widths * weights
    ).reshape(len(edges), -1)


def _build_ring_quadrature(
    survey: Survey, resolution: float, oversampling: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return directions and solid angles on rings about the direction of the Galactic centre.

    `resolution` multiplies all node counts, and `oversampling` only those that are proportional to angle.
    """
    circles = [
        circle
        for box in (*(field.box for field in survey.fields), *survey.masks)
        for circle in box.get_edge_circles()
    ]
    circles += [
        (np.eye(3)[2], sign * field.min_abs_sin_b)
        for field in survey.fields
        if field.min_abs_sin_b
        for sign in (-1, 1)
    ]
    table = np.unique(
        np.reshape([[*CENTRE_AXES @ axis, cosine] for axis, cosine in circles], (-1, 4)), axis=0
    )
    axes, cosines = table[:, :3], table[:, 3]
    edges, polar_angles, widths = _find_critical_angles(survey, axes, cosines), [], []
    for low, high in pairwise(edges):
        # Arc length grows as a square root from a tangent point; the sine substitution smooths that.
        nodes, weights = _get_gauss_legendre(int(resolution * (6 + oversampling * (high - low) / 0.1)))
        polar_angles.append((low + high) / 2 + (high - low) / 2 * np.sin(np.pi / 2 * nodes))
        widths.append((high - low) * np.pi / 4 * np.cos(np.pi / 2 * nodes) * weights)
    theta, width = np.concatenate(polar_angles)[:, None], np.concatenate(widths)[:, None]
    cos_half_arc = (cosines - np.cos(theta) * axes[:, 0]) / (
        np.sin(theta) * np.hypot(*axes[:, 1:].T) + 1e-300
    )
    half_arc = np.arccos(np.where(np.abs(cos_half_arc) < 1, cos_half_arc, np.nan))
    arc_centre = np.arctan2(axes[:, 2], axes[:, 1])
    uniform_azimuths = np.tile(
        np.linspace(0, 2 * np.pi, int(12 * resolution * oversampling) + 1), (len(theta), 1)
    )
    crossings = np.sort(
        np.hstack(
            [uniform_azimuths, (arc_centre - half_arc) % (2 * np.pi), (arc_centre + half_arc) % (2 * np.pi)]
        )
    )
    phi, arcs = _build_panel_quadrature(crossings[:, : np.isfinite(crossings).sum(axis=1).max()], 4)
    ring, node_index = np.nonzero(arcs > 0)
    theta, phi = theta[ring, 0], phi[ring, node_index]
    return _angles_to_directions(theta, phi), arcs[ring, node_index] * width[ring, 0] * np.sin(theta)


def _angles_to_directions(theta: np.ndarray, phi: np.ndarray) -> np.ndarray:
    """Convert polar angle and azimuth about the Galactic centre to Galactic unit vectors."""
    return (
        np.column_stack([np.cos(theta), np.sin(theta) * np.cos(phi), np.sin(theta) * np.sin(phi)])
        @ CENTRE_AXES
    )


def _find_critical_angles(survey: Survey, axes: np.ndarray, cosines: np.ndarray) -> np.ndarray:
    """Return the polar angles where a ring is tangent to a circle or a radius limit, or meets a corner."""
    centres, angular_radii = np.arccos(axes[:, 0].clip(-1, 1)), np.arccos(cosines)
    i, j = np.triu_indices(len(axes), 1)
    radii, r_sun, dot = _get_boundary_radii(survey), survey.frame.r_sun, (axes[i] * axes[j]).sum(axis=1)
    distance_limits = np.unique(
        [
            limit
            for radial_selection in survey.radial_selections
            for limit in (radial_selection.near, radial_selection.far)
            if limit
        ]
    )[:, None]
    with np.errstate(all="ignore"):  # circles that do not intersect give NaN
        a, b = ((cosines[m] - dot * cosines[n]) / (1 - dot**2) for m, n in ((i, j), (j, i)))
        heights = np.sqrt((1 - a * cosines[i] - b * cosines[j]) / (1 - dot**2))
        midpoints = a[:, None] * axes[i] + b[:, None] * axes[j]
        offsets = heights[:, None] * np.cross(axes[i], axes[j])
        corners = np.vstack([midpoints - offsets, midpoints + offsets])
        corners = corners[np.isfinite(corners).all(axis=1)]
        if len(axes) > _MAX_UNPRUNED_CIRCLES:
            corners = corners[_are_on_boundary(survey, corners @ CENTRE_AXES)]
        tangent_cosines = np.sqrt(1 - (np.append(radii, _CUSP_RADII) / r_sun) ** 2)
        intersection_cosines = (
            (distance_limits**2 + r_sun**2 - radii**2) / (2 * distance_limits * r_sun)
        ).ravel()
        circle_cosines = [
            np.cos(centres - angular_radii),
            np.cos(centres + angular_radii),
            corners[:, 0],
        ]
        angles = np.arccos(np.concatenate([*circle_cosines, tangent_cosines, intersection_cosines, [-1, 1]]))
    return np.unique(angles[np.isfinite(angles)].round(9)).clip(0, np.pi)


def _are_on_boundary(survey: Survey, directions: np.ndarray) -> np.ndarray:
    """Test whether the completeness on the sky is discontinuous at each of `directions`, shape (n, 3)."""
    is_on_boundary, central = (
        np.zeros(len(directions), dtype=bool),
        survey.compute_sky_completeness(directions),
    )
    for offset in 1e-6 * np.vstack([np.eye(3), -np.eye(3)]):
        probes = directions + offset
        probes /= np.linalg.norm(probes, axis=1, keepdims=True)
        is_on_boundary |= (survey.compute_sky_completeness(probes) != central).any(axis=0)
    return is_on_boundary


def _condense_directions(
    directions: np.ndarray,
    areas: np.ndarray,
    sky_completeness: np.ndarray,
    extinctions: np.ndarray,
    resolution: float,
    coarsening: int,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Condense a dense rule in direction and extinction, for each pattern of relative completeness."""
    x, y, z = CENTRE_AXES @ directions.T
    coordinates = np.array([np.arctan2(np.hypot(y, z), x), np.arctan2(z, y), np.log1p(extinctions)])
    dimension = 3 if extinctions.any() else 2
    max_completeness = sky_completeness.max(axis=0)
    group_labels = np.zeros(len(areas), dtype=np.int64)
    for row in np.ceil(sky_completeness / max_completeness * 16 * resolution).astype(np.int64):
        group_labels = np.unique(group_labels * (row.max() + 1) + row, return_inverse=True)[1]
    cell_size, rules = coarsening * min(0.08, np.sqrt(areas.sum() / 300)) / resolution, []
    for label in range(group_labels.max() + 1):
        condenser = Condenser(np.array([cell_size / 2, 2 * cell_size, 0.3 / resolution])[:dimension])
        in_group = group_labels == label
        condenser.add(coordinates[:dimension, in_group], areas[in_group] * max_completeness[in_group])
        nodes, weights = condenser.rule()
        mean_completeness = sky_completeness[:, in_group] @ areas[in_group] / weights.sum()
        rules.append(
            (
                _angles_to_directions(*nodes[:2]),
                weights,
                np.tile(mean_completeness, (len(weights), 1)),
                np.expm1(nodes[2]).clip(0) if dimension == 3 else np.zeros(len(weights)),
            )
        )
    directions, areas, sky_completeness, extinctions = (
        np.concatenate(arrays) for arrays in zip(*rules, strict=True)
    )
    return directions, areas, sky_completeness.T, extinctions
