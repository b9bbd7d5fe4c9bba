"""The process groups of vLLM and SGLang, which cannot run without them."""

import atexit
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch

from moecheck._loopback import default_to_loopback


def init_world(parallel_state: Any) -> int:
    """Takes the module of that name, and returns the number of ranks: the worker's group, or this process."""
    has_group = torch.distributed.is_initialized()
    rank, ranks = (torch.distributed.get_rank(), torch.distributed.get_world_size()) if has_group else (0, 1)
    default_to_loopback()
    parallel_state.init_distributed_environment(
        world_size=ranks,
        rank=rank,
        distributed_init_method="env://" if has_group else _rendezvous(),
        local_rank=torch.cuda.current_device(),
    )
    return ranks


def _rendezvous() -> str:
    """A file, so that no port has to be free."""
    folder = tempfile.mkdtemp(prefix="moecheck-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder, "group").as_uri()
