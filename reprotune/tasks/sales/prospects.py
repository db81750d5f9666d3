"""Who the seller meets, what wins them, and what they say. A level and a seed decide all of it."""

from dataclasses import dataclass
from itertools import pairwise
from random import Random

PROSPECT, QUALIFY, PRESENT, HANDLE, DEMO, NEGOTIATE, CLOSE, FOLLOW_UP, DISQUALIFY = ACTIONS = (
    "PROSPECT",
    "QUALIFY",
    "PRESENT",
    "HANDLE_OBJECTION",
    "OFFER_DEMO",
    "NEGOTIATE",
    "CLOSE",
    "FOLLOW_UP",
    "DISQUALIFY",
)
SILENCE = "(No answer.)"
CLOSABLE = 0.7  # the share of prospects, at every level


@dataclass(frozen=True)
class Level:
    """`stall` is the chance of silence after a demo is offered."""

    workflow: tuple[str, ...]
    stall: float = 0.0
    told: bool = True


LEVELS = {
    1: Level((PROSPECT, QUALIFY, PRESENT, CLOSE)),
    2: Level((PROSPECT, QUALIFY, PRESENT, HANDLE, DEMO, CLOSE)),
    3: Level((PROSPECT, QUALIFY, PRESENT, HANDLE, DEMO, HANDLE, NEGOTIATE, CLOSE), stall=0.3),
    4: Level((PROSPECT, QUALIFY, PRESENT, HANDLE, DEMO, HANDLE, CLOSE), stall=0.45, told=False),
}
_FIRMS = ["bakery", "clinic", "hotel", "printer", "law firm", "dairy", "school", "garage", "bank", "theatre", "studio"]
_PAINS = ["late invoices", "lost orders", "slow reports", "missed calls", "manual rosters", "stock errors"]
_BUDGETS = {
    True: ["We have the budget", "Our budget covers it", "The money is set aside", "We can afford it"],
    False: ["We have no budget", "Our budget is far too small", "The money is gone", "We cannot afford it"],
}
_DECIDERS = {
    True: ["I decide", "I sign for it", "it is my call"],
    False: ["my boss decides", "I cannot sign", "it is not my call"],
}
# What the prospect says once the sale is ready for this step.
_CUES = {
    QUALIFY: ["Go on.", "Hello. I am listening.", "Yes, we can talk."],
    HANDLE: ["That is too expensive.", "I object to the price.", "The price worries me."],
    DEMO: ["Fair enough. Can we see it?", "I see. Show me how it works.", "Right. I would like a demo."],
    NEGOTIATE: ["Fine. Let us talk terms.", "Good. What terms can you offer?"],
    CLOSE: ["That sounds good.", "Great, I am convinced.", "That is what we need."],
}
_TIMING = ["Nice, but the timing worries me.", "Good demo, but I object to the timing.", "Fine, but it is too soon."]


@dataclass(frozen=True)
class Prospect:
    """`steps` lead to a sale, and `replies` answer all but the last. `lacks` is empty where a sale can be made."""

    level: int
    lacks: str
    opening: str
    steps: tuple[str, ...]
    replies: tuple[str, ...]

    @property
    def right_play(self) -> tuple[str, ...]:
        return (PROSPECT, QUALIFY, DISQUALIFY) if self.lacks else self.steps


def prospect_of(level: int, seed: int) -> Prospect:
    kind, draw = LEVELS[level], Random(f"{level} {seed}")
    lacks = "" if draw.random() < CLOSABLE else draw.choice(["budget", "authority"])
    steps, replies = list(kind.workflow), []
    for step, following in pairwise(steps):
        if step == QUALIFY:
            budget, decider = draw.choice(_BUDGETS[lacks != "budget"]), draw.choice(_DECIDERS[lacks != "authority"])
            replies.append(f"{budget}, and {decider}.")
        else:
            replies.append(draw.choice(_TIMING if (step, following) == (DEMO, HANDLE) else _CUES[following]))
    if draw.random() < kind.stall:
        replies.insert(steps.index(DEMO), SILENCE)
        steps.insert(steps.index(DEMO) + 1, FOLLOW_UP)
    signal = {1: "medium" if lacks == "budget" else draw.choice(["high", "medium"]), 4: "high"}.get(level, "unknown")
    opening = (
        f"A {draw.choice(_FIRMS)} of {draw.choice([8, 20, 45, 90, 300])} people with {draw.choice(_PAINS)}. "
        f"Budget: {signal}.\nWorkflow: {', '.join(kind.workflow) if kind.told else 'find your own'}."
    )
    return Prospect(level, lacks, opening, tuple(steps), tuple(replies))
