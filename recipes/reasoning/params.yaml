# Solve word problems step by step. See docs/reasoning.md.
task:
  name: reasoning
  prompt_column: null # null looks for question, problem, prompt and the like
  answer_column: null # null looks for a number or a worked solution in answer, ground_truth, solution and the like
  feedback_column: null # marks answers as liked or disliked; null looks for label, kto_tag and the like; false uses none
  system: null # the system prompt; null asks for steps and then `#### number`; "" gives none
  weights: {correct: 2.0, format: 0.5, variety: 0.3, length: 0.2} # variety and length count only if the answer is right
  min_words: 10 # a reply needs more words than this to earn the length reward

data:
  path: data/problems.py

sft:
  epochs: 8
  batch_size: 16
  lr: 5.0e-4
  decay: none
  validate_every: 20
  patience: 2

grpo:
  steps: 50
  max_new_tokens: 60
  temperature: 1.2
  scale_advantages: false
  kl_warning: 0.5
  lr: auto
  validate_every: 25
  validation_rows: 128
  curriculum_window: 256
  curriculum:
    - {mix: {easy: 1, medium: 6, hard: 1}, steps: 35, min_steps: 10, until_above: {correct: 0.6}}
    - {mix: {easy: 1, medium: 4, hard: 4}}

evaluate:
  max_rows: 200
  max_new_tokens: 60
  pass_at: [1, 4]
  pass_rows: 32
