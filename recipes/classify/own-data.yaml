# What `reprotune init --data` changes.
grpo:
  max_new_tokens: 0
evaluate:
  max_rows: 2000
  max_new_tokens: 0
