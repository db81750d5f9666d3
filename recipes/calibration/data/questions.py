"""Questions whose answers are computed, in four domains, from ones a small model can answer to ones it cannot."""

import calendar
import datetime
import random

QUESTIONS = 2400
WORDS = ["apple", "river", "stone", "cloud", "table", "green", "horse", "light", "paper", "music", "bread", "glass"]
WORDS += ["window", "garden", "pencil", "forest", "candle", "bridge", "silver", "winter", "rabbit", "ladder"]
COLOURS = ["red", "blue", "green", "black", "white", "brown", "pink", "grey"]


def math(draw: random.Random, difficulty: str) -> tuple[str, object]:
    if difficulty == "easy":
        a, b = draw.randint(2, 60), draw.randint(1, 9)
        return f"What is {a} + {b}?", a + b
    if difficulty == "medium":
        a, b = draw.randint(12, 99), draw.randint(3, 9)
        return f"What is {a} * {b}?", a * b
    a, b = draw.randint(123, 987), draw.randint(23, 98)
    return f"What is {a} * {b}?", a * b


def logic(draw: random.Random, difficulty: str) -> tuple[str, object]:
    if difficulty == "easy":
        (first, second), (one, other) = draw.sample(WORDS, 2), draw.sample(COLOURS, 2)
        colour, held = draw.choice([(one, first), (other, second)])
        return f"The {one} card says {first}. The {other} card says {second}. What does the {colour} card say?", held
    if difficulty == "medium":
        options = draw.sample(range(10, 100), 2)
        asked, right = "Which is larger?", max(options)
    else:
        right = 7 * draw.randint(15, 140)
        options = draw.sample([right, *draw.sample([n for n in range(100, 1000) if n % 7], 3)], 4)
        asked = "Which is a multiple of 7?"
    listed = " | ".join(f"{label}: {option}" for label, option in zip("ABCD", options, strict=False))
    return f"{asked} Choices: {listed}", "ABCD"[options.index(right)]


def factual(draw: random.Random, difficulty: str) -> tuple[str, object]:
    day = datetime.date(1950, 1, 1) + datetime.timedelta(days=draw.randrange(27000))
    if difficulty == "easy":
        return f"In which year is {day.day} {calendar.month_name[day.month]} {day.year}?", day.year
    if difficulty == "medium":
        return f"In which month is {day}?", calendar.month_name[day.month]
    return f"On which day of the week is {day}?", calendar.day_name[day.weekday()]


def coding(draw: random.Random, difficulty: str) -> tuple[str, object]:
    items = draw.sample(range(1, 30), 4)
    if difficulty == "easy":
        code, value = f"{items}[0]", items[0]
    elif difficulty == "medium":
        code, value = f"min({items})", min(items)
    else:
        code, value = f"sum(x * x for x in {items})", sum(x * x for x in items)
    return f"In Python, what is {code}?", value


def rows():
    draw = random.Random(0)
    for _ in range(QUESTIONS):
        domain, difficulty = draw.choice([math, logic, factual, coding]), draw.choice(["easy", "medium", "hard"])
        question, answer = domain(draw, difficulty)
        yield {"question": question, "answer": answer, "domain": domain.__name__, "difficulty": difficulty}
