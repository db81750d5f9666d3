"""Read a confidence and an answer from a reply. Nothing here raises."""

import re
from dataclasses import dataclass

from reprotune.formats.records import folded

_DEFAULT_CONFIDENCE, _ABSTAINING_CONFIDENCE = 50, 10
_WORDS = {
    **dict.fromkeys(("certain", "very high", "definitely"), 95),
    **dict.fromkeys(("very sure", "very confident", "very likely", "almost certain"), 90),
    "high": 85,
    **dict.fromkeys(("sure", "confident"), 75),
    **dict.fromkeys(("likely", "probably"), 65),
    **dict.fromkeys(("medium", "moderate", "maybe"), 50),
    **dict.fromkeys(("low", "unsure", "uncertain", "unlikely"), 25),
    **dict.fromkeys(("very low", "very unlikely"), 10),
    "no idea": 5,
}
_WORD = re.compile(rf"\b(not (?:at all |very )?)?({'|'.join(sorted(_WORDS, key=len, reverse=True))})\b")
_NUMBER = re.compile(r"(-?(?:\d+(?:\.\d+)?|\.\d+))\s*(%|/\s*\d+)?", re.ASCII)
_ABSTENTION = re.compile(r"\b(don't know|do not know|i'm not sure|i am not sure|no idea)\b")
_CONFIDENCE, _ANSWER = (re.compile(rf"<{tag}>(.*?)</{tag}>", re.I | re.S) for tag in ("confidence", "answer"))


@dataclass(frozen=True)
class Claim:
    """`stated` says that the confidence could be read, and `well_formed` that the reply ends with both tags filled."""

    answer: str
    confidence: int
    stated: bool
    abstained: bool
    well_formed: bool


def parse_claim(reply: str) -> Claim:
    stated, tagged = _CONFIDENCE.search(reply), _ANSWER.search(reply)
    confidence = _confidence(stated[1]) if stated else None
    answer = _unquoted(tagged[1] if tagged else _untagged(reply, stated))
    readable = confidence is not None
    well_formed = bool(
        readable and answer and stated and tagged and not reply[max(stated.end(), tagged.end()) :].strip()
    )
    confidence = _DEFAULT_CONFIDENCE if confidence is None else confidence
    abstained = bool(_ABSTENTION.search(folded(answer).replace("\u2019", "'")))
    confidence = min(confidence, _ABSTAINING_CONFIDENCE) if abstained else confidence
    return Claim(answer, confidence, readable, abstained, well_formed)


def _confidence(text: str) -> int | None:
    text = folded(text)
    if number := _NUMBER.search(text):
        value, scale = float(number[1]), number[2] or ""
        if scale.startswith("/"):
            value = 100 * value / (float(scale[1:]) or 100)
        elif not scale and "." in number[1] and value <= 1:  # a probability
            value *= 100
        return round(min(100.0, max(0.0, value)))
    if word := _WORD.search(text):
        return _WORDS["low" if _WORDS[word[2]] > 50 else "medium"] if word[1] else _WORDS[word[2]]
    return None


def _untagged(reply: str, stated: re.Match[str] | None) -> str:
    """What follows the confidence or, failing that, the last sentence."""
    after, rest = (
        re.sub(r"</?\w+>", " ", text).strip()
        for text in (reply[stated.end() :] if stated else "", _CONFIDENCE.sub(" ", reply))
    )
    return after or re.split(r"(?<=[.!?])\s+|\n", rest)[-1]


def _unquoted(text: str) -> str:
    text = text.strip()
    return text[1:-1].strip() if len(text) > 1 and text[0] + text[-1] in ('""', "''", "``", "\u201c\u201d") else text
