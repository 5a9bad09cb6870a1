"""Mock catalogues that share no code with the plugin: astropy's frames, and rejection sampling in 3D."""

import astropy.units as u
import numpy as np
from astropy.coordinates import SkyCoord

CONES = [
    {"cone": {"frame": "galactic", "lon": 0, "lat": 90, "radius": 50}, "distance": ["5 kpc", "60 kpc"]},
    {
        "cone": {"frame": "icrs", "lon": 350, "lat": -5, "radius": 30},
        "distance": ["5 kpc", "40 kpc"],
        "completeness": 0.6,
    },
]


def compute_two_cone_selection(stars, distance):
    """Evaluate the selection function of `CONES`."""
    north = (stars.galactic.b.deg > 40) & (distance > 5) & (distance < 60)
    south = (stars.separation(SkyCoord(350, -5, unit="deg")).deg < 30) & (distance > 5) & (distance < 40)
    return north + 0.6 * south


def make_power_law(slope):
    return lambda r: r**-slope


def make_broken_power_law(inner, outer, r_break):
    return lambda r: np.where(r < r_break, (r / r_break) ** -inner, (r / r_break) ** -outer)


def simulate_mock(
    rng,
    star_count,
    profile,
    q=1.0,
    selection=compute_two_cone_selection,
    error=0.0,
    radius_range=(1.5, 500),
    transform=None,
    observe=None,
):
    """Draw halo stars by inverting the radial CDF, and accept each with probability `selection`.

    `error` is the standard deviation of ln distance, or a range of them. `transform` maps x, y, z to new
    positions. `observe` maps the stars and their distances to further columns, which `selection` also takes.
    """
    grid = np.geomspace(*radius_range, 20_001)
    mass = profile(grid) * grid**3
    cumulative_mass = np.append(0, np.cumsum(mass[1:] + mass[:-1]))
    batches, batch_size = [], int(np.clip(15 * star_count, 5000, 500_000))
    while sum(batch.shape[1] for batch in batches) < star_count:
        directions = rng.normal(size=(3, batch_size))
        x, y, z = (
            directions
            / np.linalg.norm(directions, axis=0)
            * np.interp(rng.uniform(size=batch_size), cumulative_mass / cumulative_mass[-1], grid)
        )
        x, y, z = transform(x, y, q * z) if transform else (x, y, q * z)
        stars = SkyCoord(x * u.kpc, y * u.kpc, z * u.kpc, frame="galactocentric").icrs
        scatter = rng.uniform(np.min(error), np.max(error), batch_size)
        distance = stars.distance.kpc * np.exp(scatter * rng.normal(size=batch_size))
        extra = observe(stars, distance) if observe else {}
        is_selected = rng.uniform(size=batch_size) < selection(stars, distance, **extra)
        columns = {"ra": stars.ra.deg, "dec": stars.dec.deg, "distance": distance, **extra}
        columns |= {"distance_error": scatter * distance} if np.max(error) else {}
        batches.append(np.array(list(columns.values()))[:, is_selected])
    return dict(zip(columns, np.hstack(batches)[:, :star_count], strict=True))


HIGH_LATITUDES = {"all_sky": True, "min_abs_b": 20, "magnitude": [14, 20]}


def simulate_tracer_mock(rng, star_count, slope, q, spread=1.0, polar_extinction=0.0, error=0.0):
    """Draw tracers with M from N(0.6, `spread`) in `HIGH_LATITUDES`, behind a plane-parallel dust layer."""

    def observe(stars, distance):
        sines = np.abs(np.sin(stars.galactic.b.rad))
        magnitudes = rng.normal(0.6, spread, len(distance)) + 5 * np.log10(distance) + 10
        is_covered = sines > np.sin(np.radians(20))
        return {"magnitude": np.where(is_covered, magnitudes + polar_extinction / sines, np.inf)}

    def compute_selection(stars, distance, magnitude):
        return (magnitude > 14) & (magnitude < 20)

    return simulate_mock(
        rng, star_count, make_power_law(slope), q, compute_selection, error, (2, 1500), observe=observe
    )


def add_stream(rng, stars, fraction, pole, length, width, distances, latitude=0.0):
    """Add stars with |b| > 20°, which become `fraction` of the catalogue, along a circle about `pole` (l, b).

    The track has a `length`, a normal `width` and a `latitude` in degrees, and spans `distances` in kpc.
    """
    count = round(len(stars["ra"]) * fraction / (1 - fraction))
    phases = rng.uniform(size=20 * count)
    track = SkyCoord(*pole, unit="deg", frame="galactic").directional_offset_by(
        length * (phases - 0.5) * u.deg, rng.normal(90 - latitude, width, len(phases)) * u.deg
    )
    rows = np.flatnonzero(np.abs(track.b.deg) > 20)[:count]
    distance = np.interp(phases[rows], [0, 1], distances) * np.exp(0.05 * rng.normal(size=count))
    stream = {"ra": track.icrs.ra.deg[rows], "dec": track.icrs.dec.deg[rows], "distance": distance}
    stream["magnitude"] = 5 * np.log10(distance) + 10.6
    return {name: np.append(column, stream[name]) for name, column in stars.items()}
