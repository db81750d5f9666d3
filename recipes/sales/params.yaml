# A multi-turn agent that follows a sales workflow. See docs/sales.md.
# SFT alone solves it, so its GRPO steps are a demonstration. That page has a setting in which GRPO helps.
task:
  name: sales
  turns: many # many trains on whole conversations; one trains on single turns, given a summary of the sale so far
  demonstrated_levels: [1, 2, 3, 4] # the difficulty levels that SFT sees; GRPO trains on all four
  noise: 0.05 # the share of random actions in the SFT demonstrations, which keeps GRPO exploring

data:
  path: data/prospects.py
  validation_share: 0.06
  test_share: 0.1

sft:
  epochs: 0.5
  batch_size: 8
  lr: 1.0e-3
  decay: linear
  validate_every: 52
  validation_rows: 32

grpo:
  steps: 6
  prompts_per_step: 8
  group_size: 4
  max_new_tokens: 24
  turn_credit: 1.0
  discount: 0.0
  lr: auto
  kl_warning: 2.0
  validate_every: 6
  validation_rows: 64
  curriculum_window: 64
  curriculum:
    - {mix: {1: 90, 2: 10}, until_above: {reward: 0.3}}
    - {mix: {1: 50, 2: 40, 3: 10}, until_above: {reward: 0.5}, back_below: {reward: 0.3}}
    - {mix: {1: 20, 2: 40, 3: 35, 4: 5}, until_above: {reward: 0.65}, back_below: {reward: 0.3}, min_steps: 2}
    - {mix: {1: 10, 2: 30, 3: 40, 4: 20}, back_below: {reward: 0.5}, min_steps: 2}

evaluate:
  max_rows: 100
  max_new_tokens: 24
