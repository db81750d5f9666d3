# What `reprotune init --data` or `--environment` changes.
task:
  max_turns: 20
grpo:
  max_new_tokens: 0
evaluate:
  max_new_tokens: 0
  max_rows: 200
