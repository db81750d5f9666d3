task:
  name: environment
  environment: "task/environment.py:Environment" # a class as task/FILE.py:CLASS, or the URL of an OpenEnv server
  prompt_column: null # null takes `prompt`, if the rows have one; the environment's first text is added to it
  system: null # an instruction to give with every episode
  max_turns: 8
  malformed_cost: 0.1 # for each reply that is no valid action
  cut_short_cost: 0.1 # for an episode that meets a limit on turns or tokens
  rewards: [] # added to the environment's own, as in the custom task; functions may take `environments`
  tools: null # the JSON schemas to offer; null takes the environment's own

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
  lr: 1.0e-4
  validate_every: 10

evaluate:
  max_new_tokens: 4
