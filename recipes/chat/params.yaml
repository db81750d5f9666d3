# Learn the assistant's turns of chat logs, with or without tools. See docs/chat.md.
task:
  name: chat
  prompt_column: null # one column or a list; null looks for messages, conversations, prompt and the like
  answer_column: null # null takes the chat's own replies, or looks for completion, response, output or answer
  feedback_column: null # marks replies as liked or disliked; null looks for label, kto_tag and the like; false uses none
  system: null # a system prompt for every row
  conversational: null # reward functions get lists of messages (true) or strings (false); null follows the rows
  rewards: [] # for GRPO after SFT, such as [{name: judge}]

data:
  path: data/chats.py

sft:
  epochs: 1
  batch_size: 4
  lr: 7.0e-4
  validate_every: 30

grpo:
  steps: 0
  max_new_tokens: 0

evaluate:
  max_rows: 100
  max_new_tokens: 0
