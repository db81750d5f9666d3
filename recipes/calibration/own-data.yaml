# What `reprotune init --data` changes.
grpo:
  max_new_tokens: 48
  curriculum: []
evaluate:
  max_rows: 1000
  max_new_tokens: 48
