"""An argument parser whose errors are one line, with a suggestion."""

import argparse
import textwrap
from collections.abc import Collection
from typing import Any, NoReturn

from gradnet.errors import ConfigError
from gradnet.errors.wording import hint


class _Formatter(argparse.HelpFormatter):
    def _split_lines(self, text: str, width: int) -> list[str]:
        return textwrap.wrap(text, width, break_on_hyphens=False)  # A flag stays in one piece.

    def _fill_text(self, text: str, width: int, indent: str) -> str:
        return "\n".join(indent + line for line in self._split_lines(text, width))


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # An abbreviation that works today would break when a later release adds a flag.
        super().__init__(allow_abbrev=False, add_help=False, formatter_class=_Formatter, **options)
        self.add_argument("-h", "--help", action="help", help="Show this help.")
        self.stray_hint = f"see {self.prog} --help"
        """What to advise when a word is neither a flag nor its value."""

    def error(self, message: str) -> NoReturn:
        raise ConfigError(message)

    def parse(self, arguments: list[str]) -> argparse.Namespace:
        parsed, unknown = self.parse_known_args(arguments)
        if unknown:
            if unknown[0].startswith("-"):
                self.choose("flag", unknown[0].partition("=")[0], self._option_string_actions)
            self.error(f"unexpected argument {unknown[0]!r}; {self.stray_hint}")
        return parsed

    def choose(self, what: str, word: str, valid: Collection[str]) -> str:
        if word not in valid:
            advice = hint(word, valid) or f"; see {self.prog} --help"
            self.error(f"unknown {what} {word}{advice}")
        return word
