site_name: keras_noisy
theme:
  name: readthedocs
  highlightjs: false
nav:
  - index.md
  - tutorial.md
  - layers.md
  - agents.md
  - algorithms.md
  - your-own-environment.md
  - your-own-loop.md
  - logged-data.md
  - pixels.md
  - several-agents.md
  - imitation.md
  - exploration.md
  - logging.md
  - reading-sigma.md
  - experiments.md
  - saving.md
  - deploying.md
  - speed.md
  - extending.md
  - api.md
  - reference.md
  - benchmarks.md
  - contributing.md
  - architecture.md
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            filters: ["!^_"]
            heading_level: 2
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
            docstring_options:
              warn_missing_types: false
              warn_unknown_params: false
