"""Backends that call other libraries' MoE kernels. `names.txt` lists them, and docs/adapters.md explains."""
