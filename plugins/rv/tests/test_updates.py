"""Updates inherit units and columns; one settings file serves every planet count."""

from functools import partial

import numpy as np
import pytest
from astropy import units as u
from astropy.table import Table

import astroinfer
from astroinfer.api import setup
from astroinfer.errors import InputError
from astroinfer_rv.model.priors import PARAMETER_DESCRIPTIONS

fit_white_noise = partial(astroinfer.fit, "rv", noise="white", trend=0, stability=False)

SETTINGS = {"seed": 1, "ess": 100, "sampler": "laplace"}


def write_velocities(path, first_day, header="bjd,rv,corrected,err,inst", shift=0.0, label="A"):
    """Write 8 rows whose column ``corrected`` is near 2, and whose column ``rv`` is near 7."""
    values = 2 + shift + 0.01 * np.sin(np.arange(8) + first_day)
    rows = (f"{2455000.5 + first_day + 3 * i},{x + 5},{x},0.01,{label}" for i, x in enumerate(values))
    path.write_text("\n".join([header, *rows]) + "\n")
    return path


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    path = write_velocities(tmp_path_factory.mktemp("first") / "first.csv", 0)
    columns = {"rv": "corrected", "rv_error": "err"}
    return fit_white_noise(path, planets=0, columns=columns, units={"rv": "km/s"}, **SETTINGS)


def test_a_chain_of_updates_inherits_units_and_columns(run, tmp_path):
    for first_day in (30, 60):
        path = write_velocities(tmp_path / f"{first_day}.csv", first_day)
        run = astroinfer.load(
            astroinfer.update(run, path, output=tmp_path / f"{first_day}.nc", **SETTINGS).path
        )
    np.testing.assert_allclose(run.data.columns["rv"], np.full(24, 2000), atol=11)
    np.testing.assert_allclose(run.data.columns["rv_error"], 10)


def test_an_update_inherits_a_declared_unit_and_stops_if_units_were_mixed(tmp_path):
    def write_table(first_day, name):
        return write_velocities(tmp_path / f"{first_day}.csv", first_day, f"bjd,snr,{name},err,inst")

    first = fit_white_noise(write_table(0, "rv (km/s)"), planets=0, **SETTINGS)
    second = astroinfer.update(first, write_table(30, "rv"), **SETTINGS)
    np.testing.assert_allclose(second.data.columns["rv"], 2000, atol=11)
    in_metres = {"bjd": [2455100.5], "rv": [2000] * u.m / u.s, "err": [10] * u.m / u.s, "inst": ["A"]}
    mixed = astroinfer.update(second, in_metres, **SETTINGS)
    with pytest.raises(InputError, match="--unit rv="):
        astroinfer.update(mixed, {"bjd": [2455110.5], "rv": [2.0], "err": [0.5], "inst": ["A"]}, **SETTINGS)


def test_new_data_without_the_runs_column_are_matched_by_name(run):
    updated = astroinfer.update(
        run, {"bjd": [2455100.5], "rv": [2.0], "err": [0.01], "inst": ["A"]}, **SETTINGS
    )
    assert updated.data.columns["rv"][-1] == 2000 and "lack the run's column" in " ".join(updated.data.notes)


@pytest.mark.parametrize(("label", "time_shift"), [("A", 0), ("new_pipeline", 0), ("A", 69 / 86400)])
def test_re_reduced_velocities_stop_an_update(run, tmp_path, label, time_shift):
    path = write_velocities(tmp_path / "again.csv", time_shift, shift=0.003, label=label)
    with pytest.raises(InputError, match="different values at 8 of the run's epochs"):
        astroinfer.update(run, path, **SETTINGS)


def test_one_settings_file_serves_every_count(run):
    def resolve_priors(planet_count, user_priors):
        settings = setup.load_settings(None, options={"planets": planet_count}, priors=user_priors)
        table = {name: run.data.columns[name] for name in ("time", "rv", "rv_error")}
        return setup.build_problem(setup.load_registry(), "rv", [table], settings).priors

    user_priors = {
        "period[0]": "Uniform(1, 9)",
        "period[1]": "Uniform(9, 99)",
        "k": "Uniform(0, 9)",
        "jitter": 1,
    }
    assert list(resolve_priors(0, user_priors)) == ["jitter"]
    assert list(resolve_priors(1, user_priors)) == ["period[0]", "k", "jitter"]
    assert list(resolve_priors(1, {"period[1]": 3})) == ["period[1]"]  # left for the unknown-name error
    table = {"time": [1.0, 2, 4, 7], "rv": [1.0, -2, 3, 0], "rv_error": [2.0] * 4}
    fitted = fit_white_noise(table, planets=0, priors={"period": 3, "ecc": 0}, **SETTINGS)
    assert "period, ecc are not used" in " ".join(fitted.summary().notes)


def test_a_batch_keeps_the_readers_notes():
    table = {"time": [1.0, 2, 4, 7], "rv": [1.0, -2, 3, 0], "rv_error": [2.0] * 4}
    result = astroinfer.batch("rv", table, planets=0, noise="white", trend=0, workers=1, **SETTINGS)
    assert "m/s is assumed" in result.table["notes"][0] and "m/s is assumed" in result.notes[0]


def test_astropy_reads_every_unit_back(tmp_path):
    from astroinfer.tables.write import write_table

    units = {name: unit for name, unit, _ in PARAMETER_DESCRIPTIONS if unit}
    write_table({name: np.ones(1) for name in units}, tmp_path / "draws.ecsv", units)
    table = Table.read(tmp_path / "draws.ecsv")
    assert table["msini[i]"].unit == u.M_earth
    assert not any(isinstance(column.unit, u.UnrecognizedUnit) for column in table.columns.values())


def test_column_may_be_list_of_quantities():
    velocities = [1 * u.km / u.s, 2 * u.km / u.s, 500 * u.m / u.s]
    table = {"time": [1.0, 2, 4], "rv": velocities, "rv_error": [0.1 * u.km / u.s] * 3}
    model, settings = setup.load_registry().models["rv"], setup.load_settings(None)
    data = setup.read_dataset(model, [table], settings)
    assert data.columns["rv"].tolist() == [1000, 2000, 500]
    assert data.columns["rv_error"].tolist() == [100] * 3
    with pytest.raises(InputError, match="incompatible units"):
        setup.read_dataset(model, [table | {"rv": [*velocities[:2], 3 * u.kg]}], settings)


def test_an_update_inherits_an_inferred_instrument_column():
    first = {
        "bjd": 2455000.5 + np.arange(8),
        "rv": np.arange(8) % 3,
        "err": np.ones(8),
        "Dataset": list("AB" * 4),
    }
    run = fit_white_noise(first, planets=0, **SETTINGS)
    updated = astroinfer.update(
        run, {"bjd": [2455100.5], "rv": [1], "err": [1], "Dataset": ["B"]}, **SETTINGS
    )
    assert updated.data.columns["instrument"].tolist() == list("AB" * 4 + "B")
