"""Find in seconds what would stop a run later, and say what the run will take."""

import re
from collections.abc import Iterator, Sequence
from contextlib import closing
from os.path import commonprefix
from pathlib import Path
from statistics import fmean

from reprotune import UserError
from reprotune.backends import check_backend
from reprotune.backends.protocol import Training
from reprotune.backends.support import require_machine
from reprotune.chat.tokens import Chat, Turn
from reprotune.checking.round_trip import prove, prove_constraint
from reprotune.data.answers import read_answers
from reprotune.data.earlier import earlier_ids
from reprotune.data.prepare import prepare
from reprotune.episodes.protocol import Task
from reprotune.episodes.rollouts import constraint_of, with_room_to_reply
from reprotune.formats.examples import Example, Message, Split
from reprotune.formats.params import Params, SftParams
from reprotune.formats.storage import seed_of
from reprotune.model.setup import Setup
from reprotune.release.gguf import require_programs
from reprotune.rewards.judge import Judge
from reprotune.running.credentials import require_hub_token
from reprotune.running.trackers import check_trackers
from reprotune.tasks import open_task
from reprotune.training import schedule
from reprotune.training.conflicts import consistent
from reprotune.training.distillation import teacher_spec
from reprotune.training.dpo import dpo_training, preferences
from reprotune.training.grpo import grpo_training
from reprotune.training.readiness import require_fit
from reprotune.training.sft import demonstrations, sft_training
from reprotune.training.teaching import still_to_ask


def check(params: Params) -> Iterator[str]:
    """Yields findings as they come, and raises at the first fault. No weights are loaded."""
    consistent(params)
    require_machine(params)
    if params.release.gguf:
        require_programs()
    yield "Params: valid."
    yield _credentials(params)
    task, answers = open_task(params), read_answers() if params.teacher.url else {}
    if pending := still_to_ask(task, params, answers):
        yield pending
        return
    prepared = prepare(task, params.data, list(params.evaluate.splits), answers, earlier_ids(Path(params.model.path)))
    require_fit(prepared, params)
    task = prepared.task
    yield f"Data: {prepared.describe()}"
    train = prepared.examples("train")
    answered = [row for row in train if row.demonstrates]
    setup = Setup.open(params).sized(train)
    params = setup.params
    opening = _opening(task, train[0])
    with_tools = any(messages[0].get("tools") for messages in (opening, *(row.messages for row in train)))
    yield "Model: {name} at {revision}.".format(**setup.origin["base"])
    yield f"Format: {setup.chat.describe(with_tools)}."
    if constraint := constraint_of(task, setup.chat, params):
        yield from prove_constraint(constraint, answered)
    if params.judge.url:
        yield f"Judge: rows are sent to {params.judge.url}. If a reward uses it, this check makes about 64 calls."
        if task.is_open_ended:
            Judge(params.judge, params.runtime)
    if task.has_reward:
        yield from prove(setup, task, train)
    check_backend(params, setup.source)
    yield f"Back end: {params.backend} can take this run."
    if params.distill.share:
        teacher = teacher_spec(setup)
        yield f"Distillation: the teacher is {teacher.adapter or teacher.source.location}, with the same tokenizer."
    yield from _training_tokens(setup, task, train, answered, prepared.size("validation"))
    splits: list[Split] = list(params.evaluate.splits)
    held_out = [row for split in splits for row in prepared.examples(split)[: params.evaluate.max_rows]]
    rows = [row for example in held_out for row in task.held_out(example)]
    count, length = _prompts(setup, task, rows, params.evaluate.max_new_tokens, "evaluation rows")
    again = min(count, len(splits) * (params.evaluate.pass_rows or count))
    models = 2 + (params.dpo.steps != 0) + (params.grpo.steps != 0)
    replies = models * (count + again * max(params.evaluate.pass_at, default=0))
    work = _work(task, replies, length, params.evaluate.max_new_tokens)
    yield f"Evaluation: {models} models on {count} rows, {work}."
    tried = (setup.chat.expressible_turns(row.messages) for row in answered[:32])
    turns = max(tried, key=len, default=[]) or [Turn(setup.chat.prompt(opening), [])]
    yield f"\nOne example, with its trained tokens in [[double brackets]]:\n\n{_marked(setup.chat, turns)}"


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
                f"push.repos: {repo} belongs to none of {', '.join(sorted(owners))}. Fix it, or change tokens."
            )
    return f"Credentials: the Hub knows this token as {account['name']}."


