"""The distributions and source files that a saved model requires, besides evenband."""

import ast
import re
import sys
from collections.abc import Iterable, Sequence
from functools import cache
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

# The dependencies of every model, of the table readers and writers, and of the commands.
_BASE_DISTRIBUTIONS = (
    "joblib numba numpy pandas pyarrow pydantic safetensors scikit-learn scipy threadpoolctl "
    "charset-normalizer openpyxl python-calamine xlsxwriter filelock rich typer"
)


def list_requirements(names: Iterable[str], distributions: Iterable[str] = ()) -> list[str]:
    """Return the pinned requirements of a model that uses the classes and functions `names`."""
    required = {*_BASE_DISTRIBUTIONS.split(), *distributions}
    _, libraries = find_imported_code(names)
    for library in libraries:
        required.update(_get_package_distributions().get(library, ()))
    return sorted({_pin_version(name.lower()) for name in required})


def merge_requirements(content: bytes, old_pins: Sequence[str], new_pins: Sequence[str]) -> bytes:
    """Apply the change from `old_pins` to `new_pins` to a requirements file, by a three-way merge.

    Lines that the user added, changed or deleted take precedence.
    """
    if list(old_pins) == list(new_pins):
        return content
    lines = content.decode(errors="surrogateescape").splitlines()
    replacements = {_parse_name(pin): pin for pin in new_pins}
    known_names = set(map(_parse_name, [*old_pins, *lines]))
    merged = [replacements.get(_parse_name(line)) if line in old_pins else line for line in lines]
    merged += [pin for name, pin in replacements.items() if name not in known_names]
    return "".join(f"{line}\n" for line in merged if line is not None).encode(
        errors="surrogateescape"
    )


def _parse_name(requirement: str) -> str:
    """Return the normalised distribution name that starts a line of a requirements file."""
    return re.sub(r"[-_.]+", "-", re.split(r"[^\w.-]", requirement.strip())[0]).lower()


@cache
def _pin_version(name: str) -> str:
    # PyPI has no local versions, such as torch's +cpu.
    return f"{name}=={metadata.version(name).partition('+')[0]}"


def find_imported_code(names: Iterable[str]) -> tuple[set[Path], set[str]]:
    """Return the user's modules that `names` import transitively, and the libraries they import."""
    roots, libraries = set(), set()
    pending = {name.partition(".")[0] for name in names}
    visited = {"evenband", "__main__", *sys.stdlib_module_names}
    while pending := pending - visited:
        visited.add(package := pending.pop())
        if (spec := find_spec(package)) is None:
            continue
        directories = list(spec.submodule_search_locations or ())
        root = Path(directories[0] if directories else str(spec.origin))
        if {"site-packages", "dist-packages"} & set(root.parts):
            libraries.add(package)
        else:
            roots.add(root)
            pending |= {name for path in list_source_files(root) for name in _parse_imports(path)}
    return roots, libraries


def list_source_files(root: Path) -> list[Path]:
    """Return the Python files of a package, or the one file of a module."""
    if root.is_dir():
        return sorted(root.rglob("*.py"))
    return [root] if root.suffix == ".py" and root.is_file() else []


def _parse_imports(path: Path) -> set[str]:
    """Return the top-level names that a file imports."""
    modules = set()
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            modules |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            modules.add(node.module)
    return {name.partition(".")[0] for name in modules}


@cache
def _get_package_distributions() -> dict[str, list[str]]:
    return dict(metadata.packages_distributions())
