"""Play episodes and grade them. Training and evaluation, of one turn or many, all take this path."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from reprotune import UserError
from reprotune.backends.protocol import Backend, Datum, Request, Sampling
from reprotune.formats.examples import Example
from reprotune.formats.storage import seed_of
from reprotune.model.chat import Chat
from reprotune.tasks.protocol import AT_THE_END, Episode, Grade, Task, Transcript

MAX_TURNS = 64


@dataclass(frozen=True)
class Rollout:
    """`turns` hold the sampled ids as they were drawn, each behind the prompt that the sampler saw."""

    transcript: Transcript
    turns: list[Datum]
    grade: Grade

    @property
    def tokens(self) -> int:
        return sum(len(turn.reply) for turn in self.turns)


@dataclass
class _Game:
    example: Example
    episode: Episode
    seed: int
    turns: list[Datum] = field(default_factory=list)
    over: bool = False
    truncated: bool = False

    def __post_init__(self) -> None:
        self.messages = list(self.episode.start())

    @property
    def tokens(self) -> list[int]:
        return [token for turn in self.turns for token in turn.reply]


@dataclass(frozen=True)
class Player:
    backend: Backend
    chat: Chat
    task: Task
    progress: tuple[int, int] = AT_THE_END

    def play(self, examples: Sequence[Example], group_size: int, sampling: Sampling, seed: int) -> list[list[Rollout]]:
        """A group of graded episodes for each example. An episode's luck depends on `seed` and its example alone."""
        games = [
            _Game(example, self.task.episode(example, seed_of(seed, example.id)), seed_of(seed, example.id, member))
            for example in examples
            for member in range(group_size)
        ]
        while live := [game for game in games if not game.over]:
            self._take_turn(live, sampling)
        transcripts = [
            Transcript(game.example, game.messages, game.truncated, game.episode.outcome(), game.tokens, self.progress)
            for game in games
        ]
        played = zip(transcripts, games, grade(self.task, transcripts), strict=True)
        rollouts = [Rollout(transcript, game.turns, found) for transcript, game, found in played]
        return [rollouts[start : start + group_size] for start in range(0, len(rollouts), group_size)]

    def _take_turn(self, games: list[_Game], sampling: Sampling) -> None:
        requests, asking = [], []
        for before, game in zip([None, *games], games, strict=False):
            if before is None or before.messages != game.messages:
                prompt = self.chat.prompt(game.messages)
            if len(prompt) + sampling.max_new_tokens > self.chat.max_tokens or len(game.turns) == MAX_TURNS:
                game.over = game.truncated = True
            else:
                requests.append(Request(prompt, seed_of(game.seed, len(game.turns))))
                asking.append(game)
        for game, request, sample in zip(asking, requests, self.backend.sample(requests, sampling), strict=True):
            if not all(map(math.isfinite, sample.logprobs)):
                raise FloatingPointError("the model's probabilities are not finite")
            reply = self.chat.text(sample.tokens)
            game.turns.append(Datum(request.prompt, sample.tokens, sampled_logprobs=sample.logprobs))
            game.truncated = sample.tokens[-1] not in sampling.stop_tokens
            following = game.episode.respond(reply)
            game.messages += [{"role": "assistant", "content": reply}, *following]
            game.over = game.truncated or not following


def grade(task: Task, transcripts: list[Transcript]) -> list[Grade]:
    """A failed grader never becomes a reward."""
    try:
        grades = task.grade(transcripts)
    except Exception as error:
        culprit = next((transcript for transcript in transcripts if _fails_alone(task, transcript)), None)
        where = _name(culprit) if culprit else f"a batch that starts with {_name(transcripts[0])}"
        cause = error if isinstance(error, UserError) else repr(error)
        raise UserError(f"The reward failed on {where}: {cause}. Mend it, or return None there.") from None
    for transcript, found in zip(transcripts, grades, strict=True):
        if not all(map(math.isfinite, [found.reward or 0, found.score or 0, *found.parts.values()])):
            raise UserError(f"The reward is not finite on {_name(transcript)}: {found}. Return None for no verdict.")
    return grades


def _fails_alone(task: Task, transcript: Transcript) -> bool:
    try:
        task.grade([transcript])
    except Exception:
        return True
    return False


def _name(transcript: Transcript) -> str:
    opening = str(transcript.example.prompt[-1]["content"])
    return f"row {transcript.example.id} ({opening[:60]!r}) with the reply {transcript.reply[:60]!r}"


def playable(
    chat: Chat, task: Task, examples: Sequence[Example], max_new_tokens: int, allowed: float, what: str
) -> list[Example]:
    """The examples whose opening leaves room for a reply."""
    return chat.fitting(
        examples, lambda row: len(chat.prompt(task.episode(row, 0).start())) + max_new_tokens, allowed, what
    )
