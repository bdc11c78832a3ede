site_name: jax_attn
site_description: Fused attention for JAX and Flax, on NVIDIA GPUs and CPUs
site_dir: build/site
strict: true
use_directory_urls: false  # So that the built pages also open straight from the disk.
hooks: [scripts/site_pages.py]
watch: [README.md, CHANGELOG.md, CONTRIBUTING.md, examples, jax_attn]
exclude_docs: ruff.toml
not_in_nav: |
  /examples/
  /license.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Getting started:
      - Overview: index.md
      - getting-started/install.md
      - getting-started/quickstart.md
      - getting-started/glossary.md
  - Guides:
      - Training:
          - guides/training.md
          - guides/masks.md
          - guides/custom-masks.md
          - guides/sparse-attention.md
          - guides/derivatives.md
          - guides/sharding.md
      - Models:
          - guides/flax.md
          - guides/models.md
          - guides/fuse.md
          - guides/patch.md
          - guides/attention-maps.md
      - Inference:
          - guides/kv-cache.md
          - guides/serving.md
          - guides/batch-invariance.md
          - guides/export.md
      - Migrate from:
          - jax.nn or Flax: migration/jax-and-flax.md
          - PyTorch: migration/pytorch.md
          - FlexAttention: migration/flex-attention.md
          - flash-attn: migration/flash-attn.md
          - TransformerEngine: migration/transformer-engine.md
      - Your machine:
          - guides/tuning.md
          - guides/benchmark.md
          - guides/troubleshooting.md
  - Reference:
      - API:
          - reference/attention.md
          - KV caches: reference/kv-cache.md
          - NNX modules: reference/nnx.md
          - Linen modules: reference/linen.md
          - reference/tools.md
          - reference/commands.md
      - Details:
          - reference/implementations.md
          - reference/performance.md
          - reference/accuracy.md
          - reference/mods.md
          - reference/verification.md
          - reference/formats.md
          - changelog.md
  - Internals:
      - contributing.md
      - internals/architecture.md
      - internals/kernels.md
      - internals/fuse.md
      - internals/add-an-option.md
      - internals/testing.md
      - internals/simulator.md

theme:
  name: material
  font: false  # The reader's own fonts, so that no page loads anything from another host.
  features: [content.code.copy, navigation.footer, navigation.sections, navigation.tabs, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      toggle: { icon: material/weather-night, name: Switch to dark mode }
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      toggle: { icon: material/weather-sunny, name: Switch to light mode }

extra_css: [site.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true }

plugins:
  - search
  - autorefs  # Lets a docstring link to a heading of any page.
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_section_style: list
            docstring_options: { returns_multiple_items: false, returns_named_value: false, warn_missing_types: false }
            line_length: 100
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_labels: false
            show_overloads: false
            show_root_heading: true
            show_source: false
