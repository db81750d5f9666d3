# `reprotune init --data` applies these on top of the recipe, whose values suit its own sample.
task:
  rewards: [{name: word_f1, weight: 1.0}]
grpo:
  max_new_tokens: 0
  lr: auto
evaluate:
  max_new_tokens: 0
  max_rows: 500
