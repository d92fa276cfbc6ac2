"""The words of printed or written text: which are numbers, times, progress bars or secrets."""

import re
from collections.abc import Sequence

from rfpad.measure.frameworks.base import concealed

IGNORED = "\0"
"""It stands for each character that the user asked to ignore, and separates words."""
WORD = re.compile(r"""(?:\d:\d\d,\d{3}\b|[^\s,()\[\]{}=|'"\0])+|[,()\[\]{}=|'"]""")
NUMBER = re.compile(r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?")

_TERMINAL_CODE = re.compile(r"\x1b\[[\d;]*[A-Za-z]")
_AMOUNT = r"(?:[\d.]+[kMGTPEZY]?|\?)"
_TQDM_TIMES = rf"\[[\d:]+(?:<[\d:?]+)?, +{_AMOUNT}[^\]\r\n]*/[^\r\n]*?\] *"
_TQDM = rf"\r[^\r\n]{{0,500}}?(?:\d%\|[^|\r\n]*\| {_AMOUNT}/)?{_AMOUNT}\w* {_TQDM_TIMES}"
_KERAS_STEP = r"\d+s(?: -)? \d+[mu]?s/(?:step|epoch)"
_KERAS_METRICS = r"(?: - [^\s:]+: (?:-?\d+\.\d{4}(?:e[-+]\d\d)?|nan|-?inf))*"
_KERAS_BAR = r"(?:━{20}|\[[=>.]{30}\](?: -)?)"
_KERAS = (
    rf"\x08*\r? {{0,12}}(?<!\d)\d+/(?:\d+ {_KERAS_BAR} (?:ETA: )?[\d:]+s?(?: \d+[mu]?s/step)?"
    rf"|\d+ - {_KERAS_STEP}|Unknown {_KERAS_STEP}){_KERAS_METRICS} *"
)
_BARS = re.compile(rf"(?:{_KERAS}|{_TQDM}|\r +\r|\x08+)+(\r?\n)?")

_UNIT = r"(?:[nuµm]?s|secs?|seconds?|mins?|minutes?|h|hours?|fps|[kMGT]i?B|\w*/(?:s|sec)|m?s/\w+)"
_VARYING = re.compile(
    rf"\d{_UNIT}\b|\d:\d\d|0x[\da-f]{{6}}"
    r"|(?<![\d.])20\d\d[-/]?[01]\d[-/]?[0-3]\d|^1[5-9]\d{8}(\.\d+|\d{3,9})?\W?$"
    r"|^(Mon|Tue|Wed|Thu|Fri|Sat|Sun|Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)$"
)
_VARYING_LABEL = re.compile(
    r"time|elapsed|took|duration|speed|throughput|latency|second|per_sec|memory"
    r"|(?<![a-z])(eta|fps|rtf|date|pid|mem|rss|m?s|secs?)(?![a-z])",
    re.IGNORECASE,
)
_SECRET_LABEL = re.compile(
    r"(token|secret|passw(or)?d|passphrase|credentials?|api.?key|auth\w*|bearer)\W*$", re.IGNORECASE
)
_PLAIN = re.compile(
    r"\W*(?:[^\W\d]{0,24}(?:\.[^\W\d]{1,24})*|[\d.:+\-eET/%Z]{1,32}(?:[a-zµ/]{1,8}|[kMGT]i?B)?)\W*"
)


def without_progress_bars(text: str) -> str:
    """Remove the bars of Keras and tqdm, and the lines that held nothing else."""
    text = text.replace(IGNORED, "\\x00")
    if not any(sign in text for sign in ("\r", "s/step", "\x08")):
        return text
    text = _TERMINAL_CODE.sub("", text.replace("\r\n", "\n"))

    def replacement(bars: re.Match[str]) -> str:
        starts_line = not bars.start() or text[bars.start() - 1] == "\n"
        return "" if starts_line else bars[1] or ""

    return _BARS.sub(replacement, text)


def without_secrets(text: str) -> str:
    """Keep numbers and ordinary words. Any other word could be a key, and becomes a digest."""
    label, label_end = "", 0

    def replacement(word: re.Match[str]) -> str:
        nonlocal label, label_end
        if not any(map(str.isalnum, word[0])):
            return word[0]
        is_assigned = label.endswith(":") or re.search("[=:]", text[label_end : word.start()])
        is_secret = (is_assigned or label == "Bearer") and _SECRET_LABEL.search(label)
        is_field = text.startswith((" = ", "["), word.end()) and not is_assigned
        label, label_end = word[0], word.end()
        is_plain = is_field or (len(word[0]) <= 64 and _PLAIN.fullmatch(word[0]))
        return word[0] if is_plain and not is_secret else concealed(word[0])

    return WORD.sub(replacement, text)


def label_of_varying(line: str, word: re.Match[str]) -> str | None:
    """If a word could be a time, a speed or the like, return a pattern that finds its place."""
    before = _real_words(line[max(0, word.start() - 80) : word.start()])
    after = _real_words(line[word.end() : word.end() + 40])[:1]
    is_numeric = any(map(str.isdigit, word[0]))
    if is_numeric and (label := next(filter(_VARYING_LABEL.search, _until_number(before)), None)):
        return re.escape(label)
    if is_numeric and after and re.fullmatch(rf"{_UNIT}\W?", after[0]):
        return rf"\S+ {re.escape(after[0])}"
    if _VARYING.search(word[0]):
        return pattern_for(word[0])
    return None


def pattern_for(text: str) -> str:
    """A regular expression for this text with any digits in it."""
    pieces = re.split(r"(0x[\da-f]+|\d+)", text)
    return "".join(
        (r"0x\w+" if piece.startswith("0x") else r"\d+") if index % 2 else re.escape(piece)
        for index, piece in enumerate(pieces)
    ).replace("\\ ", " ")


def _real_words(text: str) -> list[str]:
    return [word for word in WORD.findall(text) if any(map(str.isalnum, word))]


def _until_number(before: Sequence[str]) -> list[str]:
    """The last few words before a place, nearest first, as far back as the previous value."""
    words = []
    for word in reversed(before[-3:]):
        if NUMBER.match(word):
            break
        words.append(word)
    return words
