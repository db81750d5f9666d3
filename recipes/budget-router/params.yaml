task:
  name: budget-router
  style: explore # or strict, which gives the heuristic's rule in the prompt
  actions: text # one word, or tools, whose calls take about twice the tokens a turn
  noise: 0.25 # the share of demonstrated actions that are random, so that GRPO has something to try

data:
  path: data/episodes.py
  test_share: 0.2

sft:
  epochs: 1
  batch_size: 4
  lr: 5.0e-4
  decay: none
  validate_every: 20
  validation_rows: 24
  patience: 2

grpo:
  steps: 45
  prompts_per_step: 2
  max_new_tokens: 3
  turn_credit: 1.0
  discount: 0.0
  lr: 1.0e-4
  kl_warning: 2.0
  validate_every: 15
  validation_rows: 64

evaluate:
  max_new_tokens: 3
