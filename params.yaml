# In each section, the params that matter most come first.
# Check this file with `reprotune check`. Try a change with `dvc exp run -S sft.epochs=4`.
seed: 0 # for initial weights, row order and sampling in training; it changes neither the data splits nor evaluation
backend: local # where training runs: local (your CPUs or GPUs), trl (models that must be sharded) or tinker (a hosted service)

task: # what the model learns, and how its replies are scored
  name: memory-routing # label a conversation with the kinds of facts in it that are worth remembering
  reward: f1 # f1 over the labels, or composite: 0.6 F1 + 0.2 horizon + 0.1 scope + 0.1 economy

data:
  path: data/sample.jsonl # one file, or a folder with train.* and optionally validation.* and test.*
  validation_share: 0.1 # the share of rows held out for validation, if there is no validation file
  test_share: 0.15 # the same for test
  group_column: null # rows with the same value in this column, such as a customer id, stay in one split
  # Less often changed
  max_rows: null # train on at most this many rows; null uses all
  difficulty_column: difficulty # used by grpo.curriculum, and to break metrics down by difficulty
  encoding: utf-8 # of text files; a CSV file from Excel on Windows often needs cp1252

teacher: # a hosted model that writes the answers that your rows lack, once
  url: null # an OpenAI-compatible endpoint, such as http://localhost:8000/v1; rows are sent to it, and nowhere while it is null
  model: null # its key, if it needs one, goes in .env as TEACHER_API_KEY
  min_reward: null # keep only the answers that get at least this reward; null keeps all that the task can read
  options: {} # further fields of each request, such as {temperature: 0}

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct # any causal language model on the Hub
  revision: 12fd25f77366fa6b3b4b768ec3050bf629380bac # pin a commit, so that the model cannot change unnoticed
  max_tokens: 2048 # the limit on prompt plus reply; longer rows are dropped, never truncated
  path: models/start # if this folder holds a model, it replaces name; if an adapter, training starts from it
  # Precision
  dtype: auto # auto (the fastest that the hardware and the model allow), bfloat16, float16 or float32
  quantize: null # 4bit loads the frozen weights in NF4 (QLoRA); a checkpoint already in 4 bits needs no setting
  # Chat format
  chat_template: null # null uses the model's own; plain suits a base model that has none; or give Jinja text
  template_args: {} # passed to the chat template, such as {enable_thinking: false}
  thinking_tokens: null # a thinking model's reasoning budget, on top of max_new_tokens; null is half of max_tokens
  # Safeguards
  max_too_long: 0.05 # stop with an error if more than this share of rows is dropped as too long
  trust_remote_code: false # true runs the Python code that comes with a model

lora:
  rank: 16 # 0 turns LoRA off and trains all weights, in float32
  alpha: 32
  targets: all-linear # or a list of modules, such as [q_proj, v_proj]
  dropout: 0.0 # applies to SFT and grpo.rehearsal, never to GRPO's own loss

sft: # supervised fine-tuning on the answers in your data
  epochs: 2 # auto takes from 1 to 4, and more for fewer rows
  steps: null # a number overrides epochs; 0 skips SFT
  lr: auto # the peak learning rate; auto follows the model's width and lora.*, and is 1.5e-3 here
  batch_size: 8 # rows per optimiser step; auto follows the rows' number and length
  # Validation
  validate_every: auto # steps between validations; auto keeps them to a twentieth of the time
  validation_rows: 200 # validate on at most this many rows
  patience: 3 # stop early after this many validations with no improvement; null never stops early
  # Optimiser (AdamW)
  warmup_steps: 5
  decay: linear # the learning rate's schedule after warm-up: none, linear or cosine
  betas: [0.9, 0.95]
  eps: 1.0e-8
  weight_decay: 0.0
  clip_norm: 1.0 # of the gradient; null turns clipping off
  trl: {} # with backend trl, extra SFTConfig fields, such as {optim: adamw_8bit}

save_state: # which SFT checkpoint is kept for the stages after it
  choose: best # best (lowest validation loss) or last

dpo: # preference training after SFT, for the preferences task: DPO on pairs, KTO on thumbs up and down
  steps: 0 # 0 skips it; null uses epochs
  epochs: 1 # used only if steps is null
  lr: auto # the peak learning rate, as in sft; auto is 1e-4 here
  batch_size: 16 # pairs, or replies with a thumb, per optimiser step
  beta: 0.1 # a higher value keeps the model closer to the SFT model
  # Validation
  validate_every: 30 # steps between validations; the step with the lowest loss is kept
  validation_rows: 200 # validate on at most this many rows
  patience: 3 # stop early after this many validations with no improvement; null never stops early
  # Optimiser (AdamW), as in sft
  warmup_steps: 5
  decay: linear
  betas: [0.9, 0.95]
  eps: 1.0e-8
  weight_decay: 0.0
  clip_norm: 1.0
  trl: {} # with backend trl, extra fields for its optimiser and compilation, such as {optim: adamw_8bit}

