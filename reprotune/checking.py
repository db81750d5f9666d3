"""Find in seconds what would stop a run later, and say what the run will take."""

import re
from collections.abc import Iterator, Sequence
from contextlib import closing
from statistics import fmean

from reprotune import UserError
from reprotune.backends import check_backend
from reprotune.data.prepare import prepare
from reprotune.formats.examples import Example, Message, Split, is_demonstration
from reprotune.formats.params import Params
from reprotune.formats.storage import seed_of
from reprotune.model.chat import Turn
from reprotune.model.setup import Setup
from reprotune.rollouts import grade, playable
from reprotune.running.credentials import require_hub_token
from reprotune.running.trackers import check_trackers
from reprotune.tasks import open_task
from reprotune.tasks.episodes import assistant, scripted
from reprotune.tasks.protocol import Task, Transcript
from reprotune.training import schedule
from reprotune.training.sft import demonstrations


def check(params: Params) -> Iterator[str]:
    """Yields findings as they come, and raises at the first fault. No weights are loaded."""
    yield "Params: valid."
    yield _credentials(params)
    prepared = prepare(open_task(params), params.data, list(params.evaluate.splits))
    prepared.require_fit(params)
    task = prepared.task
    yield f"Data: {prepared.describe()}"
    train = prepared.examples("train")
    answered = [row for row in train if row.demonstrates]
    setup = Setup.open(params).sized(train)
    params = setup.params
    if task.max_turns:
        yield _episodes(task, task.max_turns, (answered or train)[:8])
    else:
        yield _rewards(setup, task, [row for row in answered if row.answer][:32] or train[:32])
    yield "Model: {name} at {revision}.".format(**setup.origin["base"])
    check_backend(params, setup.source)
    yield f"Back end: {params.backend} can take this run."
    yield from _training_tokens(setup, task, train, answered)
    splits: list[Split] = list(params.evaluate.splits)
    rows = [row for split in splits for row in prepared.examples(split)[: params.evaluate.max_rows]]
    count, length = _prompts(setup, task, rows, params.evaluate.max_new_tokens, "evaluation rows")
    again = min(count, len(splits) * (params.evaluate.pass_rows or count))
    replies = 3 * (count + again * max(params.evaluate.pass_at, default=0))
    yield f"Evaluation: 3 models on {count} rows, {_work(task, replies, length, params.evaluate.max_new_tokens)}."
    turn = (
        setup.chat.turns(answered[0].messages)[-1]
        if answered
        else Turn(setup.chat.prompt(_opening(task, train[0])), [])
    )
    prompt, reply = (setup.chat.tokenizer.decode(tokens) for tokens in (turn.prompt, turn.reply))
    shown = re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], f"{prompt}[[{reply}]]")
    yield f"\nOne example, with its trained tokens in [[double brackets]]:\n\n{shown}"


def _credentials(params: Params) -> str:
    check_trackers(params)
    require_hub_token(params.push)
    if not params.push.repos:
        return "Credentials: none needed for the Hub, since push.repos is empty."
    from huggingface_hub import whoami

    try:
        account = whoami()
    except Exception as error:  # its message is left out, in case it quotes the token
        raise UserError(f"The Hub did not accept the token ({type(error).__name__}). Run `hf auth login`.") from None
    owners = {name.lower() for name in (account["name"], *(org["name"] for org in account.get("orgs", [])))}
    if account.get("auth", {}).get("accessToken", {}).get("role") == "read":
        raise UserError("The Hugging Face token can only read. Use one that can write.")
    for repo in params.push.repos:
        if repo.partition("/")[0].lower() not in owners:
            raise UserError(
                f"push.repos: {repo} belongs to none of {', '.join(sorted(owners))}. Mend it, or change tokens."
            )
    return f"Credentials: the Hub knows this token as {account['name']}."


def _mean_reward(task: Task, played: list[Transcript]) -> float:
    return fmean([found.reward for found in grade(task, played) if found.reward is not None] or [0.0])


