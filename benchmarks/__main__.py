"""`make bench`: time whole steps beside TRL, one process at a time, and record them in `results.json`."""

import json
import sys
from pathlib import Path

from benchmarks.measure import measure
from benchmarks.search import PINNED
from benchmarks.workloads import DATA, DEVICE, WORKLOADS

RESULTS = Path(__file__).with_name("results.json")


def main(names: list[str]) -> None:
    print("Rows:", "the public data sets" if DATA.exists() else "made up, of the public data sets' lengths")
    results = json.loads(RESULTS.read_text()) if RESULTS.exists() else []
    for name in names:
        size = (3, 10) if DEVICE == "cuda" else WORKLOADS[name].cpu_steps
        ours, peer = measure(name, [("ours", {}), ("peer", json.loads(PINNED.read_text())[DEVICE][name])], *size)
        row = {"name": name, "device": ours["device"], "ours_s": ours["seconds"], "peer_s": peer["seconds"]}
        row |= {"ours_mb": ours["mb"], "peer_mb": peer["mb"]}
        print(f"{row}: {peer['seconds'] / ours['seconds']:.1f}x", flush=True)
        results = [old for old in results if (old["name"], old["device"]) != (name, row["device"])] + [row]
        RESULTS.write_text(json.dumps(sorted(results, key=lambda r: (r["device"], r["name"])), indent=2) + "\n")


if __name__ == "__main__":
    main(sys.argv[1:] or list(WORKLOADS))
