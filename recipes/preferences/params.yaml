# Learn from chosen and rejected replies, or from thumbs up and down. See docs/preferences.md.
task:
  name: preferences
  prompt_column: null # one column or a list; null looks for messages, prompt, instruction, question and the like
  answer_column: null # null looks for chosen, preferred_output, completion and the like
  feedback_column: null # marks replies as liked or disliked; null looks for label, kto_tag and the like
  system: null # a system prompt for every row
  conversational: null # reward functions get lists of messages (true) or strings (false); null follows the rows
  rewards: [] # for GRPO after DPO, such as [{name: judge}]

data:
  path: data/pairs.py

sft:
  epochs: 1
  batch_size: 16
  lr: 5.0e-4
  validate_every: 30

dpo:
  steps: null

grpo:
  steps: 0
  max_new_tokens: 0

evaluate:
  max_rows: 200
  max_new_tokens: 0
