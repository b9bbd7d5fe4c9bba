"""Backends that call other libraries' MoE kernels. `names.txt` lists them, and docs/adapters.md explains.

Only those names are public, as values of --backend. The modules are internal.
"""
