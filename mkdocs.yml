site_name: optim_transforms
theme:
  name: readthedocs
nav:
  - index.md
  - choosing.md
  - fine-tuning.md
  - memory.md
  - blocks.md
  - muon.md
  - precision.md
  - curvature.md
  - from-optax.md
  - from-pytorch.md
  - devices.md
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
