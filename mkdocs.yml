site_name: torch_pccc
strict: true
exclude_docs: "*.py"
theme:
  name: material
  font: false
nav:
  - Quick start: index.md
  - Lightning and distributed use: distributed.md
  - The statistic and its input: statistic.md
  - Which number should I monitor?: monitoring.md
  - Intervals and comparisons: intervals.md
  - Ranking: ranking.md
  - Saving and merging: saving.md
  - Performance: performance.md
  - API reference: api.md
  - Contributing: contributing.md
validation:
  anchors: warn
markdown_extensions:
  - tables
  - pymdownx.highlight
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            show_bases: false
            heading_level: 3
            separate_signature: true
            merge_init_into_class: true
            members_order: source
            filters: ["!^_"]
