"""FlashInfer 0.7.8.post1: in MoELayer's cuTile bf16 back end, a NaN in one token spoils the token before it.

`_grouped_gemm_bf16_impl` in fused_moe/cutile/moe.py gathers A at `row * K_IN + k`, also for `k >= K_IN`.
Where K is no multiple of the tile's, the last tile reads into the next row. The weights there are padded
with zeros, which hides it until that row holds a NaN or an infinity.

Needs an SM89, SM90 or SM12x GPU, and `pip install flashinfer-python "cuda-tile[tileiras]"`.
"""

import torch
from flashinfer.fused_moe import api
from flashinfer.fused_moe.layer import MoELayer

TOKENS, EXPERTS, TOP_K, INTERMEDIATE = 4, 4, 2, 128
# Block size, then N, K and occupancy of each GEMM's tile. The autotuner may pick it.
DEEP_TILES = (32, 128, 128, 1, 128, 128, 1)


def tokens_with_nan(hidden: int, tactic: object) -> list[int]:
    """Only token 2 is given a NaN."""
    config = api.MoEConfig(
        routing=api.RoutingConfig(EXPERTS, TOP_K),
        quant=api.QuantConfig(),
        experts=api.ExpertConfig(INTERMEDIATE),
        backend=api.BackendOptions((api.CuTileBf16Config(),)),
    )
    (runner,) = MoELayer(config).runners
    w1, w2, x = (
        torch.randn(shape, device="cuda", dtype=torch.bfloat16)
        for shape in ((EXPERTS, 2 * INTERMEDIATE, hidden), (EXPERTS, hidden, INTERMEDIATE), (TOKENS, hidden))
    )
    x[2, 0] = torch.nan
    sizes = {"num_local_experts": EXPERTS, "hidden_size": hidden, "intermediate_size": INTERMEDIATE}
    weights = api.MoEWeightPack({runner.backend_key: api.CuTileBf16Config.prepare_weights(w1, w2, **sizes)})
    ids = torch.arange(TOKENS * TOP_K, device="cuda", dtype=torch.int32).reshape(TOKENS, TOP_K) % EXPERTS
    activations = api.MoEActivationPack(x, None, ids, torch.ones(TOKENS, TOP_K, device="cuda"))
    out = runner.forward(runner.pack_inputs(activations, weights), tactic=tactic)
    return out.isnan().any(dim=1).nonzero().flatten().tolist()


if __name__ == "__main__":
    for hidden, tactic in ((128, -1), (80, -1), (2880, -1), (2880, DEEP_TILES)):
        print(f"hidden {hidden}, tactic {tactic}: NaN in {tokens_with_nan(hidden, tactic)}, expected [2]")
