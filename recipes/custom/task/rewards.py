"""Rewards with TRL's signature: each gets lists, one entry for each completion, and returns such a list.

The data's columns arrive as keywords. A reward may be `async`, and may give None where it has no verdict.
"""


def right_length(completions, words, **kwargs):
    counts = [len(completion.split()) for completion in completions]
    return [min(count, wanted) / max(count, wanted) for count, wanted in zip(counts, words, strict=True)]


def on_topic(completions, topic, **kwargs):
    pairs = zip(completions, topic, strict=True)
    return [float(name.removesuffix("s") in completion.lower()) for completion, name in pairs]
