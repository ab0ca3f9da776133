"""Loosen each constant of the verdict tenfold, and list those that no quick test notices.

    python -m benchmarks.constants [NAME...] [--tests FILE...]

NAME is any part of a constant's name, such as `signs.` or `Softmax`. The status is 1 if a constant
survives, and 2 if the tables below do not name exactly the constants that there are.
"""

from __future__ import annotations

import argparse
import ast
import importlib
import inspect
import os
import pkgutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from multiprocessing import get_context
from multiprocessing.connection import Connection
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import pytest

import tracediff.verdict
from tracediff.verdict import rules

UP, DOWN = 10, 1 / 10
# The way that lets more pass, blames less, or offers a shortcut more readily.
LOOSER = {
    UP: """
        baseline._GROWTH
        bounds._LIKELY_SHARE bounds._NARROW_BIAS bounds._NARROW_DEVIATION bounds._NARROW_PEAK
        bounds._MOST_BELIEVED bounds._MOST_BELIEVED_EPS
        conclusions._UNRELATED_ERRORS.1
        fusions._LONGEST_FUSED_CHAIN fusions._MOST_IN_A_PATTERN
        judge._FEWEST_FOR_A_RULE judge._MOST_FLIPPED
        judge._ONE_ROUNDING
        lineage._DRIFT_LEVEL lineage._DRIFT_LEVEL_NARROW lineage._FAINT_PEAK
        lineage._FAINT_PEAK_NARROW lineage._HIGHEST_CLEARED_PEAK lineage._LEVEL_ADDED
        lineage._LEVEL_GROWTH lineage._MOST_ALLOWANCES lineage._PEAK_GROWTH
        magnitudes._ARGUMENT_SHARE magnitudes._FLOOR_REACH magnitudes._LEAST_GATE
        masks.SMALLEST_MASK masks._GAP_TO_SCORES masks._MASK_ROUNDING
        noise._ACCURACY_LEVELS.* noise._LEAST_WHOLE
        plain_loops._MOST_LOST
        randomness._MOST_DEVIATIONS
        recognition._LARGEST_ERROR recognition._LARGEST_LEGIBLE_REGION
        recognition._LEFT_BY_A_PART recognition._LEFT_BY_A_REPLAY
        recorded._PILED_UP recorded._PILED_UP_NARROW
        residual._CHANCE residual._MOST_OF_A_SLICE
        rules.*.limit rules.*.nudge rules.*.per_root_term
        scan._OUTLIER
        shortcuts._FITTED shortcuts._FITTED_FUNCTIONS.* shortcuts._FP16_DEVIATION
        shortcuts._GPU_ARCSINE shortcuts._GPU_ARCTANGENT shortcuts._GPU_FUNCTIONS.*
        shortcuts._GPU_LOG shortcuts._GPU_SINE shortcuts._GPU_TANH shortcuts._LONGEST_TILE
        shortcuts._MOST_APPROXIMATION shortcuts._NARROW_WINOGRAD_DEVIATION
        shortcuts._STRASSEN_DEVIATION shortcuts._SUM_PEAK shortcuts._TEXTBOOK_WINOGRAD
        shortcuts._TRANSFORM_CHANNELS shortcuts._WINOGRAD_DEVIATION shortcuts._WINOGRAD_PEAK
        signs._LEFT_BY_NEIGHBOURS signs._SLICE_CONTRAST signs._TILES signs._WIDEST_IN_A_PLACE
        spread._DEVIATION_SHARE spread._POOLED_SPREAD spread._UNSEEN_SPREAD
        ties._OVERLAP_ROUNDING
        walk._USUAL_DRIFT
    """,
    DOWN: """
        conclusions._UNRELATED_ERRORS.0
        judge._LOUD judge._SWAMPED
        lineage._POISON
        masks.SMALLEST_STAND_IN masks._SHALLOWEST_DEEP_MASK
        noise._MOST_SIZES
        recognition._FAINTEST recognition._FEWEST_LOW
        right_answers._LEAST_ABOVE_DENORMALS
        signs.FEWEST signs._FEWEST_IN_A_PLACE signs._LEAK_CONTRAST signs._LEAST_SHARE
        signs._LEFT_BY_A_FACTOR signs._NEIGHBOURHOOD signs._NEIGHBOURHOOD_SHARE
        signs._TILE_CONTRAST signs._USUAL_SHARE
        spread._NEAR_POLES
    """,
}
# Constants that are no tolerance, by the reason.
SIZES = {
    "elements worked on at a time": "residual._BLOCK scan._BLOCK",
    "how far the scan runs ahead of the walk": """
        look_ahead._SMALLEST look_ahead._MOST_TENSORS_AHEAD look_ahead._MOST_ELEMENTS_AHEAD
    """,
    "the size of a sample": """
        backend._VOTERS noise._PERIOD recognition._SURVEYED residual._SAMPLE scan._SAMPLE
        signs._SAMPLE spread._MOST_PAIRS spread._SAMPLE
    """,
    "a memory budget": """
        backend._LARGEST_READ_AGAIN baseline._MOST_BYTES blame._EVIDENCE_BYTES
        noise._KEPT_AMPLITUDE_BYTES
    """,
    "a code that ONNX defines": "noise._INT8_LEVEL rules._FLOAT_TYPES.*",
    "ends the sample of perturbed replays early": """
        judge._FEWEST_PAIRS judge._HOPELESS judge._HOPELESS_AT_ONCE
    """,
    "limits a search whose every find is then proved": """
        overwriting._ALIKE overwriting._MOST_WRITERS
    """,
}

