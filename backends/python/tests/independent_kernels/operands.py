"""The operands of a GEMM: stored weights, and activations under the quantizers that libraries ship."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
ONE = torch.ones(1, 1)


@dataclass
class Operand:
    """A matrix of codes * blocks * outer. All three are float32."""

    codes: torch.Tensor
    outer: torch.Tensor = ONE  # [1, 1] or [rows, 1]
    blocks: torch.Tensor | None = None  # [rows, groups]
    group: int = 0

    def rows(self, index):
        outer = self.outer if len(self.outer) == 1 else self.outer[index]
        blocks = None if self.blocks is None else self.blocks[index]
        return Operand(self.codes[index], outer, blocks, self.group)

    def block_scaled(self, dtype=torch.float32):
        codes = self.codes.to(dtype)
        if self.blocks is None:
            return codes
        return codes * self.blocks.to(dtype).repeat_interleave(self.group, 1)[:, : codes.shape[1]]

    def values(self, dtype=torch.float32):
        return self.block_scaled(dtype) * self.outer.to(dtype)


# The weights' format and the activations', for each scheme that is not one format twice.
PAIRS = {
    "fp8_channel": ("fp8_channel", "fp8_token"),
    "mxfp4_a8": ("mxfp4", "mxfp8"),
    "int4_a8": ("int4", "fp8_token"),
    "int4_fp8_tensor": ("int4", "fp8_tensor"),
    "int4_int8": ("int4", "int8"),
    "mxfp4_fp8_block": ("mxfp4", "fp8_block"),
    "mxfp4_fp8_tensor": ("mxfp4", "fp8_tensor"),
    "nvfp4_token": ("nvfp4", "nvfp4_token"),
}


def formats(scheme):
    if scheme in ("bf16", "fp16") or scheme.endswith("_a16"):
        return scheme.removesuffix("_a16"), "a16"
    return PAIRS.get(scheme, (scheme, scheme))


def fp8_type(fnuz):
    return torch.float8_e4m3fnuz if fnuz else torch.float8_e4m3fn


def nibbles(packed):
    return torch.stack([packed & 15, packed >> 4], -1).flatten(-2)


def stored_weight(form, group, fnuz, codes, scale=None, scale2=None, zero=None):
    """One expert's matrix, from its tensors."""
    rows = len(codes)

    def by_half(scalars):
        return scalars.reshape(-1).repeat_interleave(rows // scalars.numel())[:, None]

    if form in ("bf16", "fp16"):
        return Operand(codes.float())
    if form == "int8":
        return Operand(codes.float(), scale[:, None])
    if form == "int8_group":
        return Operand(codes.float(), ONE, scale.float(), group)
    if form == "int4":
        levels = nibbles(codes).float()
        levels -= 8 if zero is None else zero.repeat_interleave(group, 1)[:, : levels.shape[1]]
        return Operand(levels, ONE, scale.float(), group)
    if form.startswith("fp8"):
        levels = codes.view(fp8_type(fnuz)).float()
        if form == "fp8_block":
            return Operand(levels, ONE, scale.repeat_interleave(group, 0)[:rows], group)
        return Operand(levels, scale[:, None] if form == "fp8_channel" else by_half(scale))
    levels = codes.view(torch.float8_e4m3fn).float() if form == "mxfp8" else E2M1[nibbles(codes).long()]
    if form == "nvfp4":
        return Operand(levels, by_half(scale2), scale.view(torch.float8_e4m3fn).float(), 16)
    return Operand(levels, ONE, torch.exp2(scale.double() - 127).float(), 32)


def to_e4m3(y, largest=448.0, fnuz=False):
    return y.nan_to_num(largest).clamp(-largest, largest).to(fp8_type(fnuz)).float()


def to_e2m1(y):
    y = y.nan_to_num(6.0).clamp(-6, 6)
    size = y.abs()
    step = torch.where(size < 2, 0.5, torch.where(size < 4, 1.0, 2.0))
    return (y / step).round() * step


def in_groups(x, group):
    """x as [rows, groups, group], padded with zeros, and the largest magnitude of each group."""
    x = torch.nn.functional.pad(x, (0, -x.shape[1] % group))
    x = x.reshape(len(x), x.shape[1] // group, group)
    return x, x.abs().nan_to_num(0.0, torch.inf).amax(-1, keepdim=True)


def over(number, tensor):
    """A true division: `number / tensor` multiplies by the reciprocal."""
    return torch.tensor(float(number)) / tensor


def power_of_two(value, carry=0x7FFFFF):
    """The power of two that is left after adding `carry` to the significand. The default rounds up."""
    return ((value.view(torch.int32) + carry) & 0x7F800000).view(torch.float32)


@dataclass(frozen=True)
class Fp8:
    scale: Callable  # of a group's largest magnitude and the largest code
    divides: bool = False
    fnuz_largest: float = 240.0

    def __call__(self, x, form, group, static, fnuz):
        largest = self.fnuz_largest if fnuz else 448.0
        grouped, amax = in_groups(x, group if form == "fp8_block" else x.shape[1])
        if form == "fp8_tensor":
            amax = amax.amax(0, keepdim=True)
        else:
            static = None  # a shared expert may have another scheme than the static scale is for
        scale = self.scale(amax, largest) if static is None else static.reshape(1, 1, 1)
        y = grouped / scale if self.divides and static is None else grouped * scale.reciprocal()
        codes = to_e4m3(y, largest, fnuz).flatten(1)[:, : x.shape[1]]
        if form == "fp8_block":
            return Operand(codes, ONE, scale[..., 0], group)
        return Operand(codes, scale[..., 0])


@dataclass(frozen=True)
class Mx:
    scale: Callable  # of a group's largest magnitude and the largest code

    def __call__(self, x, form, group, static, fnuz):
        largest, encode = (6.0, to_e2m1) if form == "mxfp4" else (448.0, to_e4m3)
        grouped, amax = in_groups(x, 32)
        scale = self.scale(amax, largest).clamp(min=2.0**-127)
        return Operand(encode(grouped / scale).flatten(1)[:, : x.shape[1]], ONE, scale[..., 0], 32)


@dataclass(frozen=True)
class Nvfp4:
    scale: Callable  # of a group's largest magnitude and the global scale

    def __call__(self, x, form, group, static, fnuz):
        grouped, amax = in_groups(x, 16)
        global_scale = amax.amax().reciprocal() * 2688 if static is None else static.reciprocal()
        static = global_scale.reciprocal() if static is None else static
        if form == "nvfp4_token":
            static = amax.amax(1, keepdim=True) * (1 / 2688)
            global_scale = static.reciprocal().clamp(max=torch.finfo(torch.float32).max)
        scale = to_e4m3(self.scale(amax, global_scale))
        factor = torch.where(scale == 0, 0.0, (scale * global_scale.reciprocal()).reciprocal())
        codes = to_e2m1(grouped * factor).flatten(1)[:, : x.shape[1]]
        return Operand(codes, static.reshape(-1, 1), scale[..., 0], 16)


@dataclass(frozen=True)
class Int8:
    floor: float
    encode: Callable  # of a row and its largest magnitude

    def __call__(self, x, form, group, static, fnuz):
        amax = in_groups(x, x.shape[1])[1][..., 0].clamp(min=self.floor)
        return Operand(self.encode(x, amax).nan_to_num(0.0).clamp(-128, 127), amax / 127)


def round_away(y):
    whole = y.trunc()
    return whole + (2 * (y - whole)).trunc()


def binade(largest):
    return 4.0 if largest == 6 else 256.0


# These have the names that `moecheck list quantizers` shows.
FP8_TOKEN = Fp8(lambda a, m: torch.where(a / m == 0, 1.0, a / m), divides=True)
VLLM_TENSOR = Fp8(lambda a, m: a / m, fnuz_largest=224.0)
VLLM_NATIVE_TOKEN = Fp8(lambda a, m: (a / m).clamp(min=1 / (512 * m)), fnuz_largest=224.0)
SGLANG_GROUP_TRITON = Fp8(lambda a, m: a.clamp(min=1e-10) / m, fnuz_largest=224.0)
AITER_GROUP = Fp8(lambda a, m: a.clamp(min=1e-10) * (1 / m))
DEEPGEMM_UE8M0 = Fp8(lambda a, m: power_of_two(a.clamp(min=1e-4) / m))

MX_FLOOR = Mx(lambda a, m: power_of_two(a, 0) / binade(m))
MX_EVEN = Mx(lambda a, m: power_of_two(a, 1 << 21 if m == 6 else 1 << 19) / binade(m))
MX_NEAREST = Mx(lambda a, m: power_of_two(a, 1 << 22) / binade(m))
MX_RCEIL = Mx(lambda a, m: power_of_two(a / m))
MX_AITER_KERNEL = Mx(lambda a, m: power_of_two(a.clamp(min=1e-10) * (1 / m)))

NVFP4_REF = Nvfp4(lambda a, g: g * (a * (1 / 6)))
NVFP4_EXACT = Nvfp4(lambda a, g: a * (g * (1 / 6)))

INT8_TOKEN_RNE = Int8(1e-10, lambda x, a: (x / (a / 127)).round())
INT8_VLLM_TRITON = Int8(1e-10, lambda x, a: round_away(x * over(127, a)))
INT8_VLLM_CUDA = Int8(0.0, lambda x, a: (x * over(127, a)).round())
