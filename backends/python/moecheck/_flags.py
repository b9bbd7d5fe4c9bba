"""From the keyword options of moecheck.check to the flags of the command."""

import json
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from moecheck._params import flatten


def flags_for(options: Mapping[str, Any], folder: Path) -> list[str]:
    """A profile that is given by its fields becomes a file in `folder`."""
    flags = []
    for key, value in options.items():
        flag = "--" + key.replace("_", "-")
        if value is True:
            flags.append(flag)
        elif value is not None and value is not False:
            flags += [flag, _argument(key, value, folder)]
    return flags


def _argument(key: str, value: Any, folder: Path) -> str:
    if isinstance(value, Mapping):
        if key == "profile":
            return str(_profile_file(value, folder))
        if key == "set":
            return " ".join(f"{name}={_word(setting)}" for name, setting in flatten(value).items())
        raise ValueError(f"only profile and set take a dict, and {key} does not")
    if isinstance(value, Iterable) and not isinstance(value, str):
        return (" " if key == "set" else ",").join(map(str, value))
    return str(value)


def _word(setting: object) -> str:
    return str(setting).lower() if isinstance(setting, bool) else str(setting)


def _profile_file(fields: Mapping[str, Any], folder: Path) -> Path:
    """Named by its contents, so that a replay command or a resumed run never finds another profile there."""
    text = json.dumps({"format": 1, **flatten(fields)}, sort_keys=True)
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"profile-{zlib.crc32(text.encode()):08x}.json"
    path.write_text(text + "\n")
    return path
