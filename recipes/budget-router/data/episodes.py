"""One row for each episode. Other scenarios are easy, medium and hard."""

SCENARIOS = ["hard_multi"]
EPISODES = 1200


def rows():
    for seed in range(EPISODES):
        yield {"scenario": SCENARIOS[seed % len(SCENARIOS)], "seed": seed}
