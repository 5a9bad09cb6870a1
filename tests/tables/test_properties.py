"""Any text gives a result or an InputError, and extreme shapes take memory in proportion to their size."""

import tracemalloc
from contextlib import suppress

import numpy as np
import pytest
from astropy import units as u
from hypothesis import given, settings
from hypothesis import strategies as st

from astroinfer.errors import InputError
from astroinfer.model.priors import parse_prior
from astroinfer.tables.read import read_data
from astroinfer.tables.text import read_text
from astroinfer.tables.units import find_units, parse_unit

seeded_settings = settings(max_examples=200, derandomize=True, deadline=None, database=None)


def join_fragments(fragments, max_size=12):
    return st.lists(st.sampled_from(fragments) | st.text(max_size=2), max_size=max_size).map("".join)


def assert_table_or_input_error(text, roles):
    with suppress(InputError):
        data = read_data([read_text("t", text, {"time", "rv", "err"}.__contains__)], roles)
        assert len(data) and all(np.isfinite(data.columns[name]).all() for name in ("time", "rv", "rv_error"))
        assert (data.columns["rv_error"] > 0).all()


LAYOUT_FRAGMENTS = [
    *("time", "rv", "err", "time,rv,err\n", "1.5,2,3\n", "1 2 3\n", "2.5", "-999", "1e400", "(km/s)", "---"),
    *',;\t|"#&\n ',
    *(
        "\\\\",
        "\\begin{tabular}{c}",
        "\\pm",
        "# %ECSV 1.0\n",
        "Byte-by-byte Description",
        "#---Details of Columns",
    ),
]
UNIT_FRAGMENTS = [*"km s / ^ - 1 10 ** ( ) [ ] { } $ \\ . e 999 mag dex log sqrt deg % 0".split(" "), " "]  # noqa: SIM905
DATE_FRAGMENTS = ["2024", "0001", "9999", "01", "13", "31", "Jan", "PM", " HST", "+01:00", *"-/.:TZ "]
PRIOR_FRAGMENTS = ["Normal", "Uniform", "LogUniform", "Beta", "low=", "1e999", "inf", "pi", *"(),-01.[]*/ "]


@seeded_settings
@given(join_fragments(LAYOUT_FRAGMENTS, 25))
def test_any_layout(roles, text):
    assert_table_or_input_error(text, roles)


@seeded_settings
@given(join_fragments(UNIT_FRAGMENTS))
def test_any_unit(roles, text):
    units = [parse_unit(text, "m/s"), *(mention.unit for mention in find_units(text, "m/s"))]
    assert all(unit is None or unit.is_equivalent(u.m / u.s) for unit in units)
    assert_table_or_input_error(f"# {text}\ntime,rv ({text}),err\n1.5,2,3\n", roles)


@seeded_settings
@given(join_fragments(DATE_FRAGMENTS), join_fragments(DATE_FRAGMENTS))
def test_any_date(roles, first, second):
    assert_table_or_input_error(f"time,rv,err\n2024-01-{first},2,3\n{second},2,3\n", roles)


@seeded_settings
@given(join_fragments(PRIOR_FRAGMENTS) | join_fragments(PRIOR_FRAGMENTS).map("Normal({})".format))
def test_any_prior(text):
    with suppress(InputError):
        prior = parse_prior(text)
        assert str(parse_prior(str(prior))) == str(prior)


ROWS = "".join(f"{i},{i % 7},2,a\n" for i in range(10_000))


@pytest.mark.parametrize(
    "text",
    [
        "time,rv,err,note\n" + ROWS + "," * 10**6 + "\n",
        "time,rv,err,note\n" + ROWS + "1,2,3" + "," * 10**6 + "\n",
        "time,rv,err,note" + "," * 10**6 + "\n" + ROWS,
        "time,rv,err,note\n" + ROWS + "-1,2,3," + "x" * 20_000 + "\n",
        "# note" + " " * 10**5 + "x\ntime,rv,err,note\n" + ROWS,
    ],
    ids=["empty row", "padded row", "padded header", "long cell", "long comment"],
)
def test_memory_is_linear_in_the_file(read, text):
    tracemalloc.start()
    try:
        assert len(read(text)) >= 10_000
        assert tracemalloc.get_traced_memory()[1] < 50e6
    finally:
        tracemalloc.stop()


def test_a_label_past_the_limit_is_refused(read):
    with pytest.raises(InputError, match="line 10002, column 'tel'.*over 200 characters"):  # noqa: RUF043
        read("time,rv,err,tel\n" + ROWS + "-1,2,3," + "x" * 20_000 + "\n")
