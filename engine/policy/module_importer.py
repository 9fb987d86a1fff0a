"""Imports the modules of custom policies, so that each experiment runs the current source in its own directory.

Python caches a module by name for the life of the process, and reuses bytecode after an edit that keeps a file's size
and its time to the second. Either would run code other than the one that an experiment names.
"""

import importlib
import site
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType

_RESERVED_NAMES = sys.stdlib_module_names | {"bidreplay"}
_SITE_DIRECTORIES = [*site.getsitepackages(), site.getusersitepackages()]


class _SourceOnlyLoader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        source = self.get_data(self.path)
        _finder.sources[fullname] = Path(self.path), source
        return self.source_to_code(source, self.path)


class _PolicyFinder:
    """Finds modules in the current experiment's directory, and records the source of each one that is imported."""

    def __init__(self) -> None:
        self.directory = ""
        self.policy_module_name = ""
        self.sources: dict[str, tuple[Path, bytes]] = {}
        """The path and the imported source of each module, by name."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        top_level_name = name.partition(".")[0]
        spec = self.find_local_spec(name) if path is None else None
        is_local_submodule = path is not None and self.find_local_spec(top_level_name) is not None
        if spec is None and (is_local_submodule or name == self.policy_module_name):
            spec = PathFinder.find_spec(name, path)
        if spec is not None and type(spec.loader) is SourceFileLoader:
            spec.loader = _SourceOnlyLoader(name, spec.loader.path)
        return spec

    def find_local_spec(self, name: str) -> ModuleSpec | None:
        """Find a top-level module in the directory. It never shadows the standard library or an installed package."""
        spec = PathFinder.find_spec(name, [self.directory])
        if spec is None or name in _RESERVED_NAMES or PathFinder.find_spec(name, _SITE_DIRECTORIES):
            return None
        if spec.origin is not None:
            return spec
        # Any subdirectory is a namespace package, so it counts only if nothing else has its name.
        other_finders = (finder for finder in sys.meta_path if finder is not self)
        if any((other := finder.find_spec(name, None)) and other.origin for finder in other_finders):
            return None
        spec.submodule_search_locations = [str(Path(self.directory, name))]
        return spec


_finder = _PolicyFinder()
_lock = threading.RLock()


@contextmanager
def use_policy_directory(directory: str, module_name: str) -> Iterator[None]:
    """Make imports within the block prefer `directory`, and reload the modules of policies if they are out of date.

    After the block, the directory remains as a last resort for imports inside a policy's methods.
    """
    with _lock:
        importlib.invalidate_caches()
        if directory != _finder.directory or not all(map(_is_unchanged, _finder.sources.values())):
            _evict_modules(list(_finder.sources))
        _finder.directory, _finder.policy_module_name = directory, module_name
        _adopt_imported_module(module_name)
        _move_finder(0)
        try:
            yield
        finally:
            _move_finder(len(sys.meta_path))


def _is_unchanged(entry: tuple[Path, bytes]) -> bool:
    path, source = entry
    return path.is_file() and path.read_bytes() == source


def _adopt_imported_module(module_name: str) -> None:
    """Track a module that the program has imported itself, or evict it if the directory has another of its name."""
    top_level_name = module_name.partition(".")[0]
    local_spec, imported_spec = _finder.find_local_spec(top_level_name), _get_imported_spec(top_level_name)
    if local_spec and imported_spec and _get_location(local_spec) != _get_location(imported_spec):
        _evict_modules([top_level_name])
    spec = _get_imported_spec(module_name)
    if spec and spec.origin and (path := Path(spec.origin)).is_file():
        _finder.sources.setdefault(module_name, (path, path.read_bytes()))


def _get_imported_spec(name: str) -> ModuleSpec | None:
    return getattr(sys.modules.get(name), "__spec__", None)


def _get_location(spec: ModuleSpec) -> Path:
    return Path(spec.origin or next(iter(spec.submodule_search_locations or ()), "")).resolve()


def _evict_modules(names: list[str]) -> None:
    prefixes = tuple(f"{name}." for name in names)
    for name in [name for name in sys.modules if f"{name}.".startswith(prefixes)]:
        del sys.modules[name]
    _finder.sources = {name: entry for name, entry in _finder.sources.items() if not f"{name}.".startswith(prefixes)}


def _move_finder(index: int) -> None:
    finders = [finder for finder in sys.meta_path if finder is not _finder]
    finders.insert(index, _finder)
    sys.meta_path[:] = finders
