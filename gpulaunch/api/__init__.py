"""The Python interface: `Cluster`, `connect` and `worker_spec`."""
