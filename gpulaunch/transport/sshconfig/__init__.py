"""The SSH config as OpenSSH reads it, in this process.

`ssh -G` costs a process for each host and needs ssh installed. asyncssh's own reader parses the
files anew for each host, and differs from ssh on `Include` and `Match`.
"""

from gpulaunch.transport.sshconfig.resolve import SYSTEM_CONFIG, SshConfig
from gpulaunch.transport.sshconfig.syntax import matches
from gpulaunch.transport.sshconfig.target import Destination, Target, private_key

__all__ = ["SYSTEM_CONFIG", "Destination", "SshConfig", "Target", "matches", "private_key"]
