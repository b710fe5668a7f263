"""The rules of docs/architecture.md that import-linter cannot hold."""

import ast
import graphlib
import re
import sys

import pytest
import torch

from memkit.backends.capabilities import CAPABILITIES
from memkit.integrations import libraries
from tests.conftest import ROOT

FOLDERS = ("memkit", "benchmarks", "accuracy", "tests")
FILES = [file for folder in FOLDERS for file in sorted((ROOT / folder).rglob("*.py"))]
TREES = {file.relative_to(ROOT): ast.parse(file.read_text("utf-8")) for file in FILES}
# Private names of Python, pytest and pytest-benchmark.
NOT_TORCHS = {
    *("_exit", "_getframe", "_current_frames", "_NamedFuncPointer"),
    *("_action", "_attrs", "_benchmarksession", "_make_stats"),
}


def is_private(name):
    return re.fullmatch(r"_[A-Za-z]\w*", name) is not None


def defined_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            yield node.name
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield node.attr


def private_uses(tree, own):
    for node in ast.walk(tree):
        names = []
        if isinstance(node, ast.Attribute):
            if ast.unparse(node).startswith("torch.") or node.attr not in own:
                names = [node.attr]
        elif isinstance(node, ast.Import | ast.ImportFrom) and re.search(
            r"^(from|import) torch\b", ast.unparse(node)
        ):
            names = re.findall(r"\w+", ast.unparse(node))
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr"):
            names = {getattr(node.args[1], "value", "")} - own
        elif isinstance(node, ast.Constant) and is_private(str(node.value)):
            names = [node.value] if hasattr(torch.ops.aten, node.value) else []
        yield from (f"{node.lineno}: {name}" for name in names if is_private(str(name)))


