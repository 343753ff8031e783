# Build the manual with `mkdocs build --strict`. scripts/manual_hooks.py adds the front page, the
# navigation and the list of functions, so a new page or export needs no entry here.
site_name: trainmem
site_dir: build/manual
use_directory_urls: false  # so that it can be read from a folder
hooks: [scripts/manual_hooks.py]
theme:
  name: readthedocs
  highlightjs: false  # it would be loaded from another host
  navigation_depth: 3
extra_css: [manual.css]
validation:
  links:
    anchors: warn
markdown_extensions:
  - pymdownx.highlight:
      noclasses: true
  - pymdownx.superfences
  - toc
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_section_style: list
            docstring_options:
              returns_multiple_items: false
              returns_named_value: false
              warn_unknown_params: false  # one entry may describe several arguments
              warn_missing_types: false
            extensions: [scripts/manual_hooks.py:DoctestExamples]
            heading_level: 3
            line_length: 80
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
