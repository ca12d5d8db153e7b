site_name: dp-jax
site_description: Differentially private test-time adaptation and embedding release in JAX
use_directory_urls: false  # so that site/index.html opens without a server

theme:
  name: readthedocs
  highlightjs: false

nav:
  - Overview: index.md
  - Guides:
      - Adapting a classifier: guides/adaptation.md
      - Adapting inside a service: guides/live.md
      - Sharing texts, speech and vectors: guides/nvdp.md
      - Budgets, chains and people: guides/budgets.md
      - Private training: guides/training.md
      - Choosing epsilon: guides/epsilon.md
      - Extending: guides/extending.md
  - Methods:
      - The threat model: methods/privacy.md
      - Accounting: methods/accounting.md
      - Clipping and noise: methods/mechanism.md
      - Auditing a step: methods/audit.md
      - The default adapter: methods/default-adapter.md
      - Aligning with reference images: methods/alignment.md
      - The verdict: methods/verdict.md
      - Restarts: methods/restarts.md
      - Published adaptation methods: methods/published-adaptation.md
      - How a release is made: methods/nvdp-model.md
      - The maths of releases: methods/nvdp-maths.md
      - The papers' NVDP model: methods/nvdp-paper.md
  - Reference:
      - Glossary: reference/glossary.md
      - Image files: reference/images.md
      - Classifiers: reference/classifiers.md
      - ONNX files: reference/onnx.md
      - ONNX operators: reference/onnx-operators.md
      - Tables and audio clips: reference/tables.md
      - Encoder checkpoints: reference/encoders.md
      - Output files: reference/formats.md
      - The ledger: reference/ledger.md
      - Mistakes that break privacy: reference/mistakes.md
      - Limits and faults: reference/limits.md
      - Python API: reference/api.md
      - Upgrading: reference/upgrading.md
  - Benchmarks:
      - Adaptation: benchmarks/adaptation.md
      - Reference images: benchmarks/reference-images.md
      - The verdict: benchmarks/verdict.md
      - Rare classes: benchmarks/rare-classes.md
      - Services and restarts: benchmarks/live.md
      - Releases: benchmarks/nvdp.md
      - The NVDP papers' claims: benchmarks/nvdp-paper.md
      - Speed: benchmarks/performance.md
      - Other libraries: benchmarks/comparison.md
  - Development:
      - Architecture: development/architecture.md
      - Contributing: development/contributing.md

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
