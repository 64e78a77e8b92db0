"""The component registry, and functions named as `module:function`."""

import json
import math

import pytest

from gpl.errors import ConfigError
from gpl.utils.registry import Registry, import_function

ENTRY_POINT_GROUP = "gpl.test_components"


@pytest.fixture
def registry():
    return Registry("component", ENTRY_POINT_GROUP)


@pytest.fixture
def installed_plugin(tmp_path, monkeypatch):
    """Put a distribution with one valid and one broken entry point on `sys.path`."""
    metadata_directory = tmp_path / "plugin-1.0.dist-info"
    metadata_directory.mkdir()
    (metadata_directory / "METADATA").write_text("Name: plugin\nVersion: 1.0\n")
    lines = [f"[{ENTRY_POINT_GROUP}]", "square-root = math:sqrt", "broken = missing_module:component"]
    (metadata_directory / "entry_points.txt").write_text("\n".join(lines))
    monkeypatch.syspath_prepend(tmp_path)


def test_decorator_registers_the_component_and_returns_it(registry):
    assert registry.register("encode-json")(json.dumps) is json.dumps
    assert "encode-json" in registry
    assert registry.get("encode-json") is json.dumps


def test_lookup_ignores_case_and_underscores(registry):
    registry.register("encode-json")(json.dumps)
    assert registry.resolve_name(" Encode_JSON ") == "encode-json"
    assert registry.get("ENCODE_JSON") is json.dumps


def test_exact_spelling_selects_between_similar_names(registry):
    registry.register("a-b")(json.dumps)
    registry.register("a_b")(json.loads)
    assert registry.get("a_b") is json.loads
    assert registry.find_name("A-B") is None


def test_unknown_name_lists_the_choices(registry):
    registry.register("encode")(json.dumps)
    registry.register("decode")(json.loads)
    assert registry.find_name("missing") is None
    with pytest.raises(ConfigError, match=r"Unknown component 'missing'\. Choose from: encode, decode"):
        registry.get("missing")


def test_only_the_same_module_can_replace_a_component(registry):
    registry.register("name")(json.dumps)
    registry.register("name")(json.loads)
    with pytest.raises(ConfigError, match="already registered by json"):
        registry.register("name")(math.sqrt)
    assert registry.get("name") is json.loads


def test_broken_entry_point_raises_only_when_requested(installed_plugin, registry):
    registry.register("encode")(json.dumps)
    assert registry.names == ["encode", "square-root", "broken"]
    assert registry.resolve_name("Broken") == "broken"
    assert registry.get("square_root") is math.sqrt
    with pytest.raises(ConfigError, match=r"Cannot import the component 'broken'.*missing_module"):
        registry.get("broken")


def test_function_is_imported_by_name():
    assert import_function("math:sqrt", "cost") is math.sqrt


@pytest.mark.parametrize(
    ("name", "expected_message"),
    [
        ("missing_module:function", "Cannot import the cost"),
        ("math:missing_function", "Cannot import the cost"),
        ("not a name", "Cannot import the cost"),
        ("math:pi", "is not a function"),
    ],
)
def test_invalid_function_name_raises(name, expected_message):
    with pytest.raises(ConfigError, match=expected_message):
        import_function(name, "cost")
