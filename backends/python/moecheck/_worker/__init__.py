"""The worker process of a Python backend. harness/backend/worker is its twin for C backends."""
