"""The survey's integral against closed forms and independent quadrature."""

import astropy.units as u
import jax
import numpy as np
import pytest
from astropy.coordinates import Galactocentric, SkyCoord
from astropy.io import fits
from astropy_healpix import HEALPix
from scipy.integrate import dblquad, quad
from scipy.special import gamma, gammainc

from astroinfer.sdk import unit_vectors
from astroinfer_halo.model.density import DensityLaw, fast_log
from astroinfer_halo.model.galactocentric_frame import GalactocentricFrame
from astroinfer_halo.model.node_rules import build_quadrature_rules
from astroinfer_halo.model.selection_function import Survey
from astroinfer_halo.plugin import MODEL

SHELL = [{"all_sky": True, "galactocentric": [3, 40]}]
UNIFORM_PARAMS = {"slope": 0.0, "q": 1.0}


def compute_integral(params, fields, error=0.0, level=0, **extra_options):
    options = MODEL.resolve_options({"fields": fields, "r_sun": 8, **extra_options})
    density_law = DensityLaw.from_options(options)
    points, weights = build_quadrature_rules(
        Survey.from_options(options), density_law.axisymmetric, (error,), level
    )[0][0]
    return np.exp(density_law.log_density(params, options, points)) @ weights


def make_cone(lon, lat, radius, frame="galactic", **extra_options):
    return {
        "cone": {"frame": frame, "lon": lon, "lat": lat, "radius": radius},
        "distance": [0, 30],
        **extra_options,
    }


def make_box(lon, lat, **extra_options):
    return {"box": {"frame": "icrs", "lon": lon, "lat": lat}, "distance": [0, 30], **extra_options}


def compute_cap_area(radius):
    return 2 * np.pi * (1 - np.cos(np.radians(radius)))


def compute_band_area(width, low, high):
    return np.radians(width) * (np.sin(np.radians(high)) - np.sin(np.radians(low)))


def compute_overlap_area(radius, separation):
    """Return the area common to two equal caps."""
    r, d = np.radians([radius, separation])
    corner = np.arccos((np.cos(d) - np.cos(r) ** 2) / np.sin(r) ** 2)
    return 2 * (np.pi - corner - 2 * np.cos(r) * np.arccos(np.tan(d / 2) / np.tan(r)))


def test_frame_matches_astropy():
    lon, lat, distance = np.random.default_rng(0).uniform([0, -90, 1], [360, 90, 50], (20, 3)).T
    stars = SkyCoord(lon * u.deg, lat * u.deg, distance * u.kpc, frame="galactic")
    expected = stars.transform_to(Galactocentric(galcen_distance=8.3 * u.kpc)).cartesian.xyz.value
    assert (
        np.abs(GalactocentricFrame(8.3).to_galactocentric(unit_vectors(lon, lat), distance) - expected).max()
        < 1e-5
    )


def test_the_fast_logarithm_is_exact_to_rounding():
    x = np.exp(np.random.default_rng(0).uniform(-690, 690, 2000) * np.repeat([1, 1e-3], 1000))
    assert np.allclose(jax.jit(fast_log)(x), np.log(x), rtol=1e-14, atol=0)


@pytest.mark.parametrize("slope", [2.0, 3.5, 5.0])
@pytest.mark.parametrize("q", [1.0, 0.6, 1.5])
def test_power_law_in_shell_matches_closed_form(slope, q):
    angles = quad(lambda w: (1 + (q**-2 - 1) * w**2) ** (-slope / 2), 0, 1)[0]
    exact = 4 * np.pi * 8**slope * (40 ** (3 - slope) - 3 ** (3 - slope)) / (3 - slope) * angles
    assert compute_integral({"slope": slope, "q": q}, SHELL) == pytest.approx(exact, rel=1e-5)


