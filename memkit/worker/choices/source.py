"""Reads the user's code, to tell what a test on a made-up value chooses between."""

import ast
import functools
import linecache
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

# Calls that take no memory on the card: logging, saving, clipping and changes in place.
_HARMLESS_CALL = re.compile(
    r"(?!requires_grad_)\w+_|_?(print|log|warn|info|debug|error|exception|critical|write|flush|add_"
    r"|save|dump|set_(postfix|description)|zero_grad|clip|clamp|exit|quit|barrier|close|finish)\w*"
    r"|append|format|item|int|float|str|len|round|abs|min|max|join|state_dict|(named_)?parameters"
)
_HARMLESS_OWNER = re.compile(r"(os|shutil|json|math|np|numpy|time|plt|wandb|\w*scheduler)\.|open$")
_HARMLESS_NAME = re.compile(r"(?i)(?!requires_)(.*_)?(lr|learning_rate|grad|data)")
_TESTS_FOR_NAN = re.compile(r"is_?(nan|inf|finite)|(\b[\w.]+) != \2\b")
_TAKES_A_SIZE = re.compile(
    r"(new_)?(empty|zeros|ones|full)|a?range|rand(n|int|perm)?|repeat|expand|narrow|topk|pad"
)
_A_SHAPE = re.compile(r"\blen\(|\.(shape|size|numel|n?dim)\b")  # which is never made up
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Module)
Test = ast.If | ast.While


class Side(NamedTuple):
    """One of the two ways that a test can go."""

    does_work: bool  # which may take memory
    ends_a_loop: bool
    leaves_out_the_rest: bool  # of a loop's body, or of a function


class Fork(NamedTuple):
    line: int
    sides: tuple[Side, Side]  # for a comparison that is false, and one that is true
    improving: bool | None  # the outcome with which a best value is replaced, if it keeps one

    def is_in_doubt(self, outcomes: set[bool]) -> bool:
        """Whether other outcomes could take more memory. An empty set is for unknown ones."""
        if self.improving is not None:
            return False
        for outcome, side in zip((False, True), self.sides, strict=True):
            if outcome not in outcomes and side.does_work:
                return True
            if outcome in outcomes and side.ends_a_loop:
                return True
            if outcomes == {outcome} and side.leaves_out_the_rest:
                return True
        return False


@functools.cache
def source_of(file: str) -> "Source":
    return Source("".join(linecache.getlines(file)))


class Source:
    def __init__(self, text: str) -> None:
        try:
            self._tree = ast.parse(text)
        except (SyntaxError, ValueError):  # the file has changed since Python read it
            self._tree = ast.parse("")
        self._scopes: dict[ast.stmt, ast.AST] = {}
        for scope in (node for node in ast.walk(self._tree) if isinstance(node, _SCOPES)):
            self._scopes |= {n: scope for n in ast.walk(scope) if isinstance(n, ast.stmt)}
        self.forks_at = functools.cache(self._forks_at)
        self.returns_at = functools.cache(self._returns_at)

    def _returns_at(self, line: int) -> bool:
        return isinstance(self._statement_at(line), ast.Return)

    def _forks_at(self, line: int) -> list[Fork]:
        """Those that a comparison on this line decides, at once or through a name."""
        statement = self._statement_at(line)
        if isinstance(statement, Test):
            return self._fork(statement)
        if not (isinstance(statement, ast.Assign) and _has(statement.value, ast.Compare)):
            return []
        names, scope = _targets(statement), self._scopes[statement]
        tests = (s for s, own in self._scopes.items() if own is scope and isinstance(s, Test))
        deciding = (test for test in tests if names & _names(test.test))
        return [fork for test in deciding for fork in self._fork(test, statement.value)]

    def reached_from(self, lines: Iterable[int]) -> tuple[list[tuple[Fork, set[bool]]], list[int]]:
        """For values that were read on these lines: their forks, and where they are sizes.

        It follows names, so it sees what passes through `float` or numpy too.
        """
        reached = set(filter(None, map(self._statement_at, lines)))
        names: set[tuple[ast.AST | None, str]] = set()
        count = -1
        while count != len(names):
            count = len(names)
            for statement, scope in self._scopes.items():
                own = {(where, name) for name in _read_by(statement) for where in (scope, None)}
                if statement in reached or own & names:
                    reached.add(statement)
                    names |= {(scope, name) for name in _targets(statement)}
                    if isinstance(statement, ast.Return) and isinstance(scope, ast.FunctionDef):
                        names.add((None, scope.name))
        tests = (each for each in reached if isinstance(each, Test) and _orders(each.test))
        forks = [(fork, _likely_outcome(test.test)) for test in tests for fork in self._fork(test)]
        sizes = [
            statement.lineno
            for statement in reached
            for size in _sizes_in(statement)
            if any((self._scopes[statement], name) in names for name in _names(size))
            or (re.search(r"\.item\(\)|\bint\(", ast.unparse(size)) and statement.lineno in lines)
        ]
        return forks, sizes

    def _statement_at(self, line: int) -> ast.stmt | None:
        around = (s for s in self._scopes if s.lineno <= line <= (s.end_lineno or s.lineno))
        return max(around, key=lambda s: (s.lineno, -s.col_offset), default=None)

    def _fork(self, statement: Test, comparison: ast.expr | None = None) -> list[Fork]:
        test = comparison or statement.test
        if _TESTS_FOR_NAN.search(ast.unparse(test)):
            return []
        is_negated = _is_negated(statement.test)
        bodies = statement.orelse, statement.body
        sides = [self._side(body) for body in bodies]
        if isinstance(statement, ast.While):
            sides[0] = Side(False, True, False)
        keeping = (bool(i) for i, body in enumerate(bodies) if _keeps_the_best(body, test))
        improving = next(keeping, None)
        if is_negated:
            sides.reverse()
            improving = None if improving is None else not improving
        return [Fork(statement.lineno, (sides[0], sides[1]), improving)]

    def _side(self, body: Sequence[ast.stmt]) -> Side:
        counters = {name for s in body if isinstance(s, ast.AugAssign) for name in _targets(s)}
        tests = (s for s in self._scopes if isinstance(s, Test) and counters & _names(s.test))
        return Side(
            does_work=not all(self._is_harmless(statement, set()) for statement in body),
            ends_a_loop=_ends(body)
            or any(isinstance(t, ast.While) or _ends(t.body) for t in tests),
            leaves_out_the_rest=any(isinstance(s, ast.Continue | ast.Return) for s in body),
        )

    def _is_harmless(self, statement: ast.stmt, seen: set[str]) -> bool:
        """An assignment is, if all that reads its name is."""
        if isinstance(statement, ast.Raise | ast.Assert):
            return True
        for node in ast.walk(statement):
            if isinstance(node, ast.Call) and not _is_a_harmless_call(node):
                return False
            if not isinstance(getattr(node, "ctx", None), ast.Store):
                continue
            name = ast.unparse(node)
            if name in seen or _HARMLESS_NAME.fullmatch(_last_name(node)):
                continue
            if isinstance(node, ast.Attribute) and not name.startswith("self."):
                return False  # a library may read it
            is_a_loops_own = isinstance(statement, ast.For) and name in _targets(statement)
            seen.add(name)
            readers = (s for s in self._scopes if name in _read_by(s) and not is_a_loops_own)
            if not all(self._is_harmless(reader, seen) for reader in readers):
                return False
        return True


