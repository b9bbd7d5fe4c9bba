"""SGLang 1.0.1: on CUDA, LongCat's block gets the term of its zero experts wrong in three ways.

LongcatFlashMoE.forward adds the term after it has applied routed_scaling_factor. It adds it on every rank,
and the ranks' outputs are then summed. And the term's kernel covers only whole blocks of 256 columns.

Every route here goes to a zero expert. As in transformers, the ranks' outputs should add up to
routed_scaling_factor * (the sum of the router's weights) * x.
"""

import torch
from sglang.srt.configs.longcat_flash import LongcatFlashConfig
from sglang.srt.layers.moe.utils import initialize_moe_config
from sglang.srt.models.longcat_flash import LongcatFlashMoE
from sglang.srt.runtime_context import SpawnRanks, get_parallel, publish
from sglang.srt.server_args import ServerArgs

EXPERTS, ZERO_EXPERTS, TOP_K = 8, 8, 2
torch.set_default_device("cuda")
torch.set_default_dtype(torch.bfloat16)


def share_of_x(hidden, factor, ranks, rank):
    """This rank's output for x = 1, over the sum of the router's weights."""
    publish(ServerArgs(model_path="dummy", tp_size=ranks), role="test", ranks=SpawnRanks(world_rank=rank))
    get_parallel().override_permanently(tp_group=None)
    initialize_moe_config()
    sizes = {"n_routed_experts": EXPERTS, "zero_expert_num": ZERO_EXPERTS, "moe_topk": TOP_K}
    config = LongcatFlashConfig(
        hidden_size=hidden, expert_ffn_hidden_size=256, routed_scaling_factor=factor, **sizes
    )
    block = LongcatFlashMoE(config, layer_id=0)
    for parameter in block.parameters():
        parameter.data.zero_()
    block.router.e_score_correction_bias.data[EXPERTS:] = 1
    return block(torch.ones(4, hidden)).float() / (TOP_K / (EXPERTS + ZERO_EXPERTS))


print(f"with a routed_scaling_factor of 6: {share_of_x(256, 6.0, 1, 0).mean():g}, which should be 6")
print(f"in the last 128 of 384 columns: {share_of_x(384, 1.0, 1, 0)[:, 256:].mean():g}, which should be 1")
total = sum(share_of_x(256, 1.0, 2, rank) for rank in range(2))
print(f"summed over two ranks: {total.mean():g}, which should be 1")
