"""Hash source code. Workers import this before they configure the garbage collector.

It must therefore import no large library.
"""

import ast
import hashlib
import sys
from collections.abc import Iterator
from functools import cached_property
from importlib import metadata
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, resolve_name
from pathlib import Path


class CodeHasher:
    """Hash modules and their transitive imports, without importing them.

    The project's and the user's modules are hashed by their syntax trees, which exclude comments
    and formatting. An installed library is hashed by its version.
    """

    def __init__(self) -> None:
        self._modules: dict[str, tuple[str, set[str]]] = {}

    def hash_modules(self, *modules: str) -> str:
        """Return a hash of these modules, and of all that they import."""
        visited: set[str] = set()
        pending = {name for module in modules for name in _list_with_parents(module)}
        while pending:
            name = pending.pop()
            if name not in self._modules:
                self._modules[name] = self._inspect_module(name)
            visited.add(name)
            pending |= self._modules[name][1] - visited
        return _hash_text("\n".join(sorted({self._modules[name][0] for name in visited})))

    def _inspect_module(self, name: str) -> tuple[str, set[str]]:
        """Return a module's fingerprint, and the names that it imports."""
        top_level = name.partition(".")[0]
        if top_level in sys.stdlib_module_names or (spec := _find_spec(top_level)) is None:
            return "", set()
        installed = {"site-packages", "dist-packages"} & set(Path(spec.origin or "").parts)
        if installed and top_level != "evenband":
            versions = [
                f"{provider} {metadata.version(provider)}"
                for provider in self._providers.get(top_level, [])
            ]
            return " ".join(versions), set()
        spec = _find_spec(name)
        if spec is None or not (spec.origin or "").endswith(".py"):
            return "", set()
        tree = ast.parse(Path(str(spec.origin)).read_bytes())
        imports = {
            name
            for imported in _iter_imports(tree, spec.parent)
            for name in _list_with_parents(imported)
        }
        return f"{name} {_hash_text(ast.dump(tree))}", imports

    @cached_property
    def _providers(self) -> dict[str, list[str]]:
        return {
            top_level: sorted(set(names))
            for top_level, names in metadata.packages_distributions().items()
        }


def _find_spec(name: str) -> ModuleSpec | None:
    """Return the result of `find_spec`, without importing the parent packages."""
    parent, _, leaf = name.rpartition(".")
    if not parent:
        return find_spec(name) if name != "__main__" else None
    package = _find_spec(parent)
    directories = list(package.submodule_search_locations or []) if package else []
    spec = PathFinder.find_spec(leaf, directories)
    if spec is not None:
        spec.name = name
    return spec


def _iter_imports(tree: ast.AST, package: str | None) -> Iterator[str]:
    """Yield the names that `tree` imports. Expressions hold no import, and are not visited."""
    for node in ast.iter_child_nodes(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)
        elif not isinstance(node, ast.expr):
            yield from _iter_imports(node, package)


def _list_with_parents(name: str) -> list[str]:
    parts = name.replace(":", ".").split(".")
    return [".".join(parts[:end]) for end in range(1, len(parts) + 1)]


def _hash_text(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