def backend_comparisons(tree):
    """A device's type and a layer's place have the same words, and are no backends."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Compare):
            sides = [node.left, *node.comparators]
            members = [each for side in sides for each in getattr(side, "elts", [side])]
            words = {each.value for each in members if isinstance(each, ast.Constant)}
            if words & CAPABILITIES.keys() and not re.search(
                r"[._]type\b|\bplaces?\b", ast.unparse(node)
            ):
                yield f"{node.lineno}: {ast.unparse(node)}"


def test_only_compat_uses_a_private_name_of_torch():
    outside = {
        path: tree
        for path, tree in TREES.items()
        if {"compat", "integrations"}.isdisjoint(path.parts)
    }
    own = {name for tree in outside.values() for name in defined_names(tree)} | NOT_TORCHS
    assert [f"{p}:{use}" for p, tree in outside.items() for use in private_uses(tree, own)] == []


def test_only_backends_compares_a_backends_name():
    outside = {p: tree for p, tree in TREES.items() if not {"backends", "tests"} & set(p.parts)}
    assert [f"{p}:{use}" for p, tree in outside.items() for use in backend_comparisons(tree)] == []


@pytest.mark.parametrize(
    "code",
    [
        "torch._C.Stream",
        "from torch.utils._pytree import tree_map",
        "layer._parameters",
        "name == '_unique'",
        "getattr(x, '_version')",
    ],
)
def test_a_private_name_is_found(code):
    assert list(private_uses(ast.parse(code), own=set()))


@pytest.mark.parametrize("code", ["backend.name == 'null'", "name in ('cuda', 'cpu')"])
def test_a_comparison_is_found(code):
    assert list(backend_comparisons(ast.parse(code)))


SOURCE = {path: tree for path, tree in TREES.items() if path.parts[0] == "memkit"}


def places(find):
    """The files of memkit in which it finds something."""
    return {path.as_posix() for path, tree in SOURCE.items() if any(map(find, ast.walk(tree)))}


def judges_the_fit(node):
    """It makes a verdict, or asks what one rests on, rather than reading `verdict`."""
    if isinstance(node, ast.Return | ast.Assign) and node.value:
        choices = [
            node.value,
            getattr(node.value, "body", None),
            getattr(node.value, "orelse", None),
        ]
        return any(re.fullmatch(r"Verdict\.\w+", ast.unparse(each)) for each in choices if each)
    if isinstance(node, ast.Compare) and not isinstance(node.ops[0], ast.Is | ast.IsNot):
        return bool(
            re.search(r"headroom|SPILLED|OOM_CAUGHT|'spilled'|'oom-caught'", ast.unparse(node))
        )
    return isinstance(node, ast.Call) and bool(
        re.search(r"has_caveat\(.*(SPILLED|OOM_CAUGHT)", ast.unparse(node))
    )


def sets_a_global_hook(node):
    name = ast.unparse(node) if isinstance(node, ast.Attribute | ast.Name | ast.alias) else ""
    hooks = r"register_(module_(forward|full_backward|backward)|optimizer_step)\w*hook"
    return bool(re.search(rf"{hooks}|patches\.(BACKWARD|ZERO_GRAD|NEW_OPTIMIZER)$", name))


THIRD_PARTIES = "|".join(
    each.name.replace("-", "_") for each in libraries() if each.name != "torch"
)


def patches_a_library(node):
    """It declares a patch, applies a library's, or assigns to something of a library's."""
    if isinstance(node, ast.Call):
        called, first = ast.unparse(node.func), "".join(map(ast.unparse, node.args[:1]))
        is_applied = re.match(rf"({THIRD_PARTIES})\.\w+\.apply", called)
        is_set = called == "setattr" and re.match(rf"({THIRD_PARTIES})\b", first)
        return called == "Patch" or bool(is_applied or is_set)
    is_assigned = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
    return is_assigned and bool(re.match(rf"({THIRD_PARTIES})\.", ast.unparse(node)))


def test_only_one_function_decides_whether_a_job_fits():
    assert places(judges_the_fit) == {"memkit/records/measurement.py"}
    functions = (
        n for tree in SOURCE.values() for n in ast.walk(tree) if isinstance(n, ast.FunctionDef)
    )
    assert [each.name for each in functions if any(map(judges_the_fit, ast.walk(each)))] == [
        "verdict"
    ]


def test_only_one_module_sets_global_hooks():
    assert places(sets_a_global_hook) == {"memkit/probes/hooks.py"}


def test_no_library_is_patched_outside_integrations():
    outside = {path for path in places(patches_a_library) if "/integrations/" not in path}
    assert outside == {"memkit/compat/patches.py"}
    (own,) = (library.patches for library in libraries() if library.name == "torch")
    packages = {target.partition(".")[0] for patch in own for target in patch.targets}
    assert packages - sys.stdlib_module_names == {"torch"}


@pytest.mark.parametrize(
    ("find", "code"),
    [
        (judges_the_fit, "fits = result.headroom >= 0"),
        (judges_the_fit, "result.has_caveat(CaveatKind.SPILLED)"),
        (judges_the_fit, "answer = Verdict.FITS if small else None"),
        (sets_a_global_hook, "from torch.nn.modules.module import register_module_forward_hook"),
        (sets_a_global_hook, "patches.BACKWARD.apply(around)"),
        (patches_a_library, "transformers.Trainer.train = ours"),
        (patches_a_library, "setattr(peft, name, ours)"),
        (patches_a_library, "triton.LAUNCH.apply(ours)"),
    ],
)
def test_a_breach_of_a_rule_is_found(find, code):
    assert any(map(find, ast.walk(ast.parse(code))))


def test_imports_make_no_circle_but_for_a_records_displays():
    """Those inside functions and those for annotations count too."""
    modules = {
        ".".join(path.with_suffix("").parts).removesuffix(".__init__"): t
        for path, t in SOURCE.items()
    }
    graph = {name: set() for name in modules}
    for name, tree in modules.items():
        for node in ast.walk(tree):
            for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
                parent = getattr(node, "module", None)
                inner = f"{parent}.{alias.name}" if parent else alias.name
                imported = inner if inner in modules else parent
                is_display = name.startswith("memkit.records") and inner.startswith("memkit.report")
                if imported in modules and not is_display:
                    graph[name].add(imported)
    assert "memkit.run.pool" in graph["memkit.run.runs"]
    graphlib.TopologicalSorter(graph).prepare()  # it raises, and names the circle