def test_other_profiles_in_shell_match_closed_forms():
    inner, outer = (20**0.5 - 3**0.5) / 0.5, 20**2 * (20**-1.5 - 40**-1.5) / 1.5
    params = {"slope_inner": 2.5, "slope_outer": 4.5, "r_break": 20.0, "q": 1.0}
    assert compute_integral(params, SHELL, density="broken") == pytest.approx(
        4 * np.pi * 8**2.5 * (inner + outer), rel=1e-5
    )

    params |= {"slope_middle": 4.5, "slope_outer": 2.0, "break_ratio": 1.5}
    outer = 20**2 * ((20**-1.5 - 30**-1.5) / 1.5 + 30**-2.5 * 10)
    assert compute_integral(params, SHELL, density="double") == pytest.approx(
        4 * np.pi * 8**2.5 * (inner + outer), rel=1e-5
    )

    plummer = np.diff([r**3 / (3 * 25 * (r**2 + 25) ** 1.5) for r in (3, 40)])[0] * 4 * np.pi * 89**2.5
    assert compute_integral({"slope": 5.0, "r_core": 5.0, "q": 1.0}, SHELL, density="cored") == pytest.approx(
        plummer, rel=1e-5
    )

    d = 6 - 1 / 3 + 0.0079 / 2
    mass = np.diff(gammainc(6, d * np.sqrt(np.array([3, 40]) / 20)))[0] * gamma(6)
    einasto = 4 * np.pi * 20**3 * 2 * d**-6 * mass * np.exp(d * 0.4**0.5)
    assert compute_integral({"n": 2.0, "r_eff": 20.0, "q": 1.0}, SHELL, density="einasto") == pytest.approx(
        einasto, rel=1e-5
    )


def test_shell_integral_is_invariant_under_rotation():
    def evaluate_integrand(phi, w):
        return ((1 - w**2) * (np.cos(phi) ** 2 + np.sin(phi) ** 2 / 0.64) + w**2 / 0.36) ** -2

    exact = 8 * dblquad(evaluate_integrand, 0, 1, 0, np.pi / 2)[0] * 8**4 * (1 / 3 - 1 / 40)
    params = {"slope": 4.0, "q": 0.6, "p": 0.8, "yaw": 25.0, "tilt_x": 20.0, "tilt_y": -10.0}
    assert compute_integral(params, SHELL, level=2, triaxial=True, tilted=True) == pytest.approx(
        exact, rel=1e-5
    )


def test_varying_flattening_matches_quadrature():
    def evaluate_integrand(w, r):
        q = 0.9 - 0.3 * np.exp(1 - np.hypot(r, 12) / 12)
        return r**2 * (r**2 * (1 + (q**-2 - 1) * w**2) / 64) ** -1.75

    params = {"slope": 3.5, "q": 0.6, "q_outer": 0.9, "r_q": 12.0}
    exact = 4 * np.pi * dblquad(evaluate_integrand, 3, 40, 0, 1)[0]
    assert compute_integral(params, SHELL, flattening="varying") == pytest.approx(exact, rel=1e-5)


def test_polar_cone_matches_quadrature():
    """With the Sun in the plane, ∫ d² / r² has a closed form along each line of sight."""

    def integrate_sightline(lon, lat):
        p, h = 8 * np.cos(lat) * np.cos(lon), 8 * np.sqrt(1 - (np.cos(lat) * np.cos(lon)) ** 2)
        antiderivatives = [
            x + p * np.log(x**2 + h**2) + (p**2 - h**2) / h * np.arctan(x / h) for x in (5 - p, 60 - p)
        ]
        return 64 * np.diff(antiderivatives)[0] * np.cos(lat)

    exact = dblquad(integrate_sightline, np.radians(50), np.pi / 2, 0, 2 * np.pi)[0]
    assert compute_integral(
        {"slope": 2.0, "q": 1.0}, [make_cone(0, 90, 40, distance=[5, 60])]
    ) == pytest.approx(exact, rel=1e-5)


