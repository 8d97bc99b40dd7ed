"""Rewrites the tables of a page from the lines of `linrec bench --json`.

Each backend replaces what lies between `<!-- BACKEND -->` and the next `<!-- end -->`.
A case that was run several times gets its median.
"""

import argparse
import json
import re
import statistics
import sys
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

COLUMNS = ("forward", "floor", "train")


@dataclass
class Table:
    device: str
    runs: dict[str, dict[str, list[float]]] = field(default_factory=dict)  # by case and column

    def markdown(self) -> str:
        def cell(runs: list[float]) -> str:
            us = statistics.median(runs) if runs else None
            return "" if us is None else f"{us:.1f}" if us < 100 else f"{us:.0f}"

        rows = [
            f"{self.device}:",
            "",
            "|Case|Forward, µs|Its floor|Train, µs|",
            "|---|--:|--:|--:|",
        ]
        rows += [
            "|".join(["", case, *(cell(runs[column]) for column in COLUMNS), ""])
            for case, runs in self.runs.items()
        ]
        return "\n".join(rows)


def read_tables(lines: Iterable[str]) -> dict[str, Table]:
    tables: dict[str, Table] = {}
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            row = json.loads(line)
            table = tables.setdefault(row["backend"], Table(row["device"]))
            case = f"{row['case']} {row.get('change', '')}".strip()
            runs = table.runs.setdefault(case, defaultdict(list))
            runs[row["pass"]].append(float(row["us"]))
            runs["floor"].append(float(row["floor_us"]))
        except (ValueError, KeyError, TypeError) as fault:
            message = f"line {number} is not from `linrec bench --json`: {fault!r}"
            raise ValueError(message) from None
        if row["device"] != table.device:
            raise ValueError(f"line {number} is from {row['device']}, not {table.device}")
    if not tables:
        raise ValueError("there are no results")
    return tables


def with_tables(page: str, tables: dict[str, Table]) -> str:
    for backend, table in tables.items():
        found = re.search(f"<!-- {re.escape(backend)} -->(.*?)<!-- end -->", page, re.DOTALL)
        if not found:
            raise ValueError(f"the page has no place for {backend}")
        page = f"{page[: found.start(1)]}\n{table.markdown()}\n{page[found.end(1) :]}"
    return page


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="a file of JSON lines")
    parser.add_argument("page", type=Path, help="such as docs/performance.md")
    options = parser.parse_args()
    try:
        tables = read_tables(options.results.read_text("utf-8-sig").splitlines())
        options.page.write_text(with_tables(options.page.read_text("utf-8"), tables), "utf-8")
    except (OSError, ValueError) as fault:
        print(f"{parser.prog}: {fault}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
