"""One row for each episode. Any other column that you add reaches the environment too."""


def rows():
    for seed in range(1000):
        yield {"seed": seed}
