"""Convert YAML and Python values to JSON values, which can be hashed, stored and sent without executing code."""

import math
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml

from sb3_twotimescale.schedules import PowerLaw

MAX_FILE_BYTES = 1_000_000
#: Limits the expansion of YAML aliases, a few of which can represent billions of values.
MAX_VALUE_COUNT = 1_000_000


class _StudyLoader(yaml.SafeLoader):
    """A safe loader that reads ``1e5`` as a float, ``010`` as 10, and keys and dates as strings.

    It rejects duplicate keys.
    """

    def check_printable(self, data: str) -> None:
        super().check_printable(data)
        match = re.search(r"^ *[\t\xa0][ \t\xa0]*[^\s#]|^[^#\n]*[:,]\xa0", data, re.MULTILINE)
        if match:
            line_number = data.count("\n", 0, match.start()) + 1
            raise ValueError(f"line {line_number} has a tab or a no-break space where YAML requires a space")

    def compose_mapping_node(self, anchor: str | None) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen_keys = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen_keys:
                    raise yaml.MarkedYAMLError(problem=f"duplicate key `{key.value}`", problem_mark=key.start_mark)
                seen_keys.add(key.value)
                key.tag = "tag:yaml.org,2002:str"
        return node

    def construct_decimal(self, node: yaml.ScalarNode) -> int | str:
        if re.fullmatch(r"[-+]?[\d_]+", node.value):
            return int(node.value.replace("_", ""))
        return node.value


_StudyLoader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), None)
_StudyLoader.add_implicit_resolver("tag:yaml.org,2002:int", re.compile(r"0\d+$"), None)
_StudyLoader.add_implicit_resolver("tag:yaml.org,2002:null", re.compile(r"None$"), None)
_StudyLoader.add_constructor("tag:yaml.org,2002:int", _StudyLoader.construct_decimal)
_StudyLoader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def parse_yaml(source: str | bytes) -> object:
    """Parse ``source`` as a JSON value. Invalid YAML raises a ``ValueError`` with a one-line message."""
    try:
        return to_json_value(yaml.load(source, _StudyLoader))
    except yaml.MarkedYAMLError as error:
        location = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        details = [text for text in (error.context, error.problem) if text]
        raise ValueError(location + ", ".join(details)) from None
    except yaml.reader.ReaderError as error:
        raise ValueError(f"not UTF-8 text ({error.reason} at position {error.position})") from None
    except RecursionError:
        raise ValueError("the YAML is nested too deeply, or an alias refers to itself") from None


def read_yaml(path: str | os.PathLike[str]) -> object:
    """Read the YAML file at ``path`` as a JSON value."""
    with Path(path).open("rb") as file:
        content = file.read(MAX_FILE_BYTES + 1)
    if len(content) > MAX_FILE_BYTES:
        raise ValueError(f"the file is larger than {MAX_FILE_BYTES:,} bytes")
    return parse_yaml(content)


def to_json_value(data: object) -> Any:
    """Copy ``data`` as dicts, lists, strings and numbers in canonical form: ``1e5`` becomes ``100000``."""
    value_count = 0

    def convert_value(value: object) -> object:
        nonlocal value_count
        value_count += 1
        if value_count > MAX_VALUE_COUNT:
            raise ValueError(f"the data has more than {MAX_VALUE_COUNT:,} values")
        if isinstance(value, PowerLaw):
            value = asdict(value)
        if hasattr(value, "tolist"):  # NumPy arrays and scalars
            value = value.tolist()
        if isinstance(value, Mapping):
            return {str(key): convert_value(item) for key, item in value.items()}
        if isinstance(value, list | tuple | range):
            return [convert_value(item) for item in value]
        if isinstance(value, float) and math.isfinite(value) and value.is_integer() and 1 < abs(value) < 2**53:
            return int(value)  # 0.0 and 1.0 remain floats, as torch's optimizers require
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if value is None or isinstance(value, str | int | float):
            return value
        raise ValueError(
            f"{value!r} is not JSON-serializable. Specify classes by name, and schedules as numbers or power laws."
        )

    return convert_value(data)


def to_list(value: object) -> list[Any]:
    """Return ``value`` if it is a list, and ``[value]`` otherwise."""
    return value if isinstance(value, list) else [value]


def to_dict(name: str, value: object) -> dict[str, Any]:
    """Return ``value`` if it is a dict, and an empty dict for ``None``.

    :param name: the key of ``value``, for the error message
    """
    if value is not None and not isinstance(value, dict):
        raise ValueError(f"`{name}` must be a mapping of `key: value` pairs, not {value!r}")
    return value or {}


def format_value(value: object) -> str:
    """Format the value of a setting for a label."""
    if isinstance(value, dict) and {"scale", "power"} <= value.keys():
        scale = format_value(value["scale"])
        offset = format_value(value.get("offset", 1))
        power = format_value(value["power"])
        return f"{scale}/(1+n/{offset})^{power}"
    if isinstance(value, float):
        return f"{value:.12g}".replace("e-0", "e-")
    return str(value)


def check_unique(name: str, values: Sequence[object]) -> None:
    """Raise a ``ValueError`` that mentions ``name`` if ``values`` is empty or has duplicates."""
    if not values:
        raise ValueError(f"`{name}` is empty")
    [(value, count)] = Counter(map(format_value, values)).most_common(1)
    if count > 1:
        raise ValueError(f"`{name}` lists {value} more than once")


@contextmanager
def add_error_prefix(prefix: str | Path) -> Iterator[None]:
    """Prepend ``prefix`` to the message of a ``ValueError`` that the block raises."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{prefix}: {error}") from None
