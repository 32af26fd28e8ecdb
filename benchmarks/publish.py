"""Copy the winners in `reports/` into the package, with a file for each version of Triton."""

import argparse
from pathlib import Path

from autotune.search.history import MAX_HISTORY
from autotune.winners import layers, published
from autotune_kernels.gemm.op import GEMM
from tuning_db import Export, Store, merge_into

REPORTS = Path(__file__).parent.parent / "reports"


def publish_winners() -> None:
    with layers.open_layers(sorted(REPORTS.glob("*/winners.jsonl"))) as stores:
        winners, ceilings = layers.winners_in(stores), layers.ceilings_in(stores)
    for triton in {winner.triton for winner in winners}:
        export = Export((winner for winner in winners if winner.triton == triton), ceilings)
        path = published.winners_file(triton)
        path.write_bytes(export.database(path))


def publish_trials(database: Path) -> None:
    with Store(database) as source:
        trials = source.timed_trials(GEMM.name, MAX_HISTORY)[::-1]
    for capability in {trial.gpu.capability for trial in trials}:
        with Store.in_memory(path := published.trials_file(capability)) as store:
            merge_into(store, (), (trial for trial in trials if trial.gpu.capability == capability), {})
            path.write_bytes(store.serialize())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=Path, metavar="DB", help="also replace the package's trials with this one's")
    args = parser.parse_args()
    publish_winners()
    if args.trials:
        publish_trials(args.trials)


if __name__ == "__main__":
    main()
