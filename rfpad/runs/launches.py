"""Noticing the programs that a process starts, so that each can be expected to report in."""

import os
import re
import shlex
import shutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from rfpad.runs.events import listening

_TOOLS = re.compile(
    r"""(?: git | git-lfs | uname | hostname | date | true | false | echo | printf | sleep | which
          | file | ldconfig | ldd | objdump | ls | cat | cp | mv | rm | ln | mkdir | touch | chmod
          | df | du | tar | gzip | gunzip | zcat | bzip2 | xz | zip | unzip | cf | cd | pwd | exit
          | head | tail | grep | sort | uniq | wc | cut | tr | sed | awk | diff | tee | test | id
          | whoami | md5sum | sha256sum | ps | free | nproc | lscpu | sysctl | getconf | lsb_release
          | nvidia-smi | rocm-smi | nvcc | cc | c\+\+ | gcc | g\+\+ | clang | clang\+\+ | ld | dot
          | qstat | squeue | scontrol | fc-list | ffmpeg | ffprobe | sox | soxi | flac | lame
          | espeak | espeak-ng | sph2pipe | sclite | curl | wget | torch_shm_manager
        ) (?:-\d+|\.exe)?""",
    re.VERBOSE,
)
"""Programs that are known to run no Python."""
_SHELLS = ("sh", "bash", "dash", "zsh")


def watching_launches(on_launch: Callable[[str], None]) -> AbstractContextManager[None]:
    """Call back with the name of each program that is started and could be, or run, Python."""
    spawned_for_popen: list[list[str]] = []

    def launch(program: Any, arguments: Any) -> list[str]:
        is_one_word = isinstance(arguments, str | bytes | os.PathLike)
        words = [os.fsdecode(word) for word in ([arguments] if is_one_word else arguments)]
        for name in _programs([os.fsdecode(program or words[0]), *words[1:]]):
            if not _TOOLS.fullmatch(os.path.basename(name)):
                on_launch(os.path.basename(name))
        return words

    def on_popen(program: Any, arguments: Any, folder: Any, environment: Any) -> None:
        name = os.fsdecode(program or "")
        # Libraries try programs that may be missing. Only a plain name is sure to be looked up so.
        if not name or folder or environment is not None or shutil.which(name):
            spawned_for_popen[:] = [launch(program, arguments)]

    def on_spawn(program: Any, arguments: Any, _: Any) -> None:
        if [[os.fsdecode(word) for word in arguments]] != spawned_for_popen:
            launch(program, arguments)
        spawned_for_popen.clear()

    return listening(
        {
            "subprocess.Popen": on_popen,
            "os.posix_spawn": on_spawn,
            "os.system": lambda command: launch("sh", ["sh", "-c", command]),
            "os.spawn": lambda _, program, arguments, __: launch(program, arguments),
            "os.exec": lambda program, words, _: shutil.which(program) and launch(program, words),
        }
    )


def _programs(words: list[str]) -> Iterator[str]:
    """List the programs that a command runs, looking inside a simple `sh -c` script."""
    is_shell = os.path.basename(words[0]) in _SHELLS and words[1:2] == ["-c"] and len(words) > 2
    if not is_shell or "`" in words[2] or "$(" in words[2]:
        yield words[0]
        return
    lexer = shlex.shlex(words[2].replace("\n", " ; "), posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    try:
        tokens = [token for token in lexer if not re.match(r"\w+=", token)]
    except ValueError:
        yield words[0]
        return
    for before, token in zip([";", *tokens], tokens, strict=False):
        if before and set(before) <= set(";&|(") and not set(token) <= set(";&|()"):
            yield token
