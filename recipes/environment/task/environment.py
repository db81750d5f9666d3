"""A guessing game, to replace with your own environment."""

import random

HIGHEST = 15


class Environment:
    def start(self, seed):
        """The opening text. It may take any column of the row by name."""
        self.secret, self.low, self.high = random.Random(seed).randint(1, HIGHEST), 1, HIGHEST
        return self._question()

    def respond(self, reply):
        """What the model is told next, or None at the end, and this turn's reward."""
        guess = int(reply)  # a ValueError marks the reply as malformed
        if guess == self.secret:
            return None, 1.0
        if guess < self.secret:
            self.low = max(self.low, guess + 1)
        else:
            self.high = min(self.high, guess - 1)
        return self._question(), -0.1

    def demonstrate(self):
        """Optional: a reply for SFT to learn. This one guesses anywhere in the range, which GRPO can improve on."""
        return str(random.randint(self.low, self.high))

    def _question(self):
        return f"Guess my number, from {self.low} to {self.high}."
