"""Case files, which are safetensors. The `safetensors` package is not needed for so little."""

import json
import struct
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from moecheck._dtypes import DTYPES, as_bytes, as_codes
from moecheck._params import for_file

_LENGTH = struct.Struct("<Q")
_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def write_case(
    path: Path,
    tensors: Mapping[str, torch.Tensor],
    params: Mapping[str, Any],
    outputs: Sequence[str] = (),
    source: str = "",
) -> None:
    """`outputs` names those of the tensors that are results."""
    metadata = {
        "format": "1",
        "op": params.get("op", "moe_layer"),
        "params": json.dumps(for_file(params)),
        "outputs": json.dumps(list(outputs)),
        "source": source,
    }
    header: dict[str, Any] = {"__metadata__": metadata}
    # Widest first, which keeps every tensor aligned.
    ordered = sorted(tensors.items(), key=lambda item: -item[1].element_size())
    end = 0
    for name, tensor in ordered:
        begin, end = end, end + tensor.numel() * tensor.element_size()
        dtype = _NAMES[as_codes(tensor).dtype]
        header[name] = {"dtype": dtype, "shape": list(tensor.shape), "data_offsets": [begin, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(_LENGTH.pack(len(text)) + text)
        for _, tensor in ordered:
            if tensor.numel() > 0:
                data = bytearray(tensor.numel() * tensor.element_size())
                torch.frombuffer(data, dtype=torch.uint8).copy_(as_bytes(as_codes(tensor.detach())))
                file.write(data)
