"""A Python value in words that are the same in every process."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class Value:
    label: str
    parts: dict[str, "Value"] = field(default_factory=dict)
    # Code is the author's, or a mock. Blank is None, zero or empty, as a cache is before its first use.
    kind: Literal["data", "blank", "undefined", "module", "code"] = "data"

    def code(self) -> Iterator[str]:
        """The labels of all code in it."""
        if self.kind == "code":
            yield self.label
        for part in self.parts.values():
            yield from part.code()

    def in_one_line(self) -> str:
        return " ".join([self.label, *(part.in_one_line() for part in self.parts.values())])


UNDEFINED = Value("", kind="undefined")


def shortened(text: str) -> str:
    return text if len(text) <= 64 else hashlib.sha256(text.encode()).hexdigest()
