"""The steps that all families share. A family overrides those whose arithmetic is its own."""

import math
from abc import ABC, abstractmethod
from typing import ClassVar

import torch
from operands import Operand, formats, stored_weight
from router import Router

WIDE_ACTIVATIONS = (
    *("bf16", "fp16", "mxfp4_a16", "int4_a16", "nvfp4_a16", "int8_a16", "int8_group_a16"),
    *("fp8_tensor_a16", "fp8_channel_a16", "fp8_block_a16"),
)


class Pipeline(ABC):
    """One call. Between dispatch and the sum there is one row for each route, sorted by expert."""

    quantizers: ClassVar[dict] = {}  # by scheme that it takes; None for 16-bit activations
    activations = ("silu", "gelu", "gelu_tanh", "relu", "relu2", "identity", "silu_step", "situ")
    weight_places = ("output", "gemm1", "input")
    router = Router
    real = torch.float32

    def __init__(self, tensors, params):
        if params["op"] != "moe_layer":
            raise NotImplementedError("only whole layers")
        self.tensors, self.params = tensors, params
        self.dtype = tensors["x"].dtype
        if reason := self.refusal():
            raise NotImplementedError(reason)

    def refusal(self):
        params = self.params
        for scheme in (params["scheme"], params.get("shared_scheme", params["scheme"])):
            if scheme not in self.quantizers:
                return f"no {scheme}"
        if "shared_group_size" in params:
            return "no groups of the shared expert's own"
        if params["activation"] not in self.activations:
            return f"no {params['activation']}"
        if params["weight_on"] not in self.weight_places:
            return f"no router weight on {params['weight_on']}"
        if self.router is None and "topk_ids" not in self.tensors:
            return "only given routing"
        if len(self.tensors["x"]) > params.get("capacity", math.inf):
            return "more tokens than the capacity"
        return None

    def narrow(self, values):
        return values.to(self.dtype).to(self.real)

    def routes(self):
        if "topk_ids" in self.tensors:
            return self.tensors["topk_ids"].long(), self.tensors["topk_weights"]
        return self.router(self.tensors, self.params["routing"]).routes()

    def local_experts(self, ids):
        valid = (ids >= 0) & (ids < self.params["experts"])
        if "expert_map" in self.tensors:
            ids = self.tensors["expert_map"].long()[ids.where(valid, 0)]
        return ids.where(valid, -1)

    def dispatch(self, experts):
        """The flat slot of each row, and (expert, number of rows) for each run of rows."""
        flat = experts.flatten()
        slots = flat.argsort(stable=True)[int((flat < 0).sum()) :]
        used, counts = flat[slots].unique_consecutive(return_counts=True)
        return slots, list(zip(used.tolist(), counts.tolist(), strict=True))

    def weight(self, name, expert, scheme):
        """The shared expert follows the last routed one."""
        shared = expert == len(self.tensors["w2"])
        parts = [
            self.tensors.get(("shared_" if shared else "") + name + suffix)
            for suffix in ("", "_scale", "_scale2", "_zero")
        ]
        parts = [part if shared or part is None else part[expert] for part in parts]
        return stored_weight(formats(scheme)[0], self.group(scheme), self.params["fnuz"], *parts)

    def group(self, scheme):
        return self.params.get("group_size", 128) if scheme == self.params["scheme"] else 128

    def bias(self, name, expert):
        biases = self.tensors.get(name.replace("w", "b"))
        return None if biases is None or expert == len(biases) else biases[expert]

    def quantizer(self, name, scheme):
        return self.quantizers[scheme]

    def quantize(self, name, values, scheme, static):
        """`name` is x or act."""
        if scheme in WIDE_ACTIVATIONS:
            return Operand(self.narrow(values).float())
        quantizer = self.quantizer(name, scheme)
        return quantizer(values.float(), formats(scheme)[1], self.group(scheme), static, self.params["fnuz"])

    @abstractmethod
    def product(self, a, b):
        """a times the transpose of b."""

    def gemm(self, name, a, runs, scheme):
        parts, start = [], 0
        for expert, count in runs:
            part = self.product(a.rows(slice(start, start + count)), self.weight(name, expert, scheme))
            bias = self.bias(name, expert)
            parts.append(part if bias is None else self.add_bias(part, bias))
            start += count
        return torch.cat(parts)

    def add_bias(self, values, bias):
        return values + bias

    def epilogue(self, name, values, weights):
        """What a GEMM stores. `weights` is None unless the router weights belong here."""
        return values if weights is None else values * weights

    def sigmoid(self, values):
        return 1 / (1 + torch.exp(-values))

    def function(self, g):
        name, alpha = self.params["activation"], self.params["alpha"]
        match name:
            case "silu":
                return g * self.sigmoid(alpha * g)
            case "silu_step":
                return (g * self.sigmoid(g)).clamp(max=self.params.get("limit", math.inf))
            case "gelu":
                return 0.5 * g * torch.erfc(-g * math.sqrt(0.5))
            case "gelu_tanh":
                return g * self.sigmoid(math.sqrt(8 / math.pi) * (g + 0.044715 * g * g * g))
            case "situ":
                return alpha * torch.tanh(g / alpha) * self.sigmoid(g)
            case "relu":
                return g.relu()
            case "relu2":
                return g.relu().square()
        return g

    def factors(self, z):
        """The function of the gate, and what multiplies it, if anything does."""
        name, beta, limit = self.params["activation"], self.params["beta"], self.params.get("limit")
        g, u = z.chunk(2, -1) if self.params["gated"] else (z, None)
        f = self.function(g if limit is None or name == "silu_step" else g.clamp(max=limit))
        if u is None:
            return f, None
        u = u if limit is None else u.clamp(-limit, limit)
        return f, beta * torch.tanh(u / beta) if name == "situ" else u + beta

    def activate(self, z):
        f, u = self.factors(z)
        return f if u is None else f * u

    def experts(self, a, runs, scheme, static, weights, place):
        z = self.epilogue("w13", self.gemm("w13", a, runs, scheme), weights if place == "gemm1" else None)
        h = self.activate(z)
        h = self.quantize("act", h * weights if place == "act" else h, scheme, static)
        return self.epilogue("w2", self.gemm("w2", h, runs, scheme), weights if place == "output" else None)

    def routed(self, experts, weights, anywhere):
        """Each slot's weighted result. `anywhere` marks the slots that have an expert on any rank."""
        x, scheme, place = self.tensors["x"], self.params["scheme"], self.params["weight_on"]
        results = torch.zeros(experts.numel(), x.shape[1], dtype=self.real)
        slots, runs = self.dispatch(experts)
        if runs:
            rows = slots // experts.shape[1]
            if place == "input":
                weighted = self.narrow(x.to(self.real)[:, None] * weights[..., None])
                x, rows = weighted.where(anywhere[..., None], 0).flatten(0, 1), slots
            a = self.quantize("x", x, scheme, self.tensors.get("x_scale")).rows(rows)
            static = self.tensors.get("act_scale")
            results[slots] = self.experts(a, runs, scheme, static, weights.flatten()[slots, None], place)
        return results.unflatten(0, experts.shape)

    def shared(self):
        x, scheme, gate = self.tensors["x"], self.params["shared_scheme"], self.tensors.get("shared_gate")
        if gate is not None:
            gate = torch.sigmoid(x.to(self.real) @ gate.to(self.real).T)
        a = self.quantize("x", x, scheme, self.tensors.get("x_scale"))
        runs = [(len(self.tensors["w2"]), len(x))]
        return self.experts(a, runs, scheme, self.tensors.get("act_scale"), gate, "output")

    def total(self, results, experts):
        return results.sum(1)

    def add_narrowly(self, results, order):
        """The sum over slots, taken in each token's `order` and rounded after every add."""
        tokens = torch.arange(len(results))
        total = torch.zeros_like(results[:, 0])
        for slot in order.T:
            total = self.narrow(total + results[tokens, slot])
        return total

    def store(self, values):
        return self.narrow(values).to(self.dtype)

    def run(self):
        params = self.params
        ids, weights = self.routes()
        experts, anywhere = self.local_experts(ids), (ids >= 0) & (ids < params["experts"])
        scale = params.get("routed_scale", 1.0)
        if params.get("shared_fused"):
            owned = (torch.arange(len(ids)) % params["ep_size"] == params["ep_rank"])[:, None]
            experts = torch.cat([experts, torch.where(owned, len(self.tensors["w2"]), -1)], 1)
            weights = torch.cat([weights, torch.full(owned.shape, 1 / scale)], 1)
            anywhere = torch.cat([anywhere, torch.ones_like(owned)], 1)
        results = self.routed(experts, weights, anywhere)
        if params["unsummed"]:
            return self.store(results * scale)
        total = self.total(results, experts) * scale
        if "shared_w2" in self.tensors and not params["shared_fused"] and len(total):
            total = total + self.shared()
        return self.store(total)
