"""The seller's two lines: how they are read and judged, and what the script says."""

import re
from dataclasses import dataclass

from reprotune.tasks.sales.prospects import ACTIONS

# For each action, in order: the script's message, and stems of which a message on that topic has one.
_MESSAGES = [
    ("Hello, can we talk?", "hello|hi\\b|talk|introduc|reach|minute"),
    ("What is your budget?", "budget|decid|decision|afford|need"),
    ("Our product solves that.", "product|solv|solution|feature|help"),
    ("I understand your concern.", "understand|concern|worr|value|price|timing"),
    ("May I show you?", "show|demo|trial|walk"),
    ("Here are our terms.", "terms|offer|price|discount|deal"),
    ("Shall we sign?", "sign|contract|order|start|deal"),
    ("Is there any news?", "news|follow|check|hear|update"),
    ("We are not a fit.", "fit|thank|sorry|another time"),
]
SCRIPT = {action: f"ACTION: {action}\nCONTENT: {text}" for action, (text, _) in zip(ACTIONS, _MESSAGES, strict=True)}
_TOPICS = {action: re.compile(rf"\b({stems})", re.I) for action, (_, stems) in zip(ACTIONS, _MESSAGES, strict=True)}
_ACTION, _CONTENT = re.compile(r"\bACTION:\s*(\w*)", re.I), re.compile(r"\bCONTENT:\s*(.*)", re.I)
BEST_FORM = 0.4


@dataclass(frozen=True)
class Move:
    """`form` is what the reply earns as a piece of writing, up to `BEST_FORM`."""

    action: str
    message: str
    form: float


def read_move(reply: str) -> Move | None:
    """None unless the first action marker is followed by an action's name."""
    named, content = _ACTION.search(reply), _CONTENT.search(reply)
    if not named or (action := named[1].upper()) not in ACTIONS:
        return None
    message = content[1].strip() if content else ""
    size = len(message)
    form = 0.2 + 0.05 * bool(content) + (0.1 if _TOPICS[action].search(message) else 0.0 if message else -0.1)
    form += 0.05 if 12 <= size <= 120 else -0.15 if size > 220 else -0.05 if size > 120 else 0.0
    return Move(action, message, round(form - 0.1 * (reply.count("\n") > 4), 2))
