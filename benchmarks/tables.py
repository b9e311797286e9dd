"""Markdown tables that are printed row by row, and the command line that selects a script's sections."""

import argparse
import statistics
from collections.abc import Callable, Sequence
from typing import Any


def print_row(*cells: Any) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_header(*column_names: Any) -> None:
    """Start a new table."""
    print()
    print_row(*column_names)
    print_row(*["---"] * len(column_names))


def format_median_and_range(values: Sequence[float], format_spec: str) -> str:
    """Format `values` as "median (minimum–maximum)"."""
    median = statistics.median(values)
    return f"{median:{format_spec}} ({min(values):{format_spec}}–{max(values):{format_spec}})"


def make_parser(description: str | None) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)


def run_sections(description: str | None, **sections: Callable[[], None]) -> None:
    """Run the sections that the command line names, or all of them if it names none."""
    parser = make_parser(description)
    parser.add_argument("sections", nargs="*", choices=sections)
    for name in parser.parse_args().sections or sections:
        sections[name]()
