import pytest

from astroinfer.errors import InputError
from astroinfer.registry.discovery import Registry

PLUGIN_TEMPLATE = """
from astroinfer.sdk import Model, hookimpl

@hookimpl
def astroinfer_models():
    return [Model("{}", "", ())]
"""


@pytest.fixture
def install_plugin(tmp_path, monkeypatch):
    def install(name, source):
        (tmp_path / f"plugin_{name}.py").write_text(source)
        dist_info = tmp_path / f"plugin_{name}-1.0.dist-info"
        dist_info.mkdir()
        (dist_info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: plugin-{name}\nVersion: 1.0\n")
        (dist_info / "entry_points.txt").write_text(f"[astroinfer]\n{name} = plugin_{name}\n")
        monkeypatch.syspath_prepend(tmp_path)

    return install


def test_a_broken_plugin_disables_only_itself(install_plugin, command):
    install_plugin("absent", "import no_such_module")
    install_plugin("quitter", "raise SystemExit(1)")
    install_plugin("misspelt", PLUGIN_TEMPLATE.format("a").replace("astroinfer_models", "astroinfer_modles"))
    install_plugin("works", PLUGIN_TEMPLATE.format("transit"))
    install_plugin("zclash", PLUGIN_TEMPLATE.format("transit"))
    status = {row["name"]: row["status"] for row in command("plugins", "list", "--json").json["plugins"]}
    assert status["works"] == status["rv"] == "ok"
    assert "no_such_module" in status["absent"]
    assert "astroinfer_modles" in status["misspelt"]
    assert "SystemExit" in status["quitter"]
    assert "works already has 'transit'" in status["zclash"]
    assert {"rv", "transit"} <= set(Registry.discover().models)


def test_a_missing_first_party_model_prints_the_command():
    with pytest.raises(InputError, match="astroinfer plugins install rv"):
        Registry(()).get_provider("rv")
