site_name: hf_icv
use_directory_urls: false  # so that the site can be opened from disk
hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__/

theme:
  name: material
  font: false  # web fonts would need the network
  features: [content.code.copy, navigation.footer, navigation.sections]

# With --strict, each of these warnings fails the build.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            # One entry may describe several arguments, or a keyword that **kwargs takes.
            docstring_options: {warn_unknown_params: false, warn_missing_types: false}
            docstring_section_style: list
            filters: ["!^_"]
            group_by_category: false
            line_length: 88
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_attribute_values: false
            show_bases: false
            show_if_no_docstring: true
            show_labels: false
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            signature_crossrefs: true

nav:
  - Home: index.md
  - tour.md
  - Guides:
      - steering.md
      - chat.md
      - traits.md
      - importing.md
      - other-models.md
      - evaluation.md
      - training.md
      - probes.md
      - unlabelled.md
      - concepts.md
      - monitoring.md
      - answers.md
      - sharing.md
      - serving.md
      - playground.md
      - export.md
      - command-line.md
      - quirky.md
      - troubleshooting.md
  - Reference:
      - API and commands:
          - Overview: reference.md
          - reference/models.md
          - reference/steering.md
          - reference/evaluation.md
          - reference/probes.md
          - reference/files.md
          - reference/commands.md
      - file-formats.md
      - methods.md
      - results.md
      - performance.md
      - compatibility.md
      - glossary.md
  - Contributing:
      - architecture.md
