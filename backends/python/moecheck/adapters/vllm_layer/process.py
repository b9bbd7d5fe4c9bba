"""What a server sets up once in each worker process."""

import functools
import os

import torch
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.platforms import current_platform
from vllm.plugins import load_general_plugins
from vllm.v1.worker.workspace import init_workspace_manager

from moecheck._loopback import default_to_loopback

# vLLM names no device where it finds none. The worker then says that CUDA is missing.
DEVICE: str = current_platform.device_type or "cuda"


def device() -> torch.device:
    """The worker's device, with its index."""
    return torch.empty(0, device=DEVICE).device


@functools.cache
def start() -> None:
    load_general_plugins()
    default_to_loopback()
    os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")
    if not torch.distributed.is_initialized():
        store = torch.distributed.HashStore()  # type: ignore[attr-defined]
        torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    with set_current_vllm_config(VllmConfig()):
        parallel_state.init_distributed_environment(1, 0, local_rank=device().index or 0, backend="gloo")
        parallel_state.initialize_model_parallel(1, 1)
    init_workspace_manager(device())
