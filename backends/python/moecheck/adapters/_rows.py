"""The inputs of the op `experts`: rows grouped by expert, in 16 bits or as codes and scales."""

from dataclasses import dataclass, replace

import torch

from moecheck._declaration import Params, Tensors

FEATURES = ("masked_rows", "contiguous_rows", "quantized_x")
_OWN_TENSORS = ("x_q", "x_q_scale", "counts", "row_experts", "expert_map")
_DEEPGEMM_TILE = 128  # its tallest for masked rows


def as_layer(tensors: Tensors, params: Params) -> tuple[Tensors, Params]:
    """The layer with these experts, in which each token has one route. Its refusals are the op's."""
    layer = {"op": "moe_layer", "top_k": 1, "weight_on": "output", "unsummed": False, "ep_size": 1}
    return {name: tensor for name, tensor in tensors.items() if name not in _OWN_TENSORS}, params | layer


@dataclass(frozen=True)
class Rows:
    values: torch.Tensor  # 16-bit values, or codes
    scales: torch.Tensor | None = None  # indexed by row and then by group, however they are stored

    def picked(self, indices: torch.Tensor) -> "Rows":
        if self.scales is None:
            return Rows(self.values[indices])
        codes = self.values.view(torch.uint8)[indices]  # torch cannot index FP8
        return Rows(codes.view(self.values.dtype), self.scales[indices])

    def in_whole_tiles(self) -> "Rows":
        """Masked rows with room for DeepGEMM's last tile, which it would store over the next expert's rows.

        They are copied only if that room is missing.
        """
        if self.values.shape[1] % _DEEPGEMM_TILE == 0:
            return self
        scales = None if self.scales is None else _lengthened(self.scales)
        return replace(self, values=_lengthened(self.values), scales=scales)


def rows_of(tensors: Tensors, params: Params) -> Rows:
    """Views of the case's own tensors."""
    if "x" in tensors:
        return Rows(tensors["x"])
    codes, scales = tensors["x_q"], tensors["x_q_scale"]
    if codes.dtype == torch.uint8:
        codes = codes.view(torch.float8_e4m3fnuz if params.get("fnuz") else torch.float8_e4m3fn)
    return Rows(codes, scales if params.get("scale_layout", "rows") == "rows" else scales.mT)


def _lengthened(blocks: torch.Tensor) -> torch.Tensor:
    experts, rows, width = blocks.shape
    room = rows + -rows % _DEEPGEMM_TILE
    by_column = blocks.stride(2) != 1
    longer = (
        blocks.new_empty(experts, width, room).mT if by_column else blocks.new_empty(experts, room, width)
    )
    longer[:, :rows] = blocks
    return longer
