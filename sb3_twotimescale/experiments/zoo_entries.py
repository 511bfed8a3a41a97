"""Convert an entry of a zoo config to study settings. Python expressions are parsed and never evaluated."""

import ast
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from sb3_twotimescale.experiments.parsing import add_error_prefix, read_yaml, to_dict, to_json_value
from sb3_twotimescale.zoo import CLASS_NAMES, CONFIGS, uses_default_atari_wrapper


def get_default_config_path(algo: str) -> Path:
    """Return this package's config for a ``tt_`` algorithm, and the zoo's config for any other."""
    if algo in CLASS_NAMES:
        return CONFIGS / f"{algo}.yml"
    zoo_spec = find_spec("rl_zoo3")
    if zoo_spec is None or zoo_spec.origin is None:
        raise ValueError(f"`zoo: true` for `{algo}` requires rl_zoo3. Install the `zoo` extra.")
    return Path(zoo_spec.origin).parent / "hyperparams" / f"{algo}.yml"


def read_zoo_entry(config_path: Path, env_id: str) -> tuple[dict[str, Any], object]:
    """Return the settings and the unvalidated ``n_timesteps`` that the zoo would use for ``env_id``."""
    with add_error_prefix(config_path):
        entries = to_dict("config", read_yaml(config_path))
        entry_name = env_id
        if entry_name not in entries:
            entry_name = "atari" if _is_atari(env_id) else "default"
        if entry_name not in entries:
            raise ValueError(f"no entry `{env_id}` or `{entry_name}`")

        settings = dict(to_dict(entry_name, entries[entry_name]))
        if not settings.pop("native_atari", True):
            raise ValueError(
                f"`native_atari` is false in the entry `{entry_name}`, but studies support only the native env"
            )
        if uses_default_atari_wrapper(settings):
            del settings["env_wrapper"]
        for key in ("env_wrapper", "vec_env_wrapper", "callback"):
            if settings.pop(key, None):
                raise ValueError(f"`{key}` in the entry `{entry_name}` refers to code, which studies do not execute")
        for key in ("policy_kwargs", "replay_buffer_kwargs", "normalize"):
            if isinstance(settings.get(key), str):
                with add_error_prefix(f"{entry_name}: {key}"):
                    settings[key] = _parse_expression(settings[key])
        steps = settings.pop("n_timesteps", None)
        return settings, steps


def _is_atari(env_id: str) -> bool:
    from sb3_twotimescale.atari import is_atari  # imported lazily because it imports torch

    return is_atari(env_id)


def _parse_expression(source: str) -> object:
    """Parse a string such as ``dict(net_arch=[64], activation_fn=nn.ReLU)``. Classes become their names."""
    try:
        expression = ast.parse(source.strip(), mode="eval").body
        return to_json_value(_convert_node(expression))
    except (SyntaxError, ValueError, TypeError):
        raise ValueError(f"only `dict(...)`, lists, names and literals are supported, not {source!r}") from None


def _convert_node(node: ast.expr) -> object:
    match node:
        case ast.Call(func=ast.Name(id="dict"), args=[], keywords=keywords):
            return {keyword.arg: _convert_node(keyword.value) for keyword in keywords}
        case ast.Dict(keys=keys, values=values):
            return {key and _convert_node(key): _convert_node(value) for key, value in zip(keys, values, strict=True)}
        case ast.List(elts=items) | ast.Tuple(elts=items):
            return [_convert_node(item) for item in items]
        case ast.Name(id=name) | ast.Attribute(attr=name):
            return name
    return ast.literal_eval(node)
