"""Generating a new plugin from the directory ``template``."""

import re
from importlib.metadata import version
from pathlib import Path
from string import Template

from astroinfer.errors import InputError
from astroinfer.files import PathLike, make_directory, write_atomically

_TEMPLATE_DIRECTORY = Path(__file__).parent / "template"
_OUTPUT_PATHS = {
    "pyproject.toml": "pyproject.toml",
    "README.md": "README.md",
    "init.py": "$package/__init__.py",
    "plugin.py": "$package/plugin.py",
    "example.csv": "$package/cases/example.csv",
    "example.toml": "$package/cases/example.toml",
    "test_plugin.py": "tests/test_plugin.py",
}


def write_plugin_template(name: str, directory: PathLike | None = None) -> Path:
    """Write the template of ``astroinfer-NAME`` into `directory` (by default of that name); return it."""
    if not re.fullmatch(r"[a-z][a-z0-9]*([-_][a-z0-9]+)*", name) or len(name) > 40:
        raise InputError(
            f"'{name}' cannot name a plugin. Use up to 40 lower-case letters, digits and hyphens, starting "
            "with a letter, as in light-curve."
        )
    substitutions = {
        "name": name,
        "package": f"astroinfer_{name.replace('-', '_')}",
        "version": version("astroinfer"),
    }
    directory = Path(f"astroinfer-{name}" if directory is None else directory).expanduser()
    if directory.exists() and not (directory.is_dir() and not any(directory.iterdir())):
        raise InputError(f"{directory} already exists. Name a new or empty directory with -o.")
    for source, target in _OUTPUT_PATHS.items():
        path = directory / Template(target).substitute(substitutions)
        text = Template((_TEMPLATE_DIRECTORY / f"{source}.in").read_text(encoding="utf-8")).substitute(
            substitutions
        )
        make_directory(path.parent)
        with write_atomically(path) as temporary_path:
            temporary_path.write_text(text, encoding="utf-8")
    return directory