_TESTS = Path(__file__).parent.parent / "tests" / "verdict"
_KILLERS = "constants/killers"


class Constant(NamedTuple):
    name: str
    # Multiplies it, for the rest of the process.
    scale: Callable[[float], None]


def constants() -> Iterator[Constant]:
    found = pkgutil.walk_packages(tracediff.verdict.__path__, "tracediff.verdict.")
    for name in ("tracediff.core.masks", "tracediff.core.scan", *(each.name for each in found)):
        yield from _of_module(importlib.import_module(name))
    yield from _of_rules()


def _of_module(module: ModuleType) -> Iterator[Constant]:
    """Numbers and ranges, the numbers in tuples and dictionaries, and the function errors."""
    for name in (name for statement in _statements(module) for name in _targets(statement)):
        value, label = getattr(module, name), f"{module.__name__.rpartition('.')[2]}.{name}"
        if _is_number(value) or isinstance(value, range):
            yield Constant(label, partial(_scale_global, module, name, None))
        elif isinstance(value, tuple | list | dict):
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                if _is_number(item) or (callable(item) and name.endswith("_FUNCTIONS")):
                    yield Constant(f"{label}.{key}", partial(_scale_global, module, name, key))


def _of_rules() -> Iterator[Constant]:
    """Each family by itself, under its first operator's name, though several share a number."""
    families = [(rule, ops.split()) for rule, ops in rules._FAMILIES]
    for rule, ops in [*families, (rules._GENERAL, [])]:
        for field in ("limit", "per_root_term", "nudge"):
            if getattr(rule, field) and (rule.terms or field != "per_root_term"):
                name = f"rules.{ops[0] if ops else 'general'}.{field}"
                yield Constant(name, partial(_scale_rule, rule, ops, field))


def _statements(module: ModuleType, kind: Any = ast.Assign | ast.AnnAssign) -> list[Any]:
    body = ast.parse(inspect.getsource(module)).body
    return [statement for statement in body if isinstance(statement, kind)]


def _targets(statement: ast.Assign | ast.AnnAssign) -> list[str]:
    targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
    return [name for target in targets for name in _names(target, ast.Store)]


def _names(code: ast.AST, use: type[ast.expr_context]) -> list[str]:
    names = (each for each in ast.walk(code) if isinstance(each, ast.Name))
    return [name.id for name in names if isinstance(name.ctx, use)]


def _is_number(value: object) -> bool:
    """Zero and infinity have no tenfold."""
    return isinstance(value, int | float) and not isinstance(value, bool) and value * UP != value


def _scaled(value: Any, factor: float) -> Any:
    if isinstance(value, range):
        return range(value.start, round(value.stop * factor))
    if callable(value):
        return lambda *arguments: value(*arguments) * factor
    return value * factor


def _scale_global(module: ModuleType, name: str, key: Any, factor: float) -> None:
    value = getattr(module, name)
    if key is None:
        _rebind(module, name, _scaled(value, factor))
    elif isinstance(value, tuple):
        _rebind(module, name, (*value[:key], _scaled(value[key], factor), *value[key + 1 :]))
    else:
        value[key] = _scaled(value[key], factor)


def _rebind(module: ModuleType, name: str, new: Any) -> None:
    """Also where the name was imported, and in what the module worked out from it."""
    old = getattr(module, name)
    importers = (each for key, each in sys.modules.items() if key.startswith("tracediff."))
    for importer in importers:
        if importer is module or (vars(importer).get(name) is old and not name.startswith("_")):
            setattr(importer, name, new)
    for statement in _statements(module):
        if name in _names(statement, ast.Load):
            scope = dict(vars(module))
            exec(ast.unparse(statement), scope)
            for target in _targets(statement):
                _rebind(module, target, scope[target])
    for function in _statements(module, ast.FunctionDef):
        if name in _names(function.args, ast.Load):  # A default is bound where it is defined.
            exec(ast.unparse(function), vars(module))


def _scale_rule(rule: rules.Rule, ops: list[str], field: str, factor: float) -> None:
    looser = replace(rule, **{field: getattr(rule, field) * factor})
    rules._RULES.update(dict.fromkeys(ops, looser))
    if not ops:
        rules._GENERAL = looser


def _look_up(table: dict[Any, str], name: str) -> Any:
    keys = (key for key, names in table.items() if any(fnmatchcase(name, n) for n in names.split()))
    return next(keys, None)


