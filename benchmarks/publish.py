"""Copy the winners in `reports/` into the package, with a file for each version of Triton."""

from pathlib import Path

from autotune.winners import layers, published
from tuning_db import Export

REPORTS = Path(__file__).parent.parent / "reports"


def main() -> None:
    with layers.open_layers(sorted(REPORTS.glob("*/winners.jsonl"))) as stores:
        winners, ceilings = layers.winners_in(stores), layers.ceilings_in(stores)
    for triton in {winner.triton for winner in winners}:
        export = Export((winner for winner in winners if winner.triton == triton), ceilings)
        path = published.winners_file(triton)
        path.write_bytes(export.database(path))


if __name__ == "__main__":
    main()
