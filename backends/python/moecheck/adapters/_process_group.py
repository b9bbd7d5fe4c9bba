"""A process group of this worker alone, for libraries that cannot run without one."""

import atexit
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch


def rendezvous() -> str:
    """A file, so that no port has to be free."""
    folder = tempfile.mkdtemp(prefix="moecheck-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder, "group").as_uri()


def init_framework(parallel_state: Any) -> None:
    """Takes the module of that name in vLLM or SGLang."""
    parallel_state.init_distributed_environment(
        world_size=1, rank=0, distributed_init_method=rendezvous(), local_rank=torch.cuda.current_device()
    )
    parallel_state.initialize_model_parallel()
