"""Install and remove plugins. First-party ones come from where the core came from, never from an index."""

import json
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from importlib import metadata, util
from pathlib import Path
from urllib.parse import urlsplit

from astroinfer.errors import InputError, create_unknown_name_error

CORE = "astroinfer"
FIRST_PARTY: dict[str, tuple[str, ...]] = {
    "rv": ("rv",),
    "isochrone": ("isochrone", "cluster"),
    "extinction": ("extinction",),
    "halo": ("halo",),
}
"""The models of each first-party plugin."""

_SOURCE_HINT = "a clone of the repository, its git URL (git+https://...), or a directory of wheels"


def install(specs: Sequence[str], source: str | None = None, editable: bool = False) -> None:
    """Install plugins into the running environment.

    Parameters
    ----------
    specs
        First-party plugins (``rv``, ``astroinfer-rv``, or ``all``), or anything that pip accepts.
    source
        The location of first-party plugins: a clone, a git URL or a directory of wheels. By default, the
        core's installation source.
    editable
        Whether to install directories in editable mode.
    """
    if not specs:
        raise InputError(f"Name a plugin to install: {', '.join(FIRST_PARTY)}, all, or a package.")
    names = list(dict.fromkeys(name for spec in specs for name in _match_first_party(spec)))
    arguments = [
        argument
        for spec in specs
        if not _match_first_party(spec)
        for argument in ["--editable"] * editable + [spec]
    ]
    if source is not None and not names:
        raise InputError(
            f"--from applies only to first-party plugins ({', '.join(FIRST_PARTY)}). Leave it out."
        )
    if names:
        location, is_core_editable = (source, False) if source is not None else _get_core_origin()
        for name in names:
            arguments += _build_requirement(name, location, editable or is_core_editable)
    # Pinning the core stops pip from resolving it on an index, where its name is not ours.
    with tempfile.TemporaryDirectory() as directory:
        constraints = Path(directory, "constraints.txt")
        constraints.write_text(f"{CORE}=={_get_core_distribution().version}\n", encoding="utf-8")
        _run_installer("install", ["--constraint", str(constraints), *arguments])


def uninstall(name: str) -> None:
    """Remove the plugin `name`, given as it is listed or by its distribution's name."""
    installed = {
        entry_point.name: entry_point.dist.name
        for entry_point in metadata.entry_points(group=CORE)
        if entry_point.dist
    }
    installed = {
        plugin: distribution
        for plugin, distribution in installed.items()
        if _normalise_name(distribution) != CORE
    }
    for plugin, distribution in installed.items():
        if _normalise_name(name) in (_normalise_name(plugin), _normalise_name(distribution)):
            return _run_installer("uninstall", [distribution])
    raise create_unknown_name_error("installed plugin", name, installed)


def _normalise_name(name: str) -> str:
    """Normalise a distribution name as PEP 503 does."""
    return re.sub(r"[-_.]+", "-", name.strip()).lower()


def _match_first_party(spec: str) -> list[str]:
    """Return the first-party plugins that `spec` names, if any."""
    if _normalise_name(spec) == "all":
        return list(FIRST_PARTY)
    if (name := _normalise_name(spec).removeprefix(f"{CORE}-")) in FIRST_PARTY:
        return [name]
    requirement_match = re.fullmatch(r"([\w.-]+)\s*(\[.*\])?\s*([<>=!~;(].*)?", spec.strip())
    if requirement_match and _normalise_name(requirement_match[1]) in (
        CORE,
        *(f"{CORE}-{name}" for name in FIRST_PARTY),
    ):
        raise InputError(
            f"'{spec}' would be looked for on a package index, where this project is not published. "
            f"Give a plugin's bare name ({', '.join(FIRST_PARTY)}); --from SOURCE chooses its version."
        )
    return []


def _get_core_distribution() -> metadata.Distribution:
    try:
        return metadata.distribution(CORE)
    except metadata.PackageNotFoundError as error:
        raise InputError(f"{CORE} is not installed here. Run 'pip install .' in its clone first.") from error


def _get_core_origin() -> tuple[str, bool]:
    """Return the core's installation source (PEP 610), and whether the installation is editable."""
    record = json.loads(_get_core_distribution().read_text("direct_url.json") or "{}")
    url = record.get("url", "")
    if vcs := record.get("vcs_info"):
        return f"{vcs['vcs']}+{url}@{vcs['commit_id']}", False
    if url.startswith("file:") and "dir_info" in record:
        return url, bool(record["dir_info"].get("editable"))
    if url.startswith("file:") and url.endswith(".whl"):
        return url.rpartition("/")[0], False
    raise InputError(
        f"There is no record of a location that holds {CORE}'s plugins. Add --from with {_SOURCE_HINT}."
    )


def _build_requirement(name: str, location: str, editable: bool) -> list[str]:
    """Return the installer's arguments for the first-party plugin `name` at `location`."""
    from urllib.request import url2pathname

    location = re.sub(r"^(\w+@[\w.-]+):", r"ssh://\1/", location)  # git's short form of an ssh address
    if re.match(r"git\+|(https?|ssh|git)://", location):
        url = location.removeprefix("git+").partition("#")[0]
        return [f"git+{url}#subdirectory=plugins/{name}"]  # Older pips refuse "NAME @ git+file:///..."
    path = url2pathname(urlsplit(location).path) if location.startswith("file:") else location
    directory = Path(path).expanduser().resolve()
    if (directory / "plugins" / name / "pyproject.toml").is_file():
        return ["--editable"] * editable + [str(directory / "plugins" / name)]
    wheel_pattern = f"{CORE}_{name.replace('-', '_')}-{_get_core_distribution().version}-*.whl"
    if wheels := sorted(directory.glob(wheel_pattern)):
        return [str(wheels[-1])]
    problem = (
        f"holds neither plugins/{name} nor {wheel_pattern}" if directory.is_dir() else "is not a directory"
    )
    raise InputError(f"{directory} {problem}. Use --from with {_SOURCE_HINT}.")


def _run_installer(action: str, arguments: Sequence[str]) -> None:
    """Run pip, or uv in an environment without it, with its output on standard error."""
    if util.find_spec("pip"):
        command = [sys.executable, "-m", "pip", action, *["--yes"] * (action == "uninstall")]
    elif uv := shutil.which("uv"):
        command = [uv, "pip", action, "--python", sys.executable]
    else:
        raise InputError(
            f"Neither pip nor uv is available. Run '{sys.executable} -m ensurepip' and try again."
        )
    try:
        status = subprocess.run([*command, *arguments], stdout=2, check=False).returncode
    except OSError as error:
        raise InputError(
            f"{command[0]} could not be started: {error}. Check that it is installed."
        ) from error
    if status:
        hint = f" A plugin must accept the installed {CORE} {_get_core_distribution().version}." * (
            action == "install"
        )
        raise InputError(
            f"The installer failed with status {status}; its output above gives the cause.{hint}"
        )
