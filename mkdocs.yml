# `make docs` builds the manual and the API reference into site/.
site_name: monolith_torch
theme:
  name: readthedocs
  highlightjs: false
use_directory_urls: false
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
markdown_extensions:
  - toc:
      permalink: true
nav:
  - index.md
  - Getting started: [tutorial.md, configuration.md, extending.md, migrating.md]
  - Data and models: [data.md, features.md, tasks.md, models.md, histories.md, retrieval.md, tables.md]
  - Training: [training.md, evaluation.md, callbacks.md, retraining.md, cluster.md]
  - Production: [serving.md, export.md, streaming.md, kafka.md, flink.md, operating.md, storage.md, encoding.md]
  - Background: [performance.md, memory.md, experiments.md, formats.md, architecture.md]
  - API reference:
      - reference/training.md
      - reference/data.md
      - reference/features.md
      - reference/models.md
      - reference/tables.md
      - reference/serving.md
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: google
            docstring_options: {returns_multiple_items: false, returns_named_value: false}
            docstring_section_style: list
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            separate_signature: true
            merge_init_into_class: true
            members_order: source
            filters: ["!^_"]
