import os

# Under --ranks, harness/ranks/rank_set.cpp has set them already.
_INTERFACE_VARIABLES = (
    "GLOO_SOCKET_IFNAME",
    "NCCL_SOCKET_IFNAME",
    "MORI_SOCKET_IFNAME",
    "NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME",
)


def default_to_loopback() -> None:
    """Even a process group of one rank listens, and would on the host's public interface."""
    for name in _INTERFACE_VARIABLES:
        os.environ.setdefault(name, "lo")