@pytest.mark.parametrize(
    ("fields", "masks", "area"),
    [
        ([make_cone(20, 35, 25, "icrs")], None, compute_cap_area(25)),
        ([make_cone(5, 3, 0.2)], None, compute_cap_area(0.2)),
        ([make_box([-50, 59], [-1.25, 1.25])], None, compute_band_area(109, -1.25, 1.25)),
        ([make_box([310, 59], [-1.25, 1.25])], None, compute_band_area(109, -1.25, 1.25)),
        ([make_box([100, 20], [-30, 90])], None, compute_band_area(280, -30, 90)),
        ([make_box([0, 60], [0, 30]), make_box([30, 90], [0, 30])], None, compute_band_area(90, 0, 30)),
        (
            [make_cone(100, 20, 20), make_cone(100, 45, 20, completeness=0.5)],
            None,
            1.5 * compute_cap_area(20) - 0.5 * compute_overlap_area(20, 25),
        ),
        ([{"all_sky": True, "min_abs_b": 30, "distance": [0, 30]}], None, 2 * np.pi),
        (
            [make_cone(0, 90, 60)],
            [
                {"cone": {"frame": "galactic", "lon": 10, "lat": 50, "radius": 3}},
                {"stream": {"frame": "galactic", "start": [180, 40], "end": [180, 80], "width": 6}},
            ],
            compute_cap_area(60) - compute_cap_area(3) - compute_band_area(40, -3, 3),
        ),
    ],
)
def test_footprints_have_their_exact_volumes(fields, masks, area):
    assert compute_integral(UNIFORM_PARAMS, fields, masks=masks) == pytest.approx(area * 9000, rel=1e-5)


def test_magnitude_completeness_matches_quadrature():
    field = make_cone(
        0, 90, 30, magnitude=[15.5, 25], completeness={"magnitude": [16.5, 17.5], "value": [1, 0.2]}
    )
    radial_integral = quad(
        lambda d: d**2 * np.interp(5 * np.log10(d) + 10.5, [16.5, 17.5], [1, 0.2]),
        10,
        10**1.4,
        points=[10**1.2],
    )
    assert compute_integral(UNIFORM_PARAMS, [field], absolute_magnitude=0.5) == pytest.approx(
        compute_cap_area(30) * radial_integral[0], rel=1e-5
    )


def test_completeness_function_matches_closed_form():
    field = make_cone(
        0, 90, 90, completeness=lambda lon, lat, d: np.abs(np.sin(np.radians(lat))) * np.exp(-d / 10)
    )
    assert compute_integral(UNIFORM_PARAMS, [field]) == pytest.approx(np.pi * 2000 * gammainc(3, 3), rel=1e-5)


def test_errors_scatter_stars_into_the_volume():
    """A uniform density gains the Malmquist factor exp(9σ²/2)."""
    integral = compute_integral(UNIFORM_PARAMS, [make_cone(0, 90, 30)], error=0.1, level=1)
    assert integral == pytest.approx(compute_cap_area(30) * 9000 * np.exp(0.045), rel=1e-5)


@pytest.mark.parametrize("layout", ["RING", "NESTED", "partial", "NUNIQ", "RANGE"])
def test_every_map_layout_gives_expected_volume(tmp_path, layout):
    grid = HEALPix(8, order="nested")
    pixels = np.arange(64, 104)
    values = np.ones(40) if layout in ("NUNIQ", "RANGE") else np.linspace(0.2, 1, 40)
    full_map = np.full(grid.npix, -1.6375e30)
    full_map[grid.nested_to_ring(pixels) if layout == "RING" else pixels] = values
    columns = {
        "partial": {"PIXEL": pixels, "SIGNAL": values},
        "NUNIQ": {"UNIQ": np.array([16 + 4, 16 + 5, 64 + 24, 64 + 25])},
        "RANGE": {"RANGE": np.array([64, 104]) * 4**26},
    }.get(layout, {"T": full_map})
    table = fits.BinTableHDU(np.rec.fromarrays(list(columns.values()), names=list(columns)))
    table.header.update(ORDERING="NESTED" if layout == "partial" else layout, NSIDE=8, COORDSYS="C")
    table.writeto(tmp_path / "map.fits")
    fields = [{"map": str(tmp_path / "map.fits"), "distance": [0, 30]}]
    assert compute_integral(UNIFORM_PARAMS, fields) == pytest.approx(
        values.sum() * np.pi / 192 * 9000, rel=1e-5
    )
    centres = SkyCoord(*grid.healpix_to_lonlat(np.arange(grid.npix))).galactic
    completeness = Survey.from_options(MODEL.resolve_options({"fields": fields})).compute_sky_completeness(
        unit_vectors(centres.l.deg, centres.b.deg)
    )
    assert np.allclose(completeness[0, pixels], values) and completeness.sum() == pytest.approx(values.sum())
