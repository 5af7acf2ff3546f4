site_name: multigrad
site_description: Custom gradients for Keras 3, the same on TensorFlow, JAX and PyTorch
strict: true
theme: readthedocs
validation:
  omitted_files: warn
  anchors: warn
nav:
  - index.md
  - ops.md
  - transforms.md
  - training-steps.md
  - host-ops.md
  - recipes.md
  - foreign-code.md
  - kernels.md
  - stateful-layers.md
  - optimizers.md
  - solvers.md
  - ready-made-ops.md
  - checking.md
  - distributed.md
  - export.md
  - migrating.md
  - backends.md
  - performance.md
  - api.md
  - plugins.md
  - architecture.md
markdown_extensions: [md_in_html]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            filters: ["!^_", "!^(get_config|from_config|call|build|on_.*|.*_own_variables)$"]
            heading_level: 3
            merge_init_into_class: true
            show_root_toc_entry: false
            show_source: false
            separate_signature: true
