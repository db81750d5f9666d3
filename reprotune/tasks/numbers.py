"""Numbers in text, as exact values: `1,200`, `$1200.00` and `2400/2` are equal, and `-5` is not `5`."""

import re
from fractions import Fraction
from unicodedata import normalize

MARKER = "####"
_DIGITS = r"(?:[1-9]\d{0,2}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+"
# After a word, a digit or a bracket, a hyphen subtracts or joins. It is no sign there.
_NUMBER = re.compile(
    rf"(?P<sign>(?<![\w)])-)?[$€£¥]?(?:(?P<whole>\d+) (?=\d+/\d))?(?P<top>{_DIGITS})"
    rf"(?:e(?P<power>[+-]?\d{{1,2}})(?!\d))?(?: ?/ ?(?P<bottom>{_DIGITS}))?",
    re.IGNORECASE | re.ASCII,
)
_LATEX = [
    (re.compile(r"\\[dt]?frac\{(-?[\d.]+)\}\{([\d.]+)\}"), r"\1/\2"),
    (re.compile(r"\{,\}|,\\!"), ","),
    (re.compile(r"\\(?=[$%])|\\text\b"), ""),
]
_DELIMITED = re.compile(rf"{MARKER}[ \t]*([^\n]*)|\\boxed\{{([^\n]*)\}}|<answer>([^<]*)</answer>", re.IGNORECASE)
_MAX_LENGTH = 200  # characters; a longer number is no answer, and Python would be slow to read it


def numbers_in(text: str) -> list[Fraction | None]:
    """None stands for something that looks like a number and has no value, such as 1/0."""
    if not text.isascii():
        text = normalize("NFKC", re.sub("(?<=\\d)(?=[¼-¾⅐-⅞])", " ", re.sub("(?=[²³¹⁰-⁹])", "^", text)))
        text = text.replace("\u2212", "-").replace("\u2044", "/")
    for pattern, plain in _LATEX if "\\" in text or "{" in text else ():
        text = pattern.sub(plain, text)
    return [_value(found) for found in _NUMBER.finditer(text)]


def _value(found: re.Match[str]) -> Fraction | None:
    if len(found[0]) > _MAX_LENGTH:
        return None
    top, bottom = (Fraction((found[part] or "1").replace(",", "")) for part in ("top", "bottom"))
    if not bottom:
        return None
    value = int(found["whole"] or 0) + top * Fraction(10) ** int(found["power"] or 0) / bottom
    return -value if found["sign"] else value


def value_of(text: str) -> Fraction | None:
    """The one number in a text, or after its last `=`. A text with several, such as `3 or 4`, commits to none."""
    found = numbers_in(text.rpartition("=")[2])
    return found[0] if len(found) == 1 and not re.search(r"\\(sqrt|pi)|[√π]", text) else None


def stated_value(text: str) -> Fraction | None:
    """A number in the data. What a spreadsheet may mean by `(5)`, `5-` or `#DIV/0!` is not guessed."""
    return None if re.search(r"^\(.*\)$|\d-$|^#", text.strip()) else value_of(text)


def delimited(text: str) -> str | None:
    r"""The last answer that is set off by `####`, `\boxed{}` or `<answer>` tags."""
    found = _DELIMITED.findall(text)
    return "".join(found[-1]) if found else None


def final_value(text: str) -> Fraction | None:
    """The delimited answer's value or, with no delimiter, the text's last number."""
    if (answer := delimited(text)) is not None:
        return value_of(answer)
    return (numbers_in(text) or [None])[-1]


def as_json(value: Fraction | None) -> int | float | None:
    return None if value is None else int(value) if value.denominator == 1 else float(value)
