# Label texts. The sample is 480 model-written, model-labelled support messages to an invented shop.
task:
  name: classify
  text_column: null # one column or a list; null looks for text, sentence, message and the like
  label_column: null # null looks for label, category, class and the like
  labels: null # null uses the labels in the data; or give a list, or {label: description}
  multi_label: null # whether a row may have several labels; null infers it from the data
  system: null # the instruction that comes before the list of labels; null uses a built-in one
  list_labels: null # whether the prompt lists the labels; null leaves out a long list that SFT can learn from the rows

data:
  path: data/tickets.csv
  validation_share: 0.15

lora:
  rank: 32

sft:
  epochs: auto
  batch_size: auto

grpo:
  steps: 0
