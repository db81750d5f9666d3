# Train on your own reward functions. See docs/custom.md.
task:
  name: custom
  prompt_column: null # one column or a list; null looks for messages, prompt, instruction, question and the like
  answer_column: null # null looks for completion, response, output or answer; with no answers, only GRPO runs
  feedback_column: null # marks answers as liked or disliked; null looks for label, kto_tag and the like; false uses none
  system: null # a system prompt for every row
  conversational: null # reward functions get lists of messages (true) or strings (false); null follows the rows
  rewards: # your functions, as task/FILE.py:FUNCTION, or the built-in exact_match, numeric, word_f1, regex, json_schema
    - {name: "task/rewards.py:right_length", weight: 1.0}
    - {name: "task/rewards.py:on_topic", weight: 0.5}
    - {name: regex, pattern: '^[^.!?]+[.!?]$', weight: 0.5}

data:
  path: data/prompts.py

sft:
  lr: 5.0e-4
  validate_every: 40

grpo:
  steps: 30
  max_new_tokens: 40
  lr: 2.0e-4
  validate_every: 15

evaluate:
  max_new_tokens: 40
