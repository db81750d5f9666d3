# `reprotune init --data` applies these on top of the recipe, whose GRPO steps are a demonstration.
grpo:
  steps: 0
