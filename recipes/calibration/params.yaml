# Answer questions and state a calibrated confidence. See docs/calibration.md.
task:
  name: calibration
  prompt_column: null # null looks for question, prompt and the like
  answer_column: null # null looks for answer, ground_truth and the like
  feedback_column: null # marks answers as liked or disliked; null looks for label, kto_tag and the like; false uses none
  system: null # the system prompt; null asks for <confidence>N</confidence><answer>TEXT</answer>
  brier_weight: 1.0 # reward = correctness (1 or 0) - brier_weight * the squared error of the confidence

data:
  path: data/questions.py
  test_share: 0.25

sft:
  steps: 300
  batch_size: 16
  lr: 1.0e-3
  decay: none
  validate_every: 20
  validation_rows: 128
  patience: 2

grpo:
  steps: 60
  max_new_tokens: 24
  temperature: 0.7
  scale_advantages: false # scaling would weigh a group's tiny reward differences like large ones
  kl_warning: 0.5
  lr: auto
  validate_every: 20
  curriculum:
    - {mix: {easy: 1}, steps: 4, min_steps: 2, until_below: {ece: 0.2}}
    - {mix: {easy: 1, medium: 1}, steps: 6, min_steps: 3, until_below: {ece: 0.2}}
    - {mix: {easy: 1, medium: 2, hard: 2}, steps: 40}
    - {worst_domains: 2}

evaluate:
  max_new_tokens: 24
