site_name: optim_transforms
theme:
  name: readthedocs
nav:
  - Start: index.md
  - Jobs:
      - training.md
      - frameworks.md
      - compare.md
      - scale-up.md
      - trainers.md
      - long-runs.md
      - fine-tuning.md
      - memory.md
      - devices.md
      - curvature.md
      - sweeps.md
      - blocks.md
      - from-optax.md
      - from-pytorch.md
      - checkpoints.md
  - Reference:
      - choosing.md
      - muon.md
      - precision.md
      - demo.md
      - glossary.md
      - state-format.md
      - performance.md
      - api.md
      - CONTRIBUTING.md
validation:
  omitted_files: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            separate_signature: true
