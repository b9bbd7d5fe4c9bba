"""The worker process of a Python backend. harness/worker/plugin is its twin for C backends."""
