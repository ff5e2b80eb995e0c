# The hooks use the tools in .venv, so they are the versions that CI runs.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format
        language: system
        types: [python]
      - id: imports
        name: direction of imports
        entry: .venv/bin/lint-imports
        language: system
        files: ^(hcm_monitor/|pyproject\.toml)
        pass_filenames: false
      - id: mypy
        name: mypy
        entry: .venv/bin/mypy --strict hcm_monitor
        language: system
        files: ^hcm_monitor/
        pass_filenames: false