def _rewards(setup: Setup, task: Task, examples: Sequence[Example]) -> str:
    def mean_reward(replies: list[str]) -> float:
        said = [
            [*row.prompt, {"role": "assistant", "content": text}] for row, text in zip(examples, replies, strict=True)
        ]
        tokens = [setup.chat.turns(messages)[-1].reply for messages in said]
        return _mean_reward(task, [Transcript(e, m, tokens=t) for e, m, t in zip(examples, said, tokens, strict=True)])

    empty = mean_reward([""] * len(examples))
    if not examples[0].answer:
        return f"Reward: it runs, and an empty reply earns {empty:.3g}. The data has no answers to try."
    if (right := mean_reward([row.answer for row in examples])) <= empty:
        raise UserError(f"The data's own answers earn {right:.3g}, and an empty reply {empty:.3g}. Mend the reward.")
    return f"Reward: the data's own answers earn {right:.3g}, and an empty reply {empty:.3g}."


def _episodes(task: Task, max_turns: int, examples: Sequence[Example]) -> str:
    def mean_reward(replies: list[list[Message]]) -> float:
        played = []
        for row, own in zip(examples, replies, strict=True):
            with closing(task.episode(row, seed_of(row.id))) as episode:
                played.append(scripted(row, episode, iter(own).__next__, len(own)))
        return _mean_reward(task, played)

    empty = mean_reward([[assistant("")] * max_turns] * len(examples))
    if examples[0].demonstrates:
        shown = mean_reward([list(filter(is_demonstration, row.messages)) for row in examples])
        return f"Reward: the demonstrations earn {shown:.3g}, and empty replies {empty:.3g}."
    return f"Reward: it runs, and empty replies earn {empty:.3g}. There are no demonstrations to try."


def _opening(task: Task, example: Example) -> list[Message]:
    with closing(task.episode(example, 0)) as episode:
        return episode.start()


def _training_tokens(setup: Setup, task: Task, train: Sequence[Example], answered: Sequence[Example]) -> Iterator[str]:
    params, sft, grpo = setup.params, setup.params.sft, setup.params.grpo
    if sft.steps or (sft.steps is None and answered):
        rows = demonstrations(setup, answered, "training rows")
        steps = schedule.total_steps(sft, len(rows), sft.batch_size)
        batches = (
            schedule.batch(seed_of(params.seed, "sft"), step, len(rows), sft.batch_size) for step in range(steps)
        )
        turns = [turn for batch in batches for row in batch for turn in rows[row]]
        prompt, trained = sum(len(turn.prompt) for turn in turns), sum(len(turn.reply) for turn in turns)
        yield f"SFT: {steps} steps, {prompt:,} prompt tokens, {trained:,} trained."
    if grpo.steps != 0:
        count, length = _prompts(setup, task, train, grpo.max_new_tokens, "training rows")
        steps = schedule.total_steps(grpo, count, grpo.prompts_per_step)
        samples = steps * grpo.prompts_per_step * grpo.group_size
        yield f"GRPO: {steps} steps, about {_work(task, samples, length, grpo.max_new_tokens)}, before any refills."


def _work(task: Task, episodes: int, length: float, new_tokens: int) -> str:
    if task.max_turns:
        return f"{episodes:,} episodes, at most {episodes * task.max_turns * new_tokens:,} sampled tokens"
    return f"{round(episodes * length):,} prompt tokens, at most {episodes * new_tokens:,} sampled"


def _prompts(setup: Setup, task: Task, rows: Sequence[Example], new_tokens: int, what: str) -> tuple[int, float]:
    """How many rows fit, and their mean prompt length."""
    kept = playable(setup.chat, task, rows, new_tokens, setup.params.model.max_too_long, what)
    return len(kept), 0 if task.max_turns else fmean(len(setup.chat.prompt(row.prompt)) for row in kept)
