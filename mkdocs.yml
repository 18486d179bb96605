site_name: pallas-ops
site_dir: build/site
exclude_docs: "*.py"
hooks: [docs/hooks.py]

nav:
  - Home: index.md
  - Tutorials:
      - tutorials/flax-loss.md
      - tutorials/op-ir-model.md
      - tutorials/gradient-check.md
  - Losses and kernels:
      - lazy-logits.md
      - padding.md
      - losses.md
      - grad-tolerance.md
      - post-training.md
      - tunix.md
      - kernels.md
      - sharding.md
  - Graphs:
      - graphs.md
      - layers.md
      - attention.md
      - passes.md
      - fine-tuning.md
  - PyTorch and ONNX:
      - onnx-training.md
      - onnx.md
      - onnx-domains.md
  - Hardware:
      - gpu.md
      - performance.md
  - Extending:
      - architecture.md
      - adding-an-op.md
  - API reference:
      - api/pallas_ops.md
      - api/graph.md
      - api/onnx.md
      - api/ops.md
      - op-kinds.md

# `--strict` makes each warning an error.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
not_in_nav: /source/

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]

markdown_extensions:
  - attr_list
  - pymdownx.highlight
  - pymdownx.superfences:
      custom_fences:
        - name: mermaid
          class: mermaid
          format: !!python/name:pymdownx.superfences.fence_code_format
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [griffe_sphinx] # Reads `#:` comments as docstrings.
            docstring_options: { warn_missing_types: false, warn_unknown_params: false }
            docstring_section_style: list
            filters: ["!^_", "^__call__$"]
            line_length: 80
            merge_init_into_class: true
            separate_signature: true
            show_if_no_docstring: true
            show_overloads: false
            show_root_heading: true
            show_root_members_full_path: true
            show_signature_annotations: true
            show_source: false
