"""Compares a layer's `out`, call after call, with the one that the frame holds at first."""

import torch

from moecheck._dtypes import DTYPES, as_bytes
from moecheck._worker.protocol import Region, Reply

# Zeros of either sign are apart by next to nothing.
_LEAST_DISTANCE = 1e-30


class DriftWatch:
    def __init__(self, region: Region, frame: torch.Tensor, *, edge_rows: int) -> None:
        """`edge_rows` at each end are left out."""
        self._stored = frame[region.offset : region.offset + region.bytes]
        self._whole = self._stored.clone().view(DTYPES[region.dtype]).reshape(region.shape)
        self._rows = slice(edge_rows, max(edge_rows, region.shape[0] - edge_rows))
        self._expected = self._farthest = self._whole[self._rows].flatten(1)
        self._distances: list[float] = []

    def note(self, out: torch.Tensor) -> None:
        """The comparison runs on the device that holds `out`."""
        self._expected = self._expected.to(out.device)
        actual = out[self._rows].flatten(1).contiguous()
        same = torch.equal(actual.view(torch.int16), self._expected.view(torch.int16))
        distance = 0.0 if same else _distance(self._expected, actual)
        if distance > max(self._distances, default=0.0):
            self._farthest = actual.clone()
        self._distances.append(distance)

    def report(self) -> Reply:
        """Puts the farthest call's rows in the frame. The samples are the calls' distances."""
        whole = self._whole.clone()
        whole[self._rows] = self._farthest.cpu().reshape(whole[self._rows].shape)
        self._stored.copy_(as_bytes(whole))
        return Reply({}, [distance if distance < torch.inf else -1.0 for distance in self._distances])


def _distance(expected: torch.Tensor, actual: torch.Tensor) -> float:
    """The largest squared error of a row, relative to the row. A row of padding may hold anything."""
    differs = (actual.view(torch.int16) != expected.view(torch.int16)).any(1) & expected.isfinite().all(1)
    if not differs.any():
        return 0.0
    wanted, got = expected[differs].float(), actual[differs].float()
    size = wanted.abs().amax(1, keepdim=True).clamp(min=_LEAST_DISTANCE)  # so that no square overflows
    errors = ((got - wanted) / size).square().sum(1) / (wanted / size).square().sum(1).clamp(min=1)
    return max(float(errors.nan_to_num(nan=torch.inf, posinf=torch.inf).max()), _LEAST_DISTANCE)
