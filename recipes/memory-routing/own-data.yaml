# `reprotune init --data` applies these on top of the recipe, whose GRPO steps are a demonstration.
lora:
  rank: 32
sft:
  epochs: auto
  batch_size: auto
  validation_rows: 64
grpo:
  steps: 0