def _own_expressions(statement: ast.stmt) -> Iterator[ast.expr]:
    """Without those of the statements within it."""
    return (node for node in ast.iter_child_nodes(statement) if isinstance(node, ast.expr))


def _names(node: ast.AST, use: type = ast.Load) -> set[str]:
    """As in "loss", "self.best" and "history['loss']"."""
    found = (n for n in ast.walk(node) if isinstance(getattr(n, "ctx", None), use))
    return {ast.unparse(each) for each in found}


@functools.cache
def _read_by(statement: ast.stmt) -> set[str]:
    return {name for each in _own_expressions(statement) for name in _names(each)}


def _targets(statement: ast.stmt) -> set[str]:
    call = statement.value if isinstance(statement, ast.Expr) else None
    is_a_method = isinstance(call, ast.Call) and isinstance(call.func, ast.Attribute)
    if is_a_method and _last_name(call.func) in ("append", "extend"):  # type: ignore[union-attr]
        return {ast.unparse(call.func.value)}  # type: ignore[union-attr]
    return {name for each in _own_expressions(statement) for name in _names(each, ast.Store)}


def _last_name(node: ast.AST) -> str:
    if isinstance(node, ast.Subscript):
        return str(getattr(node.slice, "value", ""))
    return str(getattr(node, "attr", None) or getattr(node, "id", ""))


def _has(node: ast.AST, kind: type | tuple[type, ...]) -> bool:
    return any(isinstance(each, kind) for each in ast.walk(node))


def _is_negated(test: ast.expr) -> bool:
    """Its comparison, if it has one: that of `not best or loss < best` is not."""
    negations = [n for n in ast.walk(test) if isinstance(getattr(n, "op", None), ast.Not)]
    return any(_has(each, ast.Compare) or not _has(test, ast.Compare) for each in negations)


def _is_a_harmless_call(call: ast.Call) -> bool:
    is_of_a_harmless_owner = _HARMLESS_OWNER.match(ast.unparse(call.func))
    return bool(is_of_a_harmless_owner or _HARMLESS_CALL.fullmatch(_last_name(call.func)))


def _orders(test: ast.expr) -> bool:
    """It compares values, and not only the length of a list of them."""
    return _has(test, (ast.Lt, ast.LtE, ast.Gt, ast.GtE)) and not _A_SHAPE.search(ast.unparse(test))


def _ends(body: Sequence[ast.stmt]) -> bool:
    return any(
        isinstance(each, ast.Break | ast.Raise)
        or re.match(r"[\w.]*(exit|quit)\(", ast.unparse(each))
        for each in body
    )


def _keeps_the_best(body: Sequence[ast.stmt], test: ast.expr) -> bool:
    """As `if loss < best: best = loss` does."""
    compared = _names(test)
    return _orders(test) and any(
        _targets(each) & compared and _names(each.value) & compared - _targets(each)
        for each in body
        if isinstance(each, ast.Assign)
    )


def _likely_outcome(test: ast.expr) -> set[bool]:
    """Of a comparison with a constant, for a made-up value, which is about 1."""
    match test:
        case ast.Compare(ops=[sign], comparators=[ast.Constant(value=int() | float() as limit)]):
            return {(limit >= 1) == isinstance(sign, ast.Lt | ast.LtE)}
    return set()


def _sizes_in(statement: ast.stmt) -> Iterator[ast.expr]:
    for node in (node for each in _own_expressions(statement) for node in ast.walk(each)):
        if isinstance(node, ast.Call) and _TAKES_A_SIZE.fullmatch(_last_name(node.func)):
            given = node.args[:1] if _last_name(node.func).endswith("full") else node.args
        elif isinstance(node, ast.Slice):
            given = list(filter(None, (node.lower, node.upper)))
        else:
            continue
        yield from (size for size in given if not _A_SHAPE.search(ast.unparse(size)))
