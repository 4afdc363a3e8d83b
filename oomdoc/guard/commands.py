"""The commands that are known only to read. The Python guard cannot follow a command, so it runs no others."""

import os
import re
import shlex
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

Words = list[str]

_SHELLS = ("sh", "bash", "zsh", "dash")
_PREFIX = re.compile(r"\w+=.*|env|nohup|time|exec")
_ONLY_READS = re.compile(
    r"(uname|nproc|lscpu|whoami|id|pwd|ls|cat|echo|which|where|ver|getconf|free|df|du|head|wc|grep|true|exit)( .*)?"
    r"|hostname|ldconfig -p|sysctl -n [\w.]+|\S+ (--version|-V)"
    r"|nvidia-smi( (-L|-q|-i|\d+|--(id|format|query-\S+)=\S+))*"
    r"|git (-C \S+ )?(rev-parse|describe|log|show|diff|ls-files)(?!.* --output)( .*)?"
)


def simple_commands(command: Any, is_shell: bool) -> Iterator[Words]:
    """Each program's words, from what `Popen` was given. A shell's redirections count among them."""
    given = [command] if isinstance(command, str | bytes | os.PathLike) else command
    words = [os.fsdecode(word) for word in given]
    if is_shell or (os.name == "nt" and len(words) == 1):
        yield from _split(" ".join(words))
        return
    while words and _PREFIX.fullmatch(words[0]):
        del words[0]
    if len(words) > 2 and program_of(words) in _SHELLS and re.fullmatch(r"-\w*c", words[1]):
        yield from _split(words[2])
    elif words:
        yield words


def program_of(words: Words) -> str:
    return PurePath(words[0]).name.removesuffix(".exe")


def only_reads(words: Words) -> bool:
    is_redirected_or_nested = any(re.search(r"[>`]|\$\(", word) for word in words)
    return not is_redirected_or_nested and bool(_ONLY_READS.fullmatch(" ".join([program_of(words), *words[1:]])))


def _split(line: str) -> Iterator[Words]:
    lexer = shlex.shlex(line.replace("\\\n", " ").replace("\n", " ; "), posix=True, punctuation_chars=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    try:
        tokens = list(lexer)
    except ValueError:  # a quote is left open
        tokens = re.split(r"\s+|(?=[;&|])|(?<=[;&|])", line)
    words: Words = []
    for token in (*filter(None, tokens), ";"):
        if re.fullmatch(r"[;&|()]+", token):
            yield from simple_commands(words, is_shell=False)
            words = []
        else:
            words.append(token)
