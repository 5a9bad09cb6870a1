"""The installer's arguments, for each installation source of the core."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from astroinfer.errors import InputError
from astroinfer.registry import install as module
from astroinfer.registry.install import install, uninstall

GIT_URL = "https://example.org/astroinfer.git"


@pytest.fixture
def environment(monkeypatch):
    """A mock environment with pip, whose installer only records its commands."""
    state = SimpleNamespace(record=None, commands=[], status=0, pip=True, uv="/bin/uv", constraints=None)

    def record_command(command, stdout, check):
        assert stdout == 2
        state.commands.append(command)
        if "--constraint" in command:
            state.constraints = Path(command[command.index("--constraint") + 1]).read_text()
            state.specs = command[command.index("--constraint") + 2 :]
        return SimpleNamespace(returncode=state.status)

    core = SimpleNamespace(version="1.2", read_text=lambda name: state.record and json.dumps(state.record))
    plugin = SimpleNamespace(name="rv", dist=SimpleNamespace(name="astroinfer-rv"))
    builtin = SimpleNamespace(name="builtin", dist=SimpleNamespace(name="astroinfer"))
    packages = SimpleNamespace(distribution=lambda name: core, entry_points=lambda group: [plugin, builtin])
    monkeypatch.setattr(module, "metadata", packages)
    monkeypatch.setattr(module, "subprocess", SimpleNamespace(run=record_command))
    monkeypatch.setattr(module, "util", SimpleNamespace(find_spec=lambda name: state.pip))
    monkeypatch.setattr(module, "shutil", SimpleNamespace(which=lambda name: state.uv))
    monkeypatch.setattr(module, "FIRST_PARTY", {"rv": ("rv",)})
    return state


@pytest.fixture
def clone(tmp_path):
    (tmp_path / "my clone/plugins/rv").mkdir(parents=True)
    (tmp_path / "my clone/plugins/rv/pyproject.toml").touch()
    return tmp_path / "my clone"


@pytest.mark.parametrize("specs", [["rv"], ["Astroinfer_RV"], ["all"], ["rv", "all"]])
@pytest.mark.parametrize("editable", [False, True])
def test_install_from_clone(environment, clone, specs, editable):
    environment.record = {"url": clone.as_uri(), "dir_info": {"editable": editable}}
    install(specs)
    assert environment.commands[0][:4] == [sys.executable, "-m", "pip", "install"]
    assert environment.specs == ["--editable"] * editable + [str(clone / "plugins/rv")]
    assert environment.constraints == "astroinfer==1.2\n"


def test_install_from_git_uses_core_commit(environment):
    environment.record = {
        "url": GIT_URL,
        "vcs_info": {"vcs": "git", "commit_id": "abc", "requested_revision": "main"},
    }
    install(["rv"])
    assert environment.specs == [f"git+{GIT_URL}@abc#subdirectory=plugins/rv"]


def test_install_from_wheel_uses_core_version(environment, tmp_path):
    environment.record = {"url": (tmp_path / "astroinfer-1.2-py3-none-any.whl").as_uri(), "archive_info": {}}
    (tmp_path / "astroinfer_rv-1.3-py3-none-any.whl").touch()
    with pytest.raises(InputError, match=r"neither plugins/rv nor astroinfer_rv-1\.2-"):
        install(["rv"])
    (tmp_path / "astroinfer_rv-1.2-py3-none-any.whl").touch()
    install(["rv"])
    assert environment.specs == [str(tmp_path / "astroinfer_rv-1.2-py3-none-any.whl")]


@pytest.mark.parametrize(
    ("source", "url"),
    [
        (GIT_URL, GIT_URL),
        (f"git+{GIT_URL}@v1", f"{GIT_URL}@v1"),
        ("git@example.org:a/b.git", "ssh://git@example.org/a/b.git"),
    ],
)
def test_explicit_source_overrides_core_origin(environment, clone, source, url):
    environment.record = {"url": clone.as_uri(), "dir_info": {}}
    install(["rv"], source)
    assert environment.specs == [f"git+{url}#subdirectory=plugins/rv"]


@pytest.mark.parametrize(
    ("specs", "source", "message"),
    [
        (["rv"], None, "Add --from"),
        (["rv"], "no/such/directory", "is not a directory"),
        (["astroinfer-rv==1.2"], None, "not published"),
        (["astroinfer[dev]"], None, "not published"),
        (["other"], ".", "only to first-party"),
        ([], None, "Name a plugin"),
    ],
)
def test_first_party_packages_are_never_requested_from_an_index(environment, specs, source, message):
    with pytest.raises(InputError, match=message):
        install(specs, source)
    assert not environment.commands


def test_third_party_specs_are_passed_unchanged(environment):
    specs = ["astroinfer-transit>=2", "./rv", "astroinfer-rv @ file:///x.whl"]
    install(specs)
    assert (environment.specs, environment.constraints) == (specs, "astroinfer==1.2\n")


def test_uv_is_used_without_pip(environment):
    environment.pip = None
    uninstall("rv")
    assert environment.commands == [
        ["/bin/uv", "pip", "uninstall", "--python", sys.executable, "astroinfer-rv"]
    ]
    environment.uv = None
    with pytest.raises(InputError, match="ensurepip"):
        install(["other"])


def test_a_failure_is_reported(environment):
    environment.status = 1
    with pytest.raises(InputError, match="failed with status 1"):
        install(["other"])


def test_only_plugins_are_uninstalled(environment):
    for name in ("numpy", "astroinfer", "builtin", "rvv"):
        with pytest.raises(InputError, match="Unknown installed plugin"):
            uninstall(name)
    uninstall("astroinfer_rv")
    assert environment.commands == [[sys.executable, "-m", "pip", "uninstall", "--yes", "astroinfer-rv"]]
