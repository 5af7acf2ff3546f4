site_name: multigrad
site_description: Custom gradients for Keras 3, the same on TensorFlow, JAX, PyTorch and MLX
strict: true
theme: readthedocs
validation:
  omitted_files: warn
  anchors: warn
nav:
  - Start:
      - Where to start: index.md
      - tutorial.md
      - gallery.md
      - Migrating: migrating.md
  - Gradients:
      - ops.md
      - ready-made-ops.md
      - transforms.md
      - implicit.md
      - Inside a model: inside-a-model.md
  - Other code:
      - host-ops.md
      - recipes.md
      - foreign-code.md
      - kernels.md
  - Training:
      - training-steps.md
      - custom-loops.md
      - stateful-layers.md
      - optimizers.md
      - solvers.md
      - distributed.md
      - portable.md
      - checking.md
      - export.md
  - Reference:
      - glossary.md
      - api.md
      - backends.md
      - performance.md
      - release-notes.md
  - Extending:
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
