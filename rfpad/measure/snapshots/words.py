"""The words of printed or written text: which are numbers, progress bars or secrets."""

import re

from rfpad.measure.frameworks.base import concealed

IGNORED = "\0"
"""It stands for each character that the user asked to ignore, and separates words."""
WORD = re.compile(
    r"[^\W\d]\w{0,24}:(?=[-+]?\.?\d)"
    r"""|(?:\d:\d\d,\d{3}\b|(?!(?<!\d):[-+]?\.?\d)[^\s,;()\[\]{}=|'"\0])+:?|[,;:()\[\]{}=|'"]"""
)
"""`loss:0.5` is two words, and `10:59:59,120` is one."""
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

_SECRET_LABEL = re.compile(
    r"(token|secret|passw(or)?d|passphrase|credentials?|(api|[_.-])keys?|auth\w*|bearer)\W*$",
    re.IGNORECASE,
)
_REST_OF_QUOTE = re.compile(r"""(?<=")(?:\\.|[^"\\\n])*|(?<=')[^'\n]*|""")
_PLAIN = re.compile(
    r"\W*(?:[^\W\d]{0,24}(?:\.[^\W\d]{1,24})*|[\d.:+\-eET/%Z]{1,32}(?:[a-zµ/]{1,8}|[kMGT]i?B)?"
    r"|[a-z]{1,12}/(?:s|sec|second|min|it|step|batch|epoch))\W*"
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
    label, label_end, secret_end = "", 0, 0

    def replacement(word: re.Match[str]) -> str:
        nonlocal label, label_end, secret_end
        if not any(map(str.isalnum, word[0])):
            return word[0]
        is_assigned = label.endswith(":") or re.search("[=:]", text[label_end : word.start()])
        is_value = is_assigned or label == "Bearer" or label.startswith("--")
        if is_value and _SECRET_LABEL.search(label) and word.start() >= secret_end:
            rest = _REST_OF_QUOTE.match(text, word.start())
            secret_end = max(word.end(), rest.end() if rest else 0)
        is_secret = word.start() < secret_end
        is_field = text.startswith((" = ", "["), word.end()) and not is_assigned
        label, label_end = word[0], word.end()
        is_plain = is_field or (len(word[0]) <= 64 and _PLAIN.fullmatch(word[0]))
        return word[0] if is_plain and not is_secret else concealed(word[0])

    return WORD.sub(replacement, text)


def pattern_for(text: str) -> str:
    """A regular expression for this text with any digits in it."""
    if re.fullmatch(r"\d{8,}(\.\d+)?", text):  # A date or a time stamp, and not every number.
        return rf"(?<![\d.])\d{{{len(text.partition('.')[0])}}}\b(\.\d+)?"
    pieces = re.split(r"(0x[\da-f]+|\d+)", text)
    return "".join(
        (r"0x\w+" if piece.startswith("0x") else r"\d+") if index % 2 else re.escape(piece)
        for index, piece in enumerate(pieces)
    ).replace("\\ ", " ")