grpo: # reinforcement learning on the task's reward
  steps: 6 # 0 skips GRPO; null uses epochs. Where every row has its answer, a few steps are only a demonstration.
  epochs: 1 # used only if steps is null
  lr: 2.0e-5 # the peak learning rate; auto follows the model, as in sft
  prompts_per_step: 8
  group_size: 8 # replies sampled for each prompt
  max_new_tokens: 32 # per reply; 0 picks a limit from the length of the training answers (at least 96)
  temperature: 1.0
  top_p: 1.0
  kl_weight: 0.0 # the weight of the KL penalty against the SFT model (TRL's beta)
  # Validation
  validate_every: 6 # steps between validations; the step with the best greedy score is kept
  validation_rows: 200 # validate on at most this many rows
  patience: null # stop early after this many validations with no improvement; null never stops early
  kl_warning: 0.2 # warn when the KL per token to the SFT model exceeds this
  # Loss and advantages
  loss: clipped # clipped (as in PPO) or importance_sampling (no clipping)
  clip_low: 0.2 # the probability ratio is clipped below at 1 - clip_low
  clip_high: 0.2 # and above at 1 + clip_high
  updates_per_batch: 1 # optimiser steps on each batch of rollouts
  scale_advantages: true # true divides advantages by the standard deviation of the group's rewards
  positive_only: false # true sets negative advantages to 0, so the model only imitates its better replies
  refill_rounds: 0 # how many times a step may draw new prompts to replace groups whose rewards are all equal
  rehearsal: 0.0 # the weight of an added SFT loss on a few training answers, which counters forgetting
  # Multi-turn tasks
  turn_credit: 0.0 # 0 takes advantages from the episode's reward, 1 from per-turn rewards; values between mix them
  discount: 0.9 # the discount on later turns' rewards under turn_credit; 0 counts only the turn's own
  # Curriculum
  curriculum: [] # phases, such as [{mix: {easy: 1}, steps: 20, until_above: {reward: 0.8}}, {mix: {easy: 1, hard: 3}}]
  curriculum_window: 512 # a phase's thresholds are measured on this many of its latest episodes
  # Optimiser (AdamW), as in sft
  warmup_steps: 4
  decay: none # with none, you can raise steps later and the finished run continues
  betas: [0.9, 0.95]
  eps: 1.0e-8
  weight_decay: 0.0
  clip_norm: 1.0
  trl: {} # with backend trl, extra GRPOConfig fields, such as {use_vllm: true}

distill: # on-policy distillation in the grpo stage: a teacher with the model's tokenizer scores each sampled token
  share: 0.0 # the teacher's share of the advantages; 0 uses no teacher, and 1 trains on the teacher alone
  name: null # the teacher on the Hub; null is the model itself, with the adapter in path
  revision: main # pin a commit, so that the teacher cannot change unnoticed
  path: models/start # or a folder with the teacher's weights or adapter, such as a copy of another project's release
  backend: null # where the teacher runs: local or tinker; null is where the model does

judge: # a hosted model, for the reward `judge` and for win rates in the chat and preferences tasks
  url: null # an OpenAI-compatible endpoint, such as http://localhost:8000/v1; rows are sent to it, and nowhere while it is null
  model: null # its key, if it needs one, goes in .env as JUDGE_API_KEY
  rubric: A good reply is correct, does what was asked, and is no longer than it needs to be.
  mode: score # score judges each reply alone; rank judges a GRPO group's replies together, in one call
  options: {} # further fields of each request, such as {temperature: 0}

evaluate: # scores the base model and each trained one on held-out rows
  splits: [validation, test] # use [validation] while you tune, and add test for the final score
  max_rows: null # score at most this many rows of each split; null scores all
  max_new_tokens: 32 # per reply; 0 picks a limit, as in grpo
  temperature: 0.0 # 0 is greedy decoding
  top_p: 1.0
  constrained: true # hold replies to the task's labels or JSON schema, here and in the release
  # pass@k
  pass_at: [] # the k values to report; [1, 4] draws 4 more samples for each row
  pass_temperature: 0.8 # the temperature of those samples
  pass_rows: null # draw them for this many rows of each split; null uses all

gate: # checks on the validation score; a release that fails one is not uploaded
  min_score: null # the lowest score that passes; null sets no minimum
  no_worse_than_base: true # fail below the base model's score
  no_worse_than_constant: true # fail below the score of a baseline that ignores the input
  strict: true # fail on a tie with either of those too
  max_ungraded: 0.1 # fail if the reward returns None for more than this share of rows

release:
  merge: false # true also writes the whole model, with the adapter merged in
  merge_dtype: float32 # or bfloat16, at half the size
  gguf: null # f16, q8_0, q6_k, q5_k_m, q4_k_m or q4_0 also writes a GGUF file and an Ollama Modelfile; it needs llama.cpp

push: # uploads the release to the Hugging Face Hub
  repos: [] # such as [owner/name]; nothing is uploaded while this is empty
  private: true

runtime: # changing these reruns nothing, and a stopped run resumes with the new values
  device: auto # auto, cpu, cuda, cuda:N or mps
  processes: auto # how many processes share a training step; auto takes every GPU, and on a CPU what is fastest
  micro_batch_tokens: null # tokens per forward pass; null is 768, or up to 8192 on CUDA; halved if memory runs out
  gradient_checkpointing: false # true recomputes each layer in the backward pass; turned on if memory runs out
  trackers: [] # any of wandb and tensorboard
  episodes_at_once: 32 # multi-turn episodes run in parallel; lower it to save memory or environment server sessions
  # Checkpoints
  checkpoint_seconds: 30 # save a checkpoint after this many seconds
  checkpoint_steps: 100 # or after this many steps, whichever comes first
  # Time limits on your code
  reward_seconds: 600 # for one call of a reward function
  environment_seconds: 60 # for one call of an environment, local or remote
  # Calls to the judge and the teacher
  concurrent_calls: 8
  call_seconds: 120 # the time limit for one call, which is then tried again
  call_budget: 10000 # a stage stops after this many calls; answers from the cache do not count
  # Several machines, and other back ends
  accelerate_config: null # a file from `accelerate config`, for several machines or for backend trl
  token_budget: null # with backend tinker, a stage stops once it has used this many tokens
  tinker_seconds: 1800 # with backend tinker, the time limit for one request
