"""Score the 360 test digits on a local Dask cluster, with a simulated Sophgo chip per worker.

pip install "dask[distributed]" && fdhw simulator install && python examples/dask_digits.py
"""

from __future__ import annotations

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from distributed import Client, LocalCluster, as_completed
from tqdm import tqdm

import fdhw

DIGITS = Path(__file__).parent / "digits"
BLOCK_ROWS = 30

Block = dict[str, Any]


def local_cluster(workers: int) -> LocalCluster:
    """Start worker processes that can be reached from this machine only."""
    return LocalCluster(
        n_workers=workers,
        threads_per_worker=1,
        processes=True,
        host="127.0.0.1",
        dashboard_address=None,
        # Even with no dashboard the scheduler serves HTTP, by default on a fixed port.
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
    )


def read_blocks() -> list[Block]:
    """Return the digits in blocks. The model takes ``image``; the rest passes through it."""
    with np.load(DIGITS / "test_set.npz") as arrays:
        table = {"image": arrays["image"], "label": arrays["label"]}
    table["id"] = np.arange(len(table["label"]))
    return [
        {name: column[start : start + BLOCK_ROWS] for name, column in table.items()}
        for start in range(0, len(table["id"]), BLOCK_ROWS)
    ]


def score(client: Client, blocks: list[Block], on_block: Callable[[], object]) -> Block:
    """Run every block on some worker, and join the results in order."""
    # Isolation is optional. Here it also keeps the simulator's chatter off the terminal.
    model = DIGITS / "digits.bmodel"
    predictor = fdhw.Predictor(model, simulator=True, any_batch=True, isolate=True)
    futures = client.map(predictor, blocks)
    for _ in as_completed(futures):
        on_block()
    results = client.gather(futures)
    return {name: np.concatenate([block[name] for block in results]) for name in results[0]}


def main() -> None:
    parser = argparse.ArgumentParser(description="Score the test digits on a local Dask cluster.")
    parser.add_argument("--workers", type=int, default=2)
    workers = parser.parse_args().workers
    if workers < 1:
        parser.error("--workers must be at least 1")
    blocks = read_blocks()
    with (
        local_cluster(workers) as cluster,
        Client(cluster) as client,
        tqdm(total=len(blocks), unit="block", disable=None) as progress,
    ):
        table = score(client, blocks, progress.update)
    wrong = table["id"][table["probs_Softmax"].argmax(axis=1) != table["label"]]
    total = len(table["id"])
    print(f"{total - len(wrong)} of {total} right; the wrong ones are {wrong.tolist()}")


if __name__ == "__main__":
    main()
