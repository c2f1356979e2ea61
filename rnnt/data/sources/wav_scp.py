"""Reads the file and channel out of an entry of Kaldi's wav.scp. A command is parsed and never run."""

import os
import re
import shlex
from collections.abc import Callable
from typing import NamedTuple

from rnnt.data.problems import BadRow


class Recording(NamedTuple):
    path: str
    channel: int | None = None


def parse_entry(entry: str) -> Recording:
    if re.search(r"\.ark:\d+$", entry):
        raise BadRow("unsupported audio", f"{entry:.200} lies in a Kaldi archive. Extract it with wav-copy.")
    if not entry.endswith("|"):
        return Recording(entry)
    try:
        program, *words = _words(entry.removesuffix("|"))
        return _PROGRAMS[os.path.basename(program)](words)
    except (KeyError, ValueError) as error:
        raise BadRow(
            "unsupported audio",
            f"the command {' '.join(entry.split())!r:.200} is never run, and is not a plain conversion of one file by "
            "sph2pipe, sox or flac. Write its output to a file, and name that in wav.scp.",
        ) from error


def _words(command: str) -> list[str]:
    lexer = shlex.shlex(command, posix=True, punctuation_chars=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    words = list(lexer)
    if "$" in command or "`" in command or any(set(word) <= set(lexer.punctuation_chars) for word in words):
        raise ValueError("needs a shell")
    return words


def _options(words: list[str], switches: str, valued: str) -> tuple[dict[str, str], list[str]]:
    """Splits words into options and operands. `switches` and `valued` list the options that are allowed."""
    options, operands, rest = {}, [], iter(words)
    for word in rest:
        if word == "-" or not word.startswith("-"):
            operands.append(word)
        elif word in valued.split():
            options[word] = next(rest, "")
        elif word[:2] in valued.split():
            options[word[:2]] = word[2:]
        elif word not in switches.split() and not all(f"-{letter}" in switches.split() for letter in word[1:]):
            raise ValueError(word)
    return options, operands


def _channel(number: str) -> int:
    if int(number) < 1:
        raise ValueError(number)
    return int(number) - 1


def _sph2pipe(words: list[str]) -> Recording:
    options, (path,) = _options(words, switches="-p -u -a", valued="-f -c")
    return Recording(path, _channel(options["-c"]) if "-c" in options else None)


def _flac(words: list[str]) -> Recording:
    _, (path,) = _options(words, switches="-c -d -s -f --stdout --decode --silent --totally-silent", valued="")
    return Recording(path)


def _sox(words: list[str]) -> Recording:
    """Changes of rate, depth and container are dropped, since decoding makes them anyway. `remix N` is a channel."""
    valued = "-t -r -c -b -e --type --rate --channels --bits --encoding"
    _, (path, output, *effects) = _options(words, switches="-q -R -D -G -V0 -V1", valued=valued)
    overrides, _ = _options(words[: words.index(path)], switches="-q -R -D -G -V0 -V1", valued=valued)
    match = re.fullmatch(r"(?:remix (?:(\d+)|-) ?|(?:rate \d+k?|channels 1|dither) ?)*", " ".join(effects))
    if output != "-" or path == "-" or match is None or overrides.keys() - {"-t", "--type"}:
        raise ValueError("changes the audio")  # Before the input, -r and its like overrule the file's header.
    return Recording(path, _channel(match[1]) if match[1] else None)


_PROGRAMS: dict[str, Callable[[list[str]], Recording]] = {"sph2pipe": _sph2pipe, "flac": _flac, "sox": _sox}
