site_name: numpyro_ode
theme: readthedocs
strict: true
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            heading_level: 3
            # Docstrings describe inherited fields, and several arguments in one entry.
            docstring_options: {warn_unknown_params: false, warn_missing_types: false}
nav:
  - index.md
  - Equations: [ode.md, methods.md, doses.md, events.md]
  - Latent structure: [marginalize.md, fields.md, modes.md]
  - Fits: [fitting.md, inla.md, results.md, predict-and-check.md, long-runs.md]
  - Coming from: [from/stan.md, from/tmb.md, from/r-inla.md, from/nonmem.md]
  - benchmarks.md
  - api.md
