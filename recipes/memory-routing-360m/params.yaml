# SFT of a 360M model on the public corpus, which you pass with `--data`. See docs/memory-routing.md.
model:
  name: HuggingFaceTB/SmolLM2-360M-Instruct
  revision: a10cc1512eabd3dde888204e902eca88bddb4951

lora:
  rank: 64
  alpha: 128

sft:
  lr: 7.0e-4
  warmup_steps: 10
  validate_every: 134
  validation_rows: 64

save_state:
  choose: last

grpo:
  steps: 0
