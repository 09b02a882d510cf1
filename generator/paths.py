"""Where the built-in registry, the templates and the generated files are."""

from pathlib import Path

GENERATOR = Path(__file__).resolve().parent
_PACKAGE = GENERATOR.parent
DATA = _PACKAGE / "_data" if (_PACKAGE / "_data").is_dir() else _PACKAGE
REGISTRY = DATA / "ops.yaml"
TEMPLATES = DATA / "templates"
GENERATED = _PACKAGE / "generated"
