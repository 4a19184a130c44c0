"""Where a host's two Pythons come from: the agent's, and the workload's.

The agent's Python runs gpulaunch's own code and needs only the standard library. The workload's
Python runs the user's code. Usually they are the same, and a login finds it. With
`--sync-env` the workload's is a `tree` that is sent, and a host that has no Python gets a
`portable` one too.
"""
