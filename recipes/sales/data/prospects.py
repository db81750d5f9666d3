"""One row for each prospect, who follows from the level and the seed."""

PROSPECTS = 2000


def rows():
    for seed in range(PROSPECTS):
        yield {"level": 1 + seed % 4, "seed": seed}
