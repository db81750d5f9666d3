"""Word problems about a count that changes. Only the easy ones come with a worked solution.

Easy problems have one or two changes, medium ones three, and hard ones four and a sentence that does not matter.
"""

import random

PROBLEMS = 2400
PLACES = ["shop", "school", "farm", "club", "library", "cafe", "market", "museum"]
THINGS = ["chairs", "books", "lamps", "boxes", "cups", "plants", "maps", "bags", "keys", "coats"]
GAINS = ["It buys {} more.", "It gets {} more.", "It finds {} more.", "Then {} more arrive.", "It is given {}."]
LOSSES = ["It sells {}.", "It loses {}.", "It gives away {}.", "Then {} are taken.", "It throws out {}."]
ASIDES = ["It has {} doors.", "It is {} years old.", "It opens at {}.", "It has {} windows."]


def problem(draw: random.Random, changes: int) -> tuple[str, str, int]:
    count, things = draw.randint(5, 20), draw.choice(THINGS)
    opening, events, working = f"A {draw.choice(PLACES)} has {count} {things}.", [], []
    for _ in range(changes):
        size = draw.randint(2, 9)
        gains = size >= count or draw.random() < 0.5
        after = count + size if gains else count - size
        events.append(draw.choice(GAINS if gains else LOSSES).format(size))
        working.append(f"{count} {'+' if gains else '-'} {size} = {after}")
        count = after
    if changes == 4:
        events.insert(draw.randrange(changes), draw.choice(ASIDES).format(draw.randint(2, 9)))
    return " ".join([opening, *events, f"How many {things} does it have now?"]), "\n".join(working), count


def rows():
    draw = random.Random(0)
    for _ in range(PROBLEMS):
        difficulty = draw.choice(["easy", "medium", "hard"])
        question, working, answer = problem(draw, {"easy": draw.randint(1, 2), "medium": 3, "hard": 4}[difficulty])
        solution = f"{working}\n#### {answer}" if difficulty == "easy" else None
        yield {"question": question, "solution": solution, "answer": answer, "difficulty": difficulty}
