"""Prompts with no answers, which make a GRPO-only run. The other columns are for the rewards."""

TOPICS = ["bread", "rivers", "chess", "bicycles", "volcanoes", "libraries", "coffee", "bridges", "bees", "maps"]
TOPICS += ["trains", "gardens", "clocks", "oceans", "music", "deserts", "paper", "snow", "markets", "telescopes"]
TOPICS += ["cheese", "forests", "football", "museums", "rain", "glass", "owls", "islands", "tea", "stars"]
REQUESTS = ["Tell me about {}.", "Describe {}.", "What should I know about {}?", "Say something about {}."]
REQUESTS += ["Explain {} to a child.", "Why do people care about {}?"]


def rows():
    for topic in TOPICS:
        for request in REQUESTS:
            for words in (8, 12, 16):
                prompt = f"{request.format(topic)} Use one sentence of about {words} words."
                yield {"prompt": prompt, "topic": topic, "words": words}
