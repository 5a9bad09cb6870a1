import pytest

from astroinfer.api import setup
from astroinfer.tables.read import read_data
from astroinfer.tables.roles import Role


@pytest.fixture(scope="session")
def roles():
    return (
        Role("time", ("bjd", "hjd", "jd", "jdb", "rjd", "mjd", "t", "date"), kind="time", unit="d"),
        Role(
            "rv",
            ("vrad", "mnvel", "vel", "rvel", "radial_velocity"),
            unit="m/s",
            measured=True,
            error_aliases=("svrad", "errvel", "error", "err"),
            suspect=(0.15, "km/s"),
            suspect_range=(10, 1000),
        ),
        Role("instrument", ("inst", "tel"), kind="label", required=False, per_file=True),
    )


@pytest.fixture
def read(tmp_path, roles):
    """Read texts or bytes as the files a.txt, b.txt, ..."""

    def read_contents(*contents, roles=roles, **options):
        paths = [tmp_path / f"{name}.txt" for name in "abcd"[: len(contents)]]
        for path, content in zip(paths, contents, strict=True):
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_data(paths, roles, **options)

    return read_contents


@pytest.fixture(scope="session")
def models():
    return setup.load_registry().models


@pytest.fixture
def read_rv(tmp_path, models):
    """Read texts or bytes with the roles of the installed rv model."""

    def read_contents(*contents, **options):
        paths = [tmp_path / f"{name}.txt" for name in "abcd"[: len(contents)]]
        for path, content in zip(paths, contents, strict=True):
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_data(paths, models["rv"].roles, **options)

    return read_contents
