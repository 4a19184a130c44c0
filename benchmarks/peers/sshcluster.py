"""SSHCluster, up until standard input closes: sshcluster.py WORKERS KEYWORDS_JSON HOST..."""

import json
import sys

from distributed import Client, SSHCluster

workers, keywords, *hosts = sys.argv[1:]
cluster = SSHCluster([hosts[0], *hosts], **json.loads(keywords))
with cluster, Client(cluster) as client:
    client.wait_for_workers(int(workers))
    print("ready", cluster.scheduler_address, flush=True)
    sys.stdin.read()
