"""Properties of the column matcher."""

import contextlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from astroinfer.errors import InputError
from astroinfer.tables.matching import build_specs, match_columns
from astroinfer.tables.memory import wrap_table
from astroinfer.tables.read import read_data

seeded_settings = settings(max_examples=60, derandomize=True, deadline=None, database=None)
UNRELATED_NAMES = ["fwhm", "berv", "sig_fwhm", "rv_drift", "exptime", "bis_err", "snr", "rv2", "airmass"]


def create_table(names):
    return wrap_table("table", dict.fromkeys(names, (1.0,)))


def restyle_names(names):
    return st.builds(
        lambda name, case, gap, pad: pad + case(name).replace("_", gap) + pad,
        st.sampled_from(names),
        st.sampled_from([str.upper, str.lower, str.title]),
        st.sampled_from(["_", " ", "-", ".", ""]),
        st.sampled_from(["", " "]),
    )


@seeded_settings
@given(st.data())
def test_style_order_and_other_columns_do_not_matter(roles, data):
    expected = {
        "time": data.draw(restyle_names(["time", "bjd", "bjd_tdb", "mjd", "t"])),
        "rv": data.draw(restyle_names(["rv", "vrad", "radial_velocity"]))
        + data.draw(st.sampled_from(["", " (m/s)"])),
        "rv_error": data.draw(
            restyle_names(["e_rv", "rv_err", "sig_rv", "svrad", "radial_velocity_uncertainty"])
        ),
    }
    names = data.draw(
        st.permutations([*expected.values(), *data.draw(st.sets(st.sampled_from(UNRELATED_NAMES)))])
    )
    actual, notes = match_columns(create_table(names), build_specs(roles), {})
    assert {role: names[i] for role, i in actual.items()} == expected
    assert not notes


@seeded_settings
@given(st.lists(st.text(max_size=12) | restyle_names(["t", "rv", "err", "vel"]), max_size=6, unique=True))
def test_any_names_give_distinct_columns_or_a_message(roles, names):
    with contextlib.suppress(InputError):
        actual, _ = match_columns(create_table(names), build_specs(roles), {})
        assert len(set(actual.values())) == len(actual) >= 3


def test_the_error_named_after_the_chosen_column_wins(roles):
    data = read_data(
        [{"t": [1], "rv": [1], "e_rv": [2], "drs": [3], "e_drs": [4]}], roles, columns={"rv": "drs"}
    )
    assert (data.columns["rv"][0], data.columns["rv_error"][0]) == (3, 4)


def test_the_preferred_spelling_wins_with_a_note(roles):
    actual, notes = match_columns(create_table(["date", "bjd", "rv", "err"]), build_specs(roles), {})
    assert actual["time"] == 1
    assert "'time' is the column 'bjd', not 'date'" in notes[0]


@pytest.mark.parametrize(
    ("name", "factor"),
    [
        ("RV (KM/S)", 1e3),
        ("rv_kms", 1e3),
        ("rv_km_s", 1e3),
        ("RV km/s", 1e3),
        ("RV [m s⁻¹]", 1),
        ("rv (ms-1)", 1),
        ("rv_cmps", 0.01),
        ("RV in km/sec", 1e3),
    ],
)
def test_units_in_names(roles, name, factor):
    data = read_data([{"jd": [1], name: [1], "err": [1]}], roles)
    assert (data.columns["rv"][0], data.columns["rv_error"][0]) == (factor, factor)
    assert ["converted to m/s" in note for note in data.notes] == [True] * (factor != 1)


@seeded_settings
@given(st.data())
def test_every_model_finds_its_roles_under_any_of_their_names(models, data):
    roles = data.draw(st.sampled_from([model for model in models.values() if model.roles])).roles
    specs, expected = build_specs(roles), {}
    for role in [item for item in roles if item.required] or [data.draw(st.sampled_from(roles))]:
        expected[role.name] = data.draw(restyle_names([role.name, *role.aliases]))
        if role.measured:
            expected[f"{role.name}_error"] = data.draw(restyle_names([f"{role.name}_err", f"e_{role.name}"]))
    names = data.draw(st.permutations([*expected.values(), "remarks"]))
    assert {
        role: names[i] for role, i in match_columns(create_table(names), specs, {})[0].items()
    } == expected
