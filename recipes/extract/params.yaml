# Turn a text into JSON. The sample is generated orders to an invented shop. See docs/extract.md.
task:
  name: extract
  prompt_column: null # one column or a list; null looks for text, prompt, messages and the like
  answer_column: null # the JSON; null looks for fields, json, output and the like
  feedback_column: null # a column that marks answers as liked or disliked; null uses none
  json_schema: null # what every answer must fit; null infers it from the answers
  system: null # the system prompt; null asks for JSON, and lists the schema's keys

data:
  path: data/orders.py

model:
  name: HuggingFaceTB/SmolLM2-360M-Instruct
  revision: a10cc1512eabd3dde888204e902eca88bddb4951

lora:
  rank: 64
  alpha: 128

sft:
  epochs: 2
  lr: 7.0e-4
  batch_size: 4
  validate_every: 68

grpo:
  steps: 0
  max_new_tokens: 0

evaluate:
  max_rows: 2000
  max_new_tokens: 512
