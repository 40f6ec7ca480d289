site_name: jaxsparse
site_description: Sparse matrices for JAX that are faster than dense
site_dir: build/site
strict: true
theme:
  name: readthedocs
  highlightjs: false
validation:
  omitted_files: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            filters: ["!^_", "!^nnx$"]
            inherited_members: true
            members_order: alphabetical
            show_root_heading: true
            show_source: false
nav:
  - index.md
  - Guides: [matrices.md, algebra.md, quantized.md, pruning.md, models.md, experts.md, training.md, attention.md, flax.md, sharding.md, torch.md, files.md, migrating.md]
  - Reference: [api.md, reference.md, support.md, formats.md, performance.md]
  - Contributing: [development.md, architecture.md]
