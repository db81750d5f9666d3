"""Multi-label answers: parsing, scores, and the baselines that a language model has to beat."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from statistics import fmean
from unicodedata import normalize

from reprotune.formats.storage import Row

Labels = frozenset[str]
_WRAPPING = " \t\r.!`'\"*[]()-"


@dataclass(frozen=True)
class Answer:
    """The labels that a reply names, and the number of its pieces that are no label."""

    labels: Labels
    junk: int = 0

    @property
    def size(self) -> int:
        return len(self.labels) + self.junk


def split_labels(text: str) -> list[str]:
    """Split on commas, semicolons and lines. Letter case, quotes and a full stop around a label do not matter."""
    return [piece for raw in re.split(r"[,;\n]", normalize("NFKC", text).lower()) if (piece := raw.strip(_WRAPPING))]


def parse_answer(reply: str, known: Collection[str]) -> Answer:
    pieces = split_labels(reply)
    return Answer(frozenset(piece for piece in pieces if piece in known), sum(piece not in known for piece in pieces))


def f1(answer: Answer, gold: Labels) -> float:
    """Junk counts as a wrong label, so that padding an answer is never free."""
    return 2 * len(answer.labels & gold) / (answer.size + len(gold))


def overall_metrics(answers: Sequence[Answer], golds: Sequence[Labels]) -> dict[str, float]:
    pairs = list(zip(answers, golds, strict=True))
    return {
        "exact": fmean(answer == Answer(gold) for answer, gold in pairs),
        "any": fmean(bool(answer.labels & gold) for answer, gold in pairs),
    }


def label_rows(answers: Sequence[Answer], golds: Sequence[Labels], known: Sequence[str]) -> list[Row]:
    """Each label's F1 (as `score`), precision and recall."""
    named = Counter(label for answer in answers for label in answer.labels)
    wanted = Counter(label for gold in golds for label in gold)
    hit = Counter(label for answer, gold in zip(answers, golds, strict=True) for label in answer.labels & gold)
    return [
        {
            "group": label,
            "rows": wanted[label],
            "score": 2 * hit[label] / max(1, named[label] + wanted[label]),
            "precision": hit[label] / max(1, named[label]),
            "recall": hit[label] / max(1, wanted[label]),
        }
        for label in known
    ]


def best_constant(golds: Sequence[Labels]) -> Labels:
    """The one answer with the highest mean F1 on `golds`.

    For a fixed size, F1 is a sum over the answer's labels, so the best answer of each size is a top-k.
    """
    counts = Counter(golds)
    known = sorted(frozenset().union(*counts))

    def best_of_size(size: int) -> tuple[float, Labels]:
        gains = dict.fromkeys(known, 0.0)
        for gold, count in counts.items():
            for label in gold:
                gains[label] += 2 * count / (size + len(gold))
        top = sorted(known, key=lambda label: -gains[label])[:size]
        return sum(gains[label] for label in top), frozenset(top)

    return max((best_of_size(size) for size in range(1, len(known) + 1)), key=lambda scored: scored[0])[1]


def tfidf_guesses(texts: Sequence[str], golds: Sequence[Labels], held_out: Sequence[str]) -> list[Labels]:
    """TF-IDF with a logistic regression per label: the labels over one half, and always the likeliest one."""
    import numpy as np
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import LogisticRegression

    vectorizer = TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True, token_pattern=r"\w+|[^\w\s]")
    known_rows, new_rows = vectorizer.fit_transform(texts), vectorizer.transform(held_out)
    known = sorted(frozenset().union(*golds))
    chances = np.ones((len(held_out), len(known)))
    for column, label in enumerate(known):
        has_label = [label in gold for gold in golds]
        if not all(has_label):
            model = LogisticRegression(C=10, class_weight="balanced", solver="liblinear", random_state=0)
            chances[:, column] = model.fit(known_rows, has_label).predict_proba(new_rows)[:, 1]
    return [frozenset(known[i] for i in np.flatnonzero(row >= min(0.5, row.max()))) for row in chances]
