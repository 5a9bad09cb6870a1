"""The bundled grid, and the readers of isochrone files."""

import numpy as np
import pytest

from astroinfer import InputError
from astroinfer_isochrone.model import grid_files
from astroinfer_isochrone.model.grid import apply_extinction, load_bundled_grid, to_fractional_index

GRID = load_bundled_grid()


def interpolate_star(grid, name, mass, age=4.6, feh=0.0):
    indices = grid.locate_stars(np.array([feh]), np.log10([age * 1e9]), np.array([mass]))
    return [grid.interpolate(coefficient, *indices)[0] for coefficient in grid.get_channel(name)]


def test_solar_model_matches_mist():
    assert interpolate_star(GRID, "teff", 1.0)[0] == pytest.approx(5849, abs=10)
    assert interpolate_star(GRID, "2mass_ks", 1.0)[0] == pytest.approx(3.215, abs=0.01)
    assert np.isnan(GRID.locate_stars(np.zeros(1), np.array([10.0]), np.array([1.5]))[2])  # long dead


def test_the_model_sun_has_the_solar_observables():
    feh, log_age = np.array([0.0]), np.log10([4.57e9])
    phase = GRID.locate_stars(feh, log_age, np.array([0.985]))
    expected = {"numax": 3090, "delta_nu": 135.1, "radius": 1, "luminosity": 1, "density": 1.41}
    for name, value in expected.items():
        assert 10 ** GRID.interpolate(GRID.get_channel(name)[0], *phase)[0] == pytest.approx(value, rel=0.03)
    # Iron has settled in the Sun, and much more in an old metal-poor turn-off star.
    assert -0.04 < interpolate_star(GRID, "feh", 1.0)[0] < 0
    assert -1.75 < interpolate_star(GRID, "feh", 0.78, age=12, feh=-1.35)[0] < -1.6


def test_extinction_coefficient_depends_on_teff_and_av():
    def compute_coefficient(mass, av):
        return apply_extinction(0, *interpolate_star(GRID, "gaia_g", mass, age=0.1)[1:3], av) / av

    assert (
        compute_coefficient(3.0, 1) > compute_coefficient(1.0, 1) + 0.08 > compute_coefficient(0.4, 1) + 0.16
    )
    assert compute_coefficient(1.0, 1) > compute_coefficient(1.0, 5) + 0.05
    assert apply_extinction(0, *interpolate_star(GRID, "bessell_v", 1.0)[1:3], 1.0) == pytest.approx(
        1, abs=0.03
    )


def get_isochrone_rows(log_age):
    indices = to_fractional_index(GRID.feh, 0.0), to_fractional_index(GRID.log_age, log_age)
    columns = {name: GRID.interpolate(column, *indices) for name, column in GRID.columns.items()}
    return columns | {"ks": GRID.interpolate(GRID.get_channel("2mass_ks")[0], *indices) + 0.25}


def format_rows(*columns):
    return "".join(
        " ".join(f"{x:.12g}" for x in row) + "\n" for row in zip(*np.broadcast_arrays(*columns), strict=True)
    )


def format_mist(age, rows):
    header = "# photometric system = 2MASS\n#  Yinit Zinit [Fe/H]\n# 0.27 0.0142 0.00\n# Av = 0.000\n"
    header += "# EEP log10_isochrone_age_yr initial_mass log_Teff log_g log_L 2MASS_Ks\n"
    return (
        header
        + format_rows(
            rows["eep"], age, rows["mass"], rows["log_teff"], rows["logg"], rows["log_l"], rows["ks"]
        )
        + "\n\n"
    )


def format_parsec(age, rows):
    label = np.select([rows["eep"] <= suffix for suffix in (454, 605, 707)], [1, 3, 4], 7)
    header = "# Photometric system: 2MASS JHKs\n# Zini MH logAge Mini logL logTe logg label Ksmag\n"
    return header + format_rows(
        0.0152, 0, age, rows["mass"], rows["log_l"], rows["log_teff"], rows["logg"], label, rows["ks"]
    )


def format_basti(age, rows):
    indices = np.interp(np.arange(2100), (0, 419, 1289, 1299, 1949, 2099), (0, 221, 296, 322, 398, 432))
    rows = {name: np.interp(indices, np.arange(433), column) for name, column in rows.items()}
    header = f"# BaSTI-IAC, 2MASS\n#  Np = 2100   [M/H] = 0.000   Age (Myr) = {10 ** (age - 6):.3f}\n"
    header += "# M/Mo(ini) M/Mo(fin) log(L/Lo) logTe Ks\n#=====\n"
    return header + format_rows(rows["mass"], rows["mass"], rows["log_l"], rows["log_teff"], rows["ks"])


def format_dartmouth(age, rows):
    rows = {name: column[:296] for name, column in rows.items()}
    header = "#MIX-LEN  Y  [Fe/H]\n# 1.938 0.27 0.00\n#**PHOTOMETRIC SYSTEM**: 2MASS\n"
    header += f"#AGE= {10 ** (age - 9):.5f} EEPS=296\n#EEP M/Mo LogTeff LogG LogL/Lo Ks\n"
    return (
        header
        + format_rows(
            np.arange(296) * 150 / 221,
            rows["mass"],
            rows["log_teff"],
            rows["logg"],
            rows["log_l"],
            rows["ks"],
        )
        + "\n"
    )


@pytest.mark.parametrize("layout", [format_mist, format_parsec, format_basti, format_dartmouth])
def test_each_file_format_round_trips(layout, tmp_path):
    text = "".join(layout(age, get_isochrone_rows(age)) for age in (9.6, 9.65, 9.7))
    (tmp_path / "models.dat").write_bytes(text.replace("\n", "\r\n").encode())
    grid = grid_files.load_grid(grid_files.parse_grid_option(tmp_path))
    for mass in (0.5, 0.9, 1.15):
        assert interpolate_star(grid, "teff", mass)[0] == pytest.approx(
            interpolate_star(GRID, "teff", mass)[0], abs=15
        )
        assert interpolate_star(grid, "logg", mass)[0] == pytest.approx(
            interpolate_star(GRID, "logg", mass)[0], abs=0.01
        )
        # The file's own band is used, and the others come from the bolometric corrections.
        assert interpolate_star(grid, "2mass_ks", mass)[0] == pytest.approx(
            interpolate_star(GRID, "2mass_ks", mass)[0] + 0.25, abs=0.02
        )
        assert interpolate_star(grid, "gaia_g", mass)[0] == pytest.approx(
            interpolate_star(GRID, "gaia_g", mass)[0], abs=0.02
        )


@pytest.mark.parametrize(
    "text",
    ["", "a,b\n1,2\n", "# a b\n1 2\n", format_basti(9.6, get_isochrone_rows(9.6))[:20_000]],
    ids=range(4),
)
def test_invalid_grid_file_raises_input_error(text, tmp_path):
    (tmp_path / "x.dat").write_text(text)
    with pytest.raises(InputError, match="cannot be read as isochrones"):
        grid_files.load_grid(grid_files.parse_grid_option(tmp_path / "x.dat"))
