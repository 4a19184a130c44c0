"""Says when a scheduler has its workers, for `dask ssh`: count_workers.py HOST WORKERS"""

import json
import sys
import time
from contextlib import suppress
from urllib.request import urlopen

host, workers = sys.argv[1:]
for _ in range(3000):
    with suppress(OSError), urlopen(f"http://{host}:8787/json/counts.json", timeout=30) as answer:
        if json.load(answer)["workers"] >= int(workers):
            print("ready", flush=True)
            break
    time.sleep(0.1)
