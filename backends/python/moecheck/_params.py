"""Between the flat parameters of files and workers, and the dictionaries that Python code uses."""

from collections.abc import Mapping
from typing import Any


def flatten(nested: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested keys become dotted, lists become text with commas, and None is left out."""
    flat: dict[str, Any] = {}
    for key, value in nested.items():
        if isinstance(value, Mapping):
            flat.update(flatten(value, f"{prefix}{key}."))
        elif isinstance(value, list | tuple):
            flat[prefix + key] = ",".join(map(str, value))
        elif value is not None:
            flat[prefix + key] = value
    return flat


def for_kernel(flat: Mapping[str, Any], tactic: str) -> dict[str, Any]:
    """The router's keys go to params["routing"]; for the op `route` they are at the top as well."""
    routing = {key.removeprefix("routing."): v for key, v in flat.items() if key.startswith("routing.")}
    params = {key: value for key, value in flat.items() if not key.startswith("routing.")}
    if routing:
        params["routing"] = routing
    if params["op"] == "route":
        params.update(routing)
    params["tactic"] = tactic
    return params


def for_file(params: Mapping[str, Any]) -> dict[str, Any]:
    """The reverse of for_kernel()."""
    repeated = params.get("routing") or {} if params.get("op") == "route" else {}
    return flatten({k: v for k, v in params.items() if k not in ("tactic", "stages", *repeated)})
