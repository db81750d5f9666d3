# Train an agent in your own environment. See docs/environments.md.
task:
  name: environment
  environment: "task/environment.py:Environment" # a class as task/FILE.py:CLASS, or the URL of an OpenEnv server
  prompt_column: null # null uses `prompt`, if the rows have it; the environment's first observation is appended
  system: null # a system prompt for every episode
  max_turns: 8
  malformed_cost: 0.1 # subtracted from the reward for each reply that is not a valid action
  cut_short_cost: 0.1 # subtracted once if the episode hits a turn or token limit
  rewards: [] # reward functions to add to the environment's reward; they may take an `environments` argument
  tools: null # JSON schemas of the tools to offer; null uses the environment's own

data:
  path: data/seeds.py

sft:
  epochs: 0.5
  lr: 5.0e-4
  validate_every: 25
  validation_rows: 64

grpo:
  steps: 20
  max_new_tokens: 4
  lr: auto
  validate_every: 10

evaluate:
  max_new_tokens: 4
