"""Reads `--config`: a YAML file of flags, or a preset."""

import os
from pathlib import Path
from typing import Any

import yaml

from outrider.configs.compat.aliases import field_name, spelling
from outrider.configs.errors import ConfigError
from outrider.configs.flag_values import read_scalar, read_switch
from outrider.configs.server_settings import KEY_FIELDS

PRESETS = Path(__file__).parents[1] / "presets"
_YAML_NULL, _YAML_BOOL = "tag:yaml.org,2002:null", "tag:yaml.org,2002:bool"


def read_settings_file(path: Path) -> dict[str, Any]:
    """Reads a YAML file or a preset, whose keys are flags with dashes or underscores."""
    if not os.path.exists(path):
        path = next((preset for preset in PRESETS.iterdir() if preset.stem == str(path)), path)
    try:
        # Given bytes, the parser detects UTF-16 and byte-order marks itself.
        document = yaml.compose(path.read_bytes(), yaml.SafeLoader)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except yaml.YAMLError as error:
        raise ConfigError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    if document is None or document.tag == _YAML_NULL:
        return {}
    if not isinstance(document, yaml.MappingNode):
        raise ConfigError(f"{path} must map flag names to values, as in `port: 30000`")

    values, fields = {}, set()
    for key, node in document.value:
        if (field := field_name(key.value)) in fields:
            raise ConfigError(f"{path} sets {field.replace('_', '-')} twice")
        fields.add(field)
        try:
            value = _flag_value(node)
        except RecursionError:
            raise ConfigError(f"{path}: {key.value} contains itself") from None
        # A null means the default. For a key that would be an open server, so it is refused later.
        if value is not None or field in KEY_FIELDS:
            values[spelling(key.value)] = value
    return values


def _flag_value(node: yaml.Node) -> Any:
    """The value as text, like a flag's. YAML's typing would read the revision 0123 as 83."""
    if isinstance(node, yaml.MappingNode):
        return _json_value(node)
    if isinstance(node, yaml.SequenceNode):
        return list(map(_flag_value, node.value))
    return None if node.tag == _YAML_NULL else node.value


def _json_value(node: Any) -> Any:
    """Part of a JSON flag. Numbers are read as JSON reads them, since YAML takes 1e6 for text."""
    if isinstance(node, yaml.MappingNode):
        return {str(key.value): _json_value(item) for key, item in node.value}
    if isinstance(node, yaml.SequenceNode):
        return list(map(_json_value, node.value))
    if node.tag == _YAML_BOOL:
        return read_switch(node.value)
    return None if node.tag == _YAML_NULL else node.value if node.style else read_scalar(node.value)
