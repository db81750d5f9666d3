"""Play episodes and grade them. Training and evaluation, of one turn or many, all take this path."""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import islice

from reprotune import UserError
from reprotune.backends.protocol import Backend, Datum, Request, Sampler, Sampling
from reprotune.formats.examples import Example, Message, last_said
from reprotune.formats.storage import Row, seed_of
from reprotune.model.chat import Chat
from reprotune.tasks.protocol import AT_THE_END, Episode, Grade, Task, Transcript


@dataclass(frozen=True)
class Rollout:
    """`turns` hold the sampled ids as they were drawn, each behind the prompt that the sampler saw."""

    transcript: Transcript
    turns: list[Datum]
    grade: Grade

    @property
    def tokens(self) -> int:
        return sum(len(turn.reply) for turn in self.turns)

    def record(self) -> Row:
        """For people to read, in JSON types."""
        played = self.transcript
        facts = {"id": played.example.id, "reward": self.grade.reward, "parts": self.grade.parts}
        return facts | {"truncated": played.truncated, "messages": played.messages}


@dataclass
class _Game:
    """An episode in play."""

    example: Example
    episode: Episode
    seed: int
    messages: list[Message] = field(default_factory=list)
    opening: int = 0
    turns: list[Datum] = field(default_factory=list)
    over: bool = False
    truncated: bool = False

    def start(self) -> None:
        self.messages = list(self.episode.start())
        self.opening = len(self.messages)

    def respond(self) -> None:
        """A reply that was cut off is not played, since it may have been on its way to something else."""
        following = [] if self.truncated else self.episode.respond(self.messages[-1])
        self.messages += following
        if not following:
            self.end(self.truncated)

    def end(self, cut_short: bool) -> None:
        self.over, self.truncated = True, cut_short
        self.episode.close()

    def transcript(self, progress: tuple[int, int]) -> Transcript:
        tokens, outcome = [token for turn in self.turns for token in turn.reply], self.episode.outcome()
        played = self.example, self.messages, self.truncated, outcome, tokens, progress, self.opening, self.episode
        return Transcript(*played)


@dataclass(frozen=True)
class Player:
    """Of many turns, `at_once` episodes are in play. That bounds the cache, and the sessions on a server."""

    backend: Backend
    chat: Chat
    task: Task
    at_once: int = 32
    progress: tuple[int, int] = AT_THE_END

    def play(self, examples: Sequence[Example], group_size: int, sampling: Sampling, seed: int) -> list[list[Rollout]]:
        """A group of graded episodes for each example. An episode's luck depends on `seed` and its example alone."""
        games = [
            _Game(example, self.task.episode(example, seed_of(seed, example.id)), seed_of(seed, example.id, member))
            for example in examples
            for member in range(group_size)
        ]
        with ExitStack() as stack:
            for game in games if self.task.is_remote else ():
                stack.callback(game.episode.close)
            each = stack.enter_context(ThreadPoolExecutor(self.at_once)).map if self.task.is_remote else map
            if self.task.max_turns:
                sample, at_once = stack.enter_context(self.backend.conversing(sampling)), self.at_once
            else:
                sample, at_once = lambda requests: self.backend.sample(requests, sampling), len(games)
            while live := list(islice((game for game in games if not game.over), at_once)):
                list(each(_Game.start, [game for game in live if not game.messages]))
                list(each(_Game.respond, self._reply(live, sample, sampling)))
        transcripts = [game.transcript(self.progress) for game in games]
        played = zip(transcripts, games, grade(self.task, transcripts), strict=True)
        rollouts = [Rollout(transcript, game.turns, found) for transcript, game, found in played]
        return [rollouts[start : start + group_size] for start in range(0, len(rollouts), group_size)]

    def _reply(self, games: list[_Game], sample: Sampler, sampling: Sampling) -> list[_Game]:
        """Add the model's reply to each game that has room for one, and return those."""
        requests, asking = [], []
        for before, game in zip([None, *games], games, strict=False):
            if before is None or before.messages != game.messages:
                prompt = self.chat.prompt(game.messages)
            fits = len(prompt) + sampling.max_new_tokens <= self.chat.max_tokens
            if fits and len(game.turns) != self.task.max_turns:
                requests.append(Request(prompt, seed_of(game.seed, len(game.turns))))
                asking.append(game)
            elif game.turns:
                game.end(cut_short=True)
            else:
                raise UserError(
                    f"Row {game.example.id} opens with {len(prompt)} tokens, which leaves no room for a reply of "
                    f"{sampling.max_new_tokens} in {self.chat.max_tokens}. Raise model.max_tokens, or shorten it."
                )
        for game, request, drawn in zip(asking, requests, sample(requests), strict=True):
            if not all(map(math.isfinite, drawn.logprobs)):
                raise FloatingPointError("the model's probabilities are not finite")
            game.turns.append(Datum(request.prompt, drawn.tokens, sampled_logprobs=drawn.logprobs))
            game.truncated = drawn.tokens[-1] not in sampling.stop_tokens
            game.messages.append(self.chat.message(game.messages, request.prompt, drawn.tokens))
        return asking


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
        if not all(map(math.isfinite, [found.reward or 0, found.score or 0, *found.parts.values(), *found.credit])):
            raise UserError(f"The reward is not finite on {_name(transcript)}: {found}. Return None for no verdict.")
    return grades


def _fails_alone(task: Task, transcript: Transcript) -> bool:
    try:
        task.grade([transcript])
    except Exception:
        return True
    return False


def _name(transcript: Transcript) -> str:
    opening = last_said(transcript.messages[: transcript.opening], "user")
    return f"row {transcript.example.id} ({opening[:60]!r}) with the reply {transcript.reply[:60]!r}"


def playable(
    chat: Chat, task: Task, examples: Sequence[Example], max_new_tokens: int, allowed: float, what: str
) -> list[Example]:
    """The examples whose prompt leaves room for a reply. An episode's opening is known only once it is played."""
    if task.max_turns:
        return list(examples)
    return chat.fitting(examples, lambda row: len(chat.prompt(row.prompt)) + max_new_tokens, allowed, what)
