# A multi-turn agent that routes requests to providers on a fixed budget. See docs/budget-router.md.
task:
  name: budget-router
  style: explore # explore gives no routing rule in the prompt; strict gives the heuristic's rule
  actions: text # text (one word) or tools (tool calls, which take about twice the tokens per turn)
  noise: 0.25 # the share of random actions in the SFT demonstrations, which keeps GRPO exploring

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
  lr: auto
  kl_warning: 2.0
  validate_every: 15
  validation_rows: 64

evaluate:
  max_new_tokens: 3
