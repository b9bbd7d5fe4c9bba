"""Compares the caller's kernel with a fresh import of it."""

from collections.abc import Iterator

from moecheck._identity.snapshot import Snapshot
from moecheck._identity.value import UNDEFINED, Value


def first_difference(callers: Snapshot, fresh: Snapshot) -> str | None:
    """Names a thing that differs. The caches and counters that the kernel's own calls fill do not count."""

    def differences(path: str, name: str, theirs: Value, ours: Value) -> Iterator[str]:
        if ours.kind == "undefined" and theirs.kind == "module":
            return  # a submodule that only the caller has imported so far
        is_own_state = name in fresh.state and ours.kind in ("blank", "undefined")
        if is_own_state and fresh.code.issuperset(theirs.code()):
            return
        if (theirs.label, theirs.kind) != (ours.label, ours.kind):
            yield path
        for part in theirs.parts | ours.parts:
            inner = path + part if part.startswith("[") else f"{path}.{part}"
            yield from differences(
                inner, part, theirs.parts.get(part, UNDEFINED), ours.parts.get(part, UNDEFINED)
            )

    for path in differences("", "", callers.kernel, fresh.kernel):
        return f"its {path.lstrip('.') or 'code'}"
    for scope, values in callers.scopes.items():
        # A patched function may have ended up in a cache too, and its own name says more.
        for name, value in sorted(values.items(), key=lambda item: item[0] in fresh.state):
            # One side reaches a name that the other does not only through something that differs.
            for path in differences(name, name, value, fresh.scopes.get(scope, {}).get(name, value)):
                return f"{path} in {scope}"
    return next((name for name, patch in callers.patches.items() if fresh.patches.get(name) != patch), None)
