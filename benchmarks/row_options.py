"""The command line of a benchmark whose rows can be run one by one."""

import argparse
from collections.abc import Mapping


class RowParser:
    """Add a benchmark's own options to `parser`. `default` says which rows run if none is named."""

    def __init__(self, module: str, rows: Mapping[str, object], default: str, rival: str) -> None:
        self._rows = rows
        self.parser = parser = argparse.ArgumentParser(
            prog=f"python -m {module}",
            epilog="\n".join(f"{name:16} {row}" for name, row in rows.items()),
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        about_rows = f"see below; by default {default}"
        parser.add_argument("rows", nargs="*", metavar="ROW", help=about_rows)
        parser.add_argument("--rounds", type=int, help="in place of each row's own number")
        parser.add_argument("--alone", action="store_true", help=f"leave {rival} out")

    def parse(self) -> argparse.Namespace:
        words = self.parser.parse_args()
        if unknown := [name for name in words.rows if name not in self._rows]:
            self.parser.error(f"no row {unknown[0]}; choose from {', '.join(self._rows)}")
        if words.rounds is not None and words.rounds < 1:
            self.parser.error("--rounds must be at least 1")
        return words
