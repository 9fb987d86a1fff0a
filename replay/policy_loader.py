"""Locates the Python module of a custom policy."""

import hashlib
import importlib.util
from pathlib import Path

from bidreplay.engine.errors import InputError
from bidreplay.engine.policy.module_importer import use_policy_directory

_DIGEST_LENGTH = 16


def compute_module_digest(module_name: str, directory: str) -> str:
    """Return a digest of the source of the module `module_name`, which is in `directory` or is installed."""
    try:
        with use_policy_directory(directory, module_name):
            spec = importlib.util.find_spec(module_name)
    except ImportError, ValueError:
        spec = None
    if spec is None or spec.origin is None or not Path(spec.origin).is_file():
        raise InputError(
            f'the module "{module_name}" is neither installed nor in {directory}. '
            "Put it in the experiment file's directory."
        )
    return hashlib.sha256(Path(spec.origin).read_bytes()).hexdigest()[:_DIGEST_LENGTH]
