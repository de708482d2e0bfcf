site_name: keras_noisy
theme:
  name: readthedocs
  highlightjs: false
nav:
  - index.md
  - tutorial.md
  - gradient-tape.md
  - layers.md
  - agents.md
  - your-own-environment.md
  - units.md
  - your-own-loop.md
  - logged-data.md
  - continuous-control.md
  - policy-gradient.md
  - pixels.md
  - several-agents.md
  - exploration.md
  - reading-sigma.md
  - replay.md
  - logging.md
  - comparing.md
  - sweeps.md
  - saving.md
  - deploying.md
  - extending.md
  - speed.md
  - scaling.md
  - imitation.md
  - planning.md
  - migration.md
  - benchmarks.md
  - contributing.md
  - architecture.md
  - file-formats.md
  - api.md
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
