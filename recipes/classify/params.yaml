# The rows are 480 support messages to an invented shop. They are model-written and model-labelled.
task:
  name: classify
  text_column: null # one column or a list; null looks for text, sentence, message and the like
  label_column: null # null looks for label, category, class and the like
  labels: null # null takes those in the data; or a list; or {label: what it covers}
  multi_label: null # whether a row may have several labels; null goes by the data
  system: null # the instruction that stands above the list of labels

data:
  path: data/tickets.csv
  validation_share: 0.15

sft:
  epochs: 3
  lr: 1.0e-3
  validate_every: 40
