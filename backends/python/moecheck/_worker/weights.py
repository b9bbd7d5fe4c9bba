import torch

from moecheck._declaration import Tensors, backend
from moecheck._dtypes import as_codes
from moecheck._params import for_kernel
from moecheck._worker.buffer import Buffer, map_file
from moecheck._worker.device import Device
from moecheck._worker.protocol import Fields, Request


class WeightSet:
    """One set of weights on the device, or what the backend's prepare step made of them."""

    def __init__(self, declared: backend, device: Device, request: Request) -> None:
        self._declared = declared
        self._device = device
        self._regions = request.weights
        self.params = request.params
        self._original = map_file(request.file, shared=False)
        buffers = self._load(request.file)
        self.tensors = self._prepare(buffers, request)
        # A prepare step may change or drop what it is given, so nothing is left to compare.
        self.watched = buffers if declared.prepare is None else []

    def reload(self, request: Request) -> None:
        """Writes other weights of the same shapes over these."""
        if self._declared.prepare is None:
            self._original = map_file(request.file, shared=False)
            for buffer in self.watched:
                buffer.load(self._original)
            return
        if not all(isinstance(value, torch.Tensor) for value in self.tensors.values()):
            raise NotImplementedError("its prepared weights are not all tensors, so they cannot be reloaded")
        self._original = map_file(request.file, shared=False)
        for name, tensor in self._prepare(self._load(request.file), request).items():
            as_codes(self.tensors[name]).copy_(as_codes(tensor))

    def changes(self, *, guards_only: bool) -> Fields:
        for buffer in self.watched:
            offset = buffer.first_change(self._original, guards_only=guards_only)
            if offset is not None:
                return {"changed": buffer.region.name, "changed_offset": offset}
        return {}

    def _load(self, file: int) -> list[Buffer]:
        if self._device.is_host:
            pages = map_file(file, shared=False)
            return [Buffer(self._device, region, pages[region.extent]) for region in self._regions]
        buffers = [Buffer(self._device, region) for region in self._regions]
        for buffer in buffers:
            buffer.load(self._original)
        return buffers

    def _prepare(self, buffers: list[Buffer], request: Request) -> Tensors:
        weights = {buffer.region.name: buffer.tensor() for buffer in buffers}
        if self._declared.prepare is not None:
            weights = dict(
                self._declared.prepare(weights, for_kernel(self.params, request.options["tactic"]))
            )
        self._device.synchronize()
        return weights
