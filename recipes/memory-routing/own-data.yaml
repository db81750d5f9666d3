# `reprotune init --data` applies these on top of the recipe, whose GRPO steps are a demonstration.
lora:
  rank: 32
sft:
  epochs: auto
  batch_size: auto
grpo:
  steps: 0
