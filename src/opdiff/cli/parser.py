"""A parser that answers a mistake with the likely fix and an example."""

import argparse
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from opdiff.cli.console import complain, language, use_language
from opdiff.core.errors import nearest
from opdiff.core.messages import Message, sentences


class LanguageFlag(argparse.Action):
    """Takes effect at once, so that a mistake later in the line is worded in that language."""

    def __call__(self, parser: Any, namespace: Any, value: Any, flag: Any = None) -> None:
        use_language(value)


class Parser(argparse.ArgumentParser):
    _words: Sequence[str] = ()
    on_mistake: Callable[[Sequence[str]], None] | None = None  # it is given the whole line

    def __init__(self, **options: Any) -> None:
        super().__init__(formatter_class=argparse.RawDescriptionHelpFormatter, **options)

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        """Left to argparse, unknown words are reported by the top parser, which has no flags."""
        self._words = args
        parsed, unknown = super().parse_known_args(args, namespace)
        if unknown:
            self.error(Message("cli.unrecognized", words=" ".join(unknown)))
        return parsed, unknown

    def format_help(self) -> str:
        if language() == "en":
            return super().format_help()
        from opdiff.cli.help_language import in_chinese

        return in_chinese(self)

    def error(self, message: str, hint: str = "") -> NoReturn:
        complain(Message("cli.mistake", prog=self.prog, message=message))
        if hint := hint or self._hint(message):
            complain(hint)
        complain(Message("cli.see_help", epilog=self.epilog, prog=self.prog))
        if self.on_mistake:
            self.on_mistake(self._words)
        self.exit(2)

    def _hint(self, message: str) -> str:
        flags = self._option_string_actions
        # argparse reads -model as -m odel, so its message may not name the mistyped flag.
        for word in (word.partition("=")[0] for word in self._words):
            if word.startswith("-") and word not in flags and (close := nearest(word, flags)):
                return sentences(Message("cli.not_a_flag", word=word), close)
        if message.startswith("argument -o/") and "-out" in flags:
            return Message("cli.out_flag")
        return ""
