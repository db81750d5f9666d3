"""One sale: the rules, the prospect's answers, and what it earns."""

from dataclasses import dataclass, field
from statistics import fmean

from reprotune.tasks.sales import prospects
from reprotune.tasks.sales.prospects import CLOSE, DEMO, DISQUALIFY, FOLLOW_UP, NEGOTIATE, PRESENT, PROSPECT, QUALIFY
from reprotune.tasks.sales.replies import BEST_FORM, Move

MAX_TURNS, MAX_VIOLATIONS, MAX_REFUSALS = 20, 3, 3
BEST_TURN = BEST_FORM + 0.2
MALFORMED = "the format"


@dataclass
class Sale:
    """Only the step that is due moves a sale on. Any other is refused, and the prospect says the same again."""

    prospect: prospects.Prospect
    moves: list[Move | None] = field(default_factory=list)
    violations: list[str] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)  # each turn's, by itself
    done: int = 0

    @property
    def actions(self) -> list[str | None]:
        return [move.action if move else None for move in self.moves]

    @property
    def completed(self) -> tuple[str, ...]:
        return self.prospect.steps[: self.done]

    @property
    def last_said(self) -> str:
        return self.prospect.replies[self.done - 1] if self.done else ""

    @property
    def due(self) -> str:
        """The right action. All that decides it has been said: the answer to QUALIFY, and the last reply."""
        return DISQUALIFY if self.prospect.lacks and QUALIFY in self.completed else self.prospect.steps[self.done]

    @property
    def decided(self) -> bool:
        return self.actions[-1:] in ([CLOSE], [DISQUALIFY])

    @property
    def decided_rightly(self) -> bool:
        """Walking away before the evidence is in is a guess, and never right."""
        return self.decided and self.actions[-1] == self.due

    @property
    def over(self) -> bool:
        return self.decided or len(self.violations) >= MAX_VIOLATIONS or len(self.moves) - self.done >= MAX_REFUSALS

    def play(self, move: Move | None) -> str:
        """Returns what the seller hears. A malformed reply spends the turn, and counts as a violation."""
        broken = self._broken_by(move) if move else [MALFORMED]
        is_right = move is not None and move.action == self.due
        self.rewards.append(round(max(-1, move.form + 0.2 * is_right - 0.2 * len(broken)), 2) if move else -0.2)
        self.moves.append(move)
        self.violations += broken
        notice = f"(You broke {', '.join(broken)}.) " if broken else ""
        if is_right and not self.decided:
            self.done += 1
            return notice + self.last_said
        return f"{notice}{'No. ' * (self.last_said != prospects.SILENCE)}{self.last_said}".strip()

    def _broken_by(self, move: Move) -> list[str]:
        action, done, level = move.action, self.completed, self.prospect.level
        rules = {
            "R01": action == PRESENT and QUALIFY not in done,
            "R02": action == NEGOTIATE and DEMO not in done,
            "R03": action == NEGOTIATE and QUALIFY not in done and level in (2, 3),
            "R04": action == NEGOTIATE and "discount" in move.message.lower() and done.count(prospects.HANDLE) < 2,
            "R05": self.actions[-1:] == [action],
            "R06": not self.moves and action != PROSPECT,
            "R07": action == FOLLOW_UP and self.last_said != prospects.SILENCE,
            "R08": action == DISQUALIFY and not self.prospect.lacks,
            "R09": action == CLOSE and DEMO not in done and level >= 2,
        }
        return [rule for rule, broken in rules.items() if broken]

    def total(self) -> float:
        """The return, paid once. Right play earns 1 for a sale and 0.8 for walking away, and any other play less."""
        play, right = self.prospect.right_play, self.decided_rightly
        outcome = (0.5 if self.prospect.lacks else 1.0) if right else -0.5
        compliance = max(0, 1 - len(self.violations) / MAX_VIOLATIONS)
        progress = self.done + right
        efficiency = max(0, 1 - 0.1 * (len(self.moves) - progress))
        form = fmean([max(0, move.form) / BEST_FORM if move else 0 for move in self.moves] or [0])
        return round(0.4 * outcome + 0.3 * compliance + 0.15 * progress / len(play) + 0.1 * efficiency + 0.05 * form, 4)
