"""What a function's code names and writes, read from its bytecode."""

import dis
import functools
import itertools
import warnings
from collections.abc import Iterator
from pathlib import Path
from types import CodeType

_MUTATORS = frozenset({"add", "append", "appendleft", "extend", "insert", "setdefault", "update"})
_NAMED_LOADS = ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_ATTR")


def nested_code(code: CodeType) -> Iterator[CodeType]:
    """The code itself, and that of every function and comprehension in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


def names_in(code: CodeType) -> set[str]:
    """Returns the code's globals and attributes, and the strings that it may give to getattr."""
    words = (word for part in nested_code(code) for word in (*part.co_names, *part.co_consts))
    return {word for word in words if isinstance(word, str) and word.isidentifier() and word[:2] != "__"}


def imports_in(code: CodeType) -> set[tuple[int, str]]:
    """Each import statement's level and module."""
    found = set()
    for part in nested_code(code):
        steps = _steps_of(part)
        for level, step in zip(steps, steps[2:], strict=False):
            if step.opname == "IMPORT_NAME":
                found.add((level.argval, step.argval))
    return found


def written_by(code: CodeType) -> set[str]:
    """The variables, attributes and ['keys'] that it assigns, and the containers that it fills."""
    names = set()
    for part in nested_code(code):
        steps = _steps_of(part)
        for at, (before, step) in enumerate(itertools.pairwise(steps), 1):
            is_outer = step.opname == "STORE_DEREF" and step.argval in code.co_freevars
            if is_outer or step.opname in ("STORE_GLOBAL", "STORE_ATTR"):
                names.add(step.argval)
            elif step.opname in ("LOAD_ATTR", "LOAD_METHOD") and step.argval in _MUTATORS:
                names.update(_loaded_by(before))
            elif step.opname == "STORE_SUBSCR" or _starts_update_of_item(steps, at):
                names.update(_container_before(steps, at))
                if before.opname == "LOAD_CONST" and isinstance(before.argval, str):
                    names.add(f"[{before.argval!a}]")
    return names


def is_stale(code: CodeType) -> bool:
    """Whether its file was edited after the import."""
    if any(name.startswith("@py") for part in nested_code(code) for name in part.co_names):
        return False  # pytest has rewritten its assertions
    file = Path(code.co_filename)
    return file.is_file() and code not in _code_in(file.read_bytes(), code.co_filename)


@functools.lru_cache(maxsize=64)
def _code_in(source: bytes, file: str) -> list[CodeType]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return list(nested_code(compile(source, file, "exec", dont_inherit=True)))
    except (SyntaxError, ValueError):
        return []


def _steps_of(code: CodeType) -> list[dis.Instruction]:
    return [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]


def _loaded_by(step: dis.Instruction) -> list[str]:
    return [step.argval] if step.opname in _NAMED_LOADS else []


def _starts_update_of_item(steps: list[dis.Instruction], at: int) -> bool:
    """`container[key] += value` copies the container and the key."""
    copies = [(step.opname, step.arg) for step in steps[at : at + 2]]
    return steps[at].opname == "DUP_TOP_TWO" or copies == 2 * [("COPY", 2)]


def _container_before(steps: list[dis.Instruction], store: int) -> list[str]:
    """In `container[key] = value`, the container is loaded just before the steps that leave the key."""
    left = 0
    for at in range(store - 1, 0, -1):
        left += dis.stack_effect(steps[at].opcode, steps[at].arg, jump=False)
        if steps[at].opname.startswith("LOAD_") and left >= 1 and steps[at].opname != "LOAD_ATTR":
            return _loaded_by(steps[at - 1]) if left == 1 else []
    return []
