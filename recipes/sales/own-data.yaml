# What `reprotune init --data` changes.
grpo:
  curriculum: []
