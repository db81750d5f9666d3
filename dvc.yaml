# Each stage lists the params, inputs and code that can change its result. No `runtime.*` param can.
# The files in fingerprints/ hold hashes of the library code that a stage, a task or a back end runs.
# Outputs that git tracks are `metrics` or `plots`, because uncached `outs` would switch off DVC's run-cache.
stages:
  fingerprint: # only in this repository, where the library is edited; `reprotune init` leaves it out
    cmd: python -m stages fingerprint
    deps: [reprotune, stages]
    outs:
      - fingerprints: {cache: false}

  # It runs after evaluate, but is listed here so that its metrics are the first columns of `dvc exp show`.
  report:
    cmd: python -m stages report
    params: [backend, task, judge, evaluate.constrained, gate]
    deps:
      - data/prepared
      - data/predictions/base.json
      - data/predictions/sft.json
      - data/predictions/dpo.json
      - data/predictions/grpo.json
      - models/grpo
      - metrics/sft.csv
      - metrics/sft_validation.csv
      - metrics/dpo.csv
      - metrics/dpo_validation.csv
      - metrics/grpo.csv
      - metrics/grpo_validation.csv
      - stages/report.py
      - fingerprints/report.json
      - fingerprints/tasks/${task.name}.json
    outs: [metrics/report.html, models/findings.json]
    metrics:
      - metrics/report.json: {cache: false}
    plots:
      - metrics/groups.csv: {template: bar_horizontal, x: score, y: group, title: Released model by group}
      - metrics/reliability.csv: {cache: false, template: scatter, x: confidence, y: accuracy, title: Accuracy by stated confidence}

  teach:
    cmd: python -m stages teach
    params: [task, data.encoding, teacher, judge]
    deps:
      - ${data.path}
      - task
      - stages/teach.py
      - fingerprints/teach.json
      - fingerprints/tasks/${task.name}.json
    outs: [data/predictions/teacher.json]

  preprocess:
    cmd: python -m stages preprocess
    params: [task, data]
    deps:
      - ${data.path}
      - data/predictions/teacher.json
      - ${model.path} # an earlier release lists the rows that it was trained on
      - task
      - stages/preprocess.py
      - fingerprints/preprocess.json
      - fingerprints/tasks/${task.name}.json
    outs: [data/prepared]
    metrics:
      - metrics/preprocess.json: {cache: false}

  sft:
    cmd: python -m stages sft
    params: [seed, backend, model, lora, sft]
    deps:
      - data/prepared
      - ${model.path}
      - stages/sft.py
      - fingerprints/sft.json
      - fingerprints/${backend}/trainer.json
    outs: [models/sft]
    metrics:
      - metrics/sft.json: {cache: false}
    plots:
      - metrics/sft.csv: {cache: false, x: step, y: grad_norm, title: SFT gradient norm}
      - metrics/sft_validation.csv: {cache: false, x: step, y: validation_loss, title: SFT validation loss}

  save_state:
    cmd: python -m stages save_state
    params: [backend, model, save_state]
    deps:
      - models/sft
      - ${model.path}
      - stages/save_state.py
      - fingerprints/save_state.json
      - fingerprints/${backend}/trainer.json
    outs: [models/state]

  dpo:
    cmd: python -m stages dpo
    params: [seed, backend, model, dpo]
    deps:
      - data/prepared
      - models/state
      - ${model.path}
      - stages/dpo.py
      - fingerprints/dpo.json
      - fingerprints/${backend}/trainer.json
    outs: [models/dpo]
    metrics:
      - metrics/dpo.json: {cache: false}
    plots:
      - metrics/dpo.csv: {cache: false, x: step, y: margin, title: DPO reward margin}
      - metrics/dpo_validation.csv: {cache: false, x: step, y: validation_loss, title: DPO validation loss}

  grpo:
    cmd: python -m stages grpo
    params: [seed, backend, task, model, grpo, distill, judge]
    deps:
      - data/prepared
      - models/dpo
      - ${model.path}
      - ${distill.path}
      - task
      - stages/grpo.py
      - fingerprints/grpo.json
      - fingerprints/tasks/${task.name}.json
      - fingerprints/${backend}/trainer.json
      - fingerprints/${backend}/sampler.json
    outs: [models/grpo]
    metrics:
      - metrics/grpo.json: {cache: false}
    plots:
      - metrics/grpo.csv: {cache: false, x: step, y: useful_groups, title: Share of GRPO groups with unequal rewards}
      - metrics/grpo_validation.csv: {cache: false, x: step, y: validation_score, title: GRPO validation score}

  evaluate:
    foreach:
      base: models/start # a placeholder, since the base weights are at model.path or on the Hub
      sft: models/state
      dpo: models/dpo
      grpo: models/grpo
    do:
      cmd: python -m stages evaluate ${key}
      params: [backend, task, model, evaluate, judge]
      deps:
        - data/prepared
        - ${item}
        - ${model.path}
        - task
        - stages/evaluate.py
        - fingerprints/evaluate.json
        - fingerprints/tasks/${task.name}.json
        - fingerprints/${backend}/sampler.json
      outs:
        - data/predictions/${key}.json
      metrics:
        - metrics/evaluate/${key}.json: {cache: false}

  release:
    cmd: python -m stages release
    params: [seed, backend, task, data, teacher, model, lora, sft, save_state, dpo, grpo, distill, judge, evaluate, gate, release] # for the model card
    deps:
      - data/prepared
      - models/findings.json
      - models/state
      - models/dpo
      - models/grpo
      - ${model.path}
      - task # its rewards score a GGUF file
      - stages/release.py
      - fingerprints/release.json
      - fingerprints/tasks/${task.name}.json
    outs: [models/release]

  push:
    foreach: ${push.repos}
    do:
      cmd: python -m stages push "${item}"
      deps: [models/release]
      always_changed: true # otherwise an experiment, which uploads nothing, would mark it as done

artifacts:
  release: {path: models/release, type: model}

plots:
  - loss:
      x: step
      y: {metrics/sft.csv: loss, metrics/sft_validation.csv: validation_loss}
      title: SFT loss
      y_label: loss
  - reward:
      x: step
      y: {metrics/grpo.csv: reward, metrics/grpo_validation.csv: validation_score}
      title: GRPO reward and validation score
      y_label: reward
  - kl:
      x: step
      y: {metrics/grpo.csv: kl}
      title: KL to the saved SFT state
  - phase:
      x: step
      y: {metrics/grpo.csv: phase}
      title: Curriculum phase
