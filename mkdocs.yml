site_name: dp-jax
site_description: Differentially private test-time adaptation and embedding release in JAX
use_directory_urls: false  # so that site/index.html opens without a server

theme:
  name: readthedocs
  highlightjs: false

nav:
  - Overview: index.md
  - Guides:
      - Adapting a classifier: adaptation.md
      - Sharing texts and speech: nvdp.md
      - Budgets, chains and people: budgets.md
      - Private training: training.md
      - Choosing epsilon: epsilon.md
  - Privacy:
      - The threat model: privacy.md
      - Accounting: accounting.md
      - The mechanism: mechanism.md
      - The maths of releases: nvdp-maths.md
      - The papers' NVDP model: nvdp-paper.md
      - Auditing a step: audit.md
  - Reference:
      - Image files: images.md
      - Classifier checkpoints: classifiers.md
      - Tables and audio clips: tables.md
      - Output files: formats.md
      - Limits and faults: limits.md
      - Python API: api.md
      - Upgrading: upgrading.md
  - Benchmarks:
      - Adaptation: adaptation-benchmarks.md
      - Releases: nvdp-benchmarks.md
      - Speed: performance.md
      - Other libraries: comparison.md
  - Development:
      - Architecture: architecture.md
      - Contributing: contributing.md

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            heading_level: 2
            show_root_heading: true
            show_source: false
            show_bases: false
            show_signature_annotations: false
            docstring_options: {warn_missing_types: false}
