"""The package's modules form no circle and leave slow libraries for later."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import farspan

PACKAGE = Path(farspan.__file__).parent
MODULES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in [*PACKAGE.rglob("*.py"), *PACKAGE.rglob("*.pyi")]
}


def imports_of(module):
    """The dotted names that a module imports, also within functions and for type checking."""
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{module} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def dependencies_of(module):
    """Importing a module also runs the packages around it, except those that the importer is already in."""
    for name in imports_of(module):
        target = name if name in MODULES else name.rpartition(".")[0]
        if target in MODULES:
            yield target
            yield from (one for one in MODULES if is_within(target, one) and not is_within(module, one))


def is_within(module, package):
    return f"{module}.".startswith(f"{package}.")


def test_no_module_imports_itself_through_others():
    graph = {module: set(dependencies_of(module)) for module in MODULES}
    order = list(graphlib.TopologicalSorter(graph).static_order())  # A CycleError names the circle.
    assert order.index("farspan._text.chat.template") < order.index("farspan._text.tokenizer")


def test_the_package_starts_without_slow_libraries():
    program = "import sys, farspan; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], cwd=PACKAGE.parent, text=True).split()
    assert "farspan._llm" in loaded
    assert not {"jinja2", "numpy", "huggingface_hub", "torch", "fastapi"} & set(loaded)
