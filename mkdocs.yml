site_name: torch_pccc
strict: true
exclude_docs: "*.py"
theme:
  name: material
  font: false
nav:
  - Quick start: index.md
  - Use:
      - Input: inputs.md
      - Lightning and distributed use: distributed.md
      - The report: report.md
      - scikit-learn: sklearn.md
      - Hugging Face: transformers.md
      - Saving and merging: saving.md
  - Statistics:
      - The statistic: statistic.md
      - Which number should I monitor?: monitoring.md
      - Intervals and comparisons: intervals.md
      - Calibration: calibration.md
      - Ranking: ranking.md
  - Decisions at a threshold: decisions.md
  - Speed:
      - Performance: performance.md
      - Performance tables: performance-tables.md
  - API reference: api.md
  - Development:
      - Contributing: contributing.md
      - Writing a new statistic: new-statistic.md
      - The kernels: kernels.md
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
