task:
  name: calibration
  prompt_column: null # null looks for question, prompt and the like
  answer_column: null # null looks for answer, ground_truth and the like
  system: null # null asks for <confidence>N</confidence><answer>TEXT</answer>
  brier_weight: 1.0 # the reward is 1 for a right answer, minus this times the squared error of the confidence

data:
  path: data/questions.py

sft:
  steps: 300
  batch_size: 16
  lr: 1.0e-3
  decay: none
  validate_every: 20
  validation_rows: 128
  patience: 2

grpo:
  steps: 90
  max_new_tokens: 28
  scale_advantages: false
  lr: 1.0e-4
  validate_every: 30
  validation_rows: 128
  curriculum:
    - {mix: {easy: 1}, steps: 5, min_steps: 2, until_below: {ece: 0.2}}
    - {mix: {easy: 1, medium: 1}, steps: 5, min_steps: 2, until_below: {ece: 0.2}}
    - {mix: {easy: 1, medium: 1, hard: 1}, steps: 65}
    - {worst_domains: 2}

evaluate:
  max_new_tokens: 28
