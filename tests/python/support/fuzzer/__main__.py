"""Compares converted blocks with stock ones for a range of seeds, and prints every failure."""

import argparse
import math
import sys
import time
from concurrent.futures import ProcessPoolExecutor

from fuzzer import campaign

_SEEDS_PER_PROCESS = 500
"""Each capture leaves some memory behind, which only a new process gets back."""


def main():
    parser = argparse.ArgumentParser(prog="python -m fuzzer", description=__doc__)
    parser.add_argument(
        "--seeds", type=int, nargs=2, default=(0, 200), metavar=("FIRST", "END"), help="END is left out"
    )
    parser.add_argument("--only", type=int, nargs="+", metavar="SEED", help="run these seeds in place of a range")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--jobs", type=int, default=1, help="the number of processes")
    options = parser.parse_args()
    seeds, jobs, start = options.only or range(*options.seeds), options.jobs, time.monotonic()
    size = min(_SEEDS_PER_PROCESS, math.ceil(len(seeds) / jobs))
    batches = [seeds[first : first + size] for first in range(0, len(seeds), size)]
    if len(batches) == 1:
        parts = [campaign.tally(seeds, options.device)]
    else:
        with ProcessPoolExecutor(jobs, max_tasks_per_child=1) as pool:
            parts = list(pool.map(campaign.tally, batches, [options.device] * len(batches)))
    failures, valid, fused = zip(*parts, strict=True)
    failures = sorted(seed for part in failures for seed in part)
    print(f"{len(seeds)} seeds took {time.monotonic() - start:.0f} s.")
    print(f"Stock ran {sum(valid)} of the blocks, and {sum(fused)} of those were fused.")
    print(f"{len(failures)} failed:", *failures)
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