def table_errors(names: list[str]) -> list[str]:
    patterns = " ".join([*LOOSER.values(), *SIZES.values()]).split()
    unknown = [name for name in names if not any(fnmatchcase(name, each) for each in patterns)]
    gone = [each for each in patterns if not any(fnmatchcase(name, each) for name in names)]
    return [
        *(f"{name} has no direction. Add it to LOOSER, or to SIZES." for name in unknown),
        *(f"{name} is no constant any more. Take it out of its table." for name in gone),
    ]


class Loosening:
    """A pytest plug-in that collects once, and forks for each constant."""

    def __init__(self, chosen: list[Constant]) -> None:
        self.chosen = chosen
        # Filled for each constant that was tried. None is a survivor's.
        self.killers: dict[str, str | None] = {}
        self._has_failed = False

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._has_failed |= report.failed

    def pytest_internalerror(self, excrepr: object) -> None:
        print(excrepr, file=sys.stderr)

    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        if session.testsfailed or not session.items:
            print("The tests could not be collected. Run pytest to see why.", file=sys.stderr)
            return True
        tests = {test.nodeid: test for test in session.items}
        earlier = session.config.cache.get(_KILLERS, {})
        # What a comparison loads on first use is then loaded once, and not in every fork.
        self._first_failure([tests[max(tests, key=partial(_promise, "", None))]])
        for name, scale in self.chosen:
            order = sorted(tests, key=partial(_promise, name, earlier.get(name)), reverse=True)
            loosen = partial(scale, _look_up(LOOSER, name))
            killer = self._in_a_fork([tests[test] for test in order], loosen)
            is_new = killer and killer not in self.killers.values()
            if is_new and self._in_a_fork([tests[killer]], lambda: None):
                print(f"{killer} fails with nothing loosened. Mend it first.", file=sys.stderr)
                break
            self.killers[name] = killer
            print(f"{name:46} {killer.rpartition('/')[2] if killer else 'SURVIVES'}", flush=True)
            earlier[name] = killer or earlier.get(name)
            session.config.cache.set(_KILLERS, earlier)
        return True

    def _in_a_fork(self, tests: list[pytest.Item], prepare: Callable[[], None]) -> str | None:
        def work(answer: Connection) -> None:
            sys.addaudithook(_skip_other_processes)
            prepare()
            answer.send(self._first_failure(tests))

        context = get_context("fork")
        reader, writer = context.Pipe(duplex=False)
        process = context.Process(target=work, args=(writer,))
        process.start()
        writer.close()
        killer = reader.recv()
        process.join()
        return killer

    def _first_failure(self, tests: list[pytest.Item]) -> str | None:
        for test, following in zip(tests, [*tests[1:], None], strict=True):
            self._has_failed = False
            test.ihook.pytest_runtest_protocol(item=test, nextitem=following)
            if self._has_failed:
                return test.nodeid
        return None


def _promise(name: str, last_killer: str | None, test: str) -> tuple[bool, ...]:
    """The last killer comes first, then tests of the constant's operator, then the quickest."""
    is_of_operator = any(part[:1].isupper() and part in test for part in name.split("."))
    return test == last_killer, "edges" in test, is_of_operator


def _skip_other_processes(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "subprocess.Popen":
        pytest.skip("another process would not have the loosened constant")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="*", metavar="NAME")
    parser.add_argument("--tests", nargs="+", default=[os.fspath(_TESTS)], metavar="FILE")
    arguments = parser.parse_args()
    found = list(constants())
    errors = table_errors([constant.name for constant in found])
    errors += [
        f"no constant has {part!r} in its name."
        for part in arguments.names
        if not any(part in constant.name for constant in found)
    ]
    if errors:
        print("\n".join(errors), file=sys.stderr)
        return 2
    chosen = [each for each in found if any(part in each.name for part in arguments.names or [""])]
    sizes = {each.name: reason for each in chosen if (reason := _look_up(SIZES, each.name))}
    for name, reason in sizes.items():
        print(f"{name:46} not loosened: {reason}", flush=True)
    loosening = Loosening([each for each in chosen if each.name not in sizes])
    options = ["-p", "no:terminal", "-s", "-o", "addopts=", "--assert=plain"]
    options += ["-o", "tmp_path_retention_policy=failed", f"--ignore={_TESTS / 'test_accuracy.py'}"]
    with tempfile.TemporaryDirectory() as scratch:
        pytest.main([*arguments.tests, *options, f"--basetemp={scratch}"], [loosening])
    if len(loosening.killers) < len(loosening.chosen):
        return 2
    survivors = [name for name, killer in loosening.killers.items() if killer is None]
    print(
        f"{len(chosen)} constants: {len(loosening.killers) - len(survivors)} killed, "
        f"{len(sizes)} only sizes, {len(survivors)} survive. {' '.join(survivors)}".rstrip()
    )
    return int(bool(survivors))


if __name__ == "__main__":
    sys.exit(main())