def _marked(chat: Chat, turns: Sequence[Turn]) -> str:
    """A conversation with each trained turn in brackets. A prompt that rewrites history is shown from there on."""
    shown, before = "", ""
    for turn in turns:
        prompt, reply = (chat.tokenizer.decode(list(tokens)) for tokens in (turn.prompt, turn.reply))
        if not prompt.startswith(before):
            before = commonprefix([before, prompt]).rpartition("\n")[0]  # noqa: RUF071
            shown += "\n\n(The template rewrites the history, so the next turn is trained behind this prompt.)\n..."
        shown, before = f"{shown}{prompt.removeprefix(before)}[[{reply}]]", prompt + reply
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], shown)


def _opening(task: Task, example: Example) -> list[Message]:
    with closing(task.episode(example, 0)) as episode:
        return episode.start()


def _training_tokens(
    setup: Setup, task: Task, train: Sequence[Example], answered: Sequence[Example], held_out: int
) -> Iterator[str]:
    params, sft, grpo = setup.params, setup.params.sft, setup.params.grpo
    if sft.steps or (sft.steps is None and answered):
        rows = demonstrations(setup, answered, "training rows")
        training = sft_training(setup, rows, min(sft.validation_rows, held_out))
        assert isinstance(training.options, SftParams)
        steps, size = training.options.steps or 0, int(training.options.batch_size)
        batches = (schedule.batch(seed_of(params.seed, "sft"), step, len(rows), size) for step in range(steps))
        turns = [turn for batch in batches for row in batch for turn in rows[row]]
        prompt, trained = sum(len(turn.prompt) for turn in turns), sum(len(turn.reply) for turn in turns)
        yield f"SFT: {steps} steps, {prompt:,} prompt tokens, {trained:,} trained."
        yield from _memory(setup, "SFT", training)
    if params.dpo.steps != 0:
        training = dpo_training(
            setup, judged := preferences(setup.chat, train, params.model.max_too_long, "training rows")
        )
        pairs = sum(row.liked is None for row in judged)
        yield f"DPO: {training.options.steps} steps, on {pairs} pairs and {len(judged) - pairs} replies with a thumb."
        yield from _memory(setup, "DPO", training)
    if grpo.steps != 0:
        count, length = _prompts(setup, task, train, grpo.max_new_tokens, "training rows")
        steps = schedule.total_steps(grpo, count, grpo.prompts_per_step)
        samples = steps * grpo.prompts_per_step * grpo.group_size
        yield f"GRPO: {steps} steps, about {_work(task, samples, length, grpo.max_new_tokens)}, before any refills."
        yield from _memory(setup, "GRPO", grpo_training(setup, task, train))


def _memory(setup: Setup, stage: str, training: Training) -> Iterator[str]:
    if setup.params.backend == "local":
        from reprotune.backends.local.estimate import describe_memory

        yield f"Memory for {stage}: {describe_memory(setup.spec(), setup.params.runtime, training)}."


def _work(task: Task, episodes: int, length: float, new_tokens: int) -> str:
    if task.max_turns:
        return f"{episodes:,} episodes, at most {episodes * task.max_turns * new_tokens:,} sampled tokens"
    return f"{round(episodes * length):,} prompt tokens, at most {episodes * new_tokens:,} sampled"


def _prompts(setup: Setup, task: Task, rows: Sequence[Example], new_tokens: int, what: str) -> tuple[int, float]:
    """How many rows fit, and their mean prompt length."""
    kept = with_room_to_reply(setup.chat, task, rows, new_tokens, setup.params.model.max_too_long, what)
    return len(kept), 0 if task.max_turns else fmean(len(setup.chat.prompt(row.prompt)) for row in kept)
