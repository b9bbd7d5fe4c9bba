"""The process groups of vLLM and SGLang, which cannot run without them."""

import atexit
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch


def place_in_group() -> tuple[int, int]:
    """The rank and the number of ranks. Only a collective backend has been given a group."""
    if not torch.distributed.is_initialized():
        return 0, 1
    return torch.distributed.get_rank(), torch.distributed.get_world_size()


def init_framework(parallel_state: Any) -> None:
    """Takes the module of that name. It builds on the worker's group, or else makes one of this process."""
    rank, ranks = place_in_group()
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(name, "lo")
    parallel_state.init_distributed_environment(
        world_size=ranks,
        rank=rank,
        distributed_init_method="env://" if torch.distributed.is_initialized() else _rendezvous(),
        local_rank=torch.cuda.current_device(),
    )
    # The expert-parallel group spans the tensor-parallel one.
    parallel_state.initialize_model_parallel(tensor_model_parallel_size=ranks)


def _rendezvous() -> str:
    """A file, so that no port has to be free."""
    folder = tempfile.mkdtemp(prefix="moecheck-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder, "group").as_uri()
