"""The rules by which backends name their files, and finding the one that a dump follows."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import combinations, product
from typing import NamedTuple
from urllib.parse import unquote

from tracediff.core.graph import PLAIN_PREFIX
from tracediff.sources.dumps.naming.targets import Subject, Targets


class NameEdit(NamedTuple):
    """One change to names, and the words for it. It acts on many names at once, one a line."""

    words: str
    apply: Callable[[str], str]


Steps = tuple[NameEdit, NameEdit, NameEdit]

_SAMPLED_NAMES = 300
_HITS_BY_CHANCE = 40


def _substitute(words: str, pattern: str, replacement: str) -> NameEdit:
    return NameEdit(words, lambda lines: re.sub(pattern, replacement, lines, flags=re.M | re.A))


def _replace(characters: Sequence[str], replacement: str) -> NameEdit:
    table = str.maketrans(dict.fromkeys(characters, replacement))
    words = " ".join(f"`{character}`" for character in characters)
    return NameEdit(f"{words} as `{replacement}`", lambda lines: lines.translate(table))


def _percent_decoded(lines: str) -> str:
    # `unquote` takes a step in Python for each escape, and nearly all of them are slashes.
    return unquote(lines.replace("%0A", "\0").replace("%2F", "/"))


_KEEP = NameEdit("", lambda lines: lines)

# Steps from a tensor's or node's name to a file's. Within a list, the earlier wins a tie.
_STARTS = (_KEEP, _substitute("no leading `/`", "^/+", ""))
_SPELLINGS = (
    _KEEP,
    *(_replace(some, "_") for count in (1, 2, 3) for some in combinations("/.:", count)),
    _substitute("all but letters and digits as `_`", r"[^\w\n]", "_"),
    _substitute("all but letters, digits, `.` and `-` as `_`", r"[^\w\n.-]", "_"),
    _substitute("all but letters, digits and `-` as `_`", r"[^\w\n-]", "_"),
    _substitute("what Windows forbids as `_`", r'[/\\:*?"<>|]', "_"),
    *(_replace("/", replacement) for replacement in ("-", ".", "__")),
)
_ENDS = (
    _KEEP,
    _substitute("cut at the last dot", r"(?<=[^/\n])\.[^./\n]*$", ""),
    _substitute("`_` before a leading digit", r"^(?=\d)", "_"),
)
# Steps from a file's name back towards a tensor's.
_READINGS = (
    _KEEP,
    NameEdit("percent-encoded", _percent_decoded),
    _substitute("an index in front", r"^\d+[-_. ]", ""),
    _substitute("an index in front", r"^\d+__", ""),
    _substitute("`_native` behind", r"_native$", ""),
)


_SUBJECTS = (
    Subject(),
    Subject(is_plain=True),
    Subject(by_node=True),
    *(Subject(True, separator, first_is_numbered=False) for separator in ":_.-"),
    *(Subject(by_node, separator) for by_node in (False, True) for separator in "_:.-"),
)


class NamingRule(NamedTuple):
    subject: Subject = Subject()
    steps: tuple[NameEdit, ...] = ()
    reading: NameEdit = _KEEP

    @property
    def words(self) -> str:
        steps = (step.words for step in (*self.steps, self.reading) if step.words)
        return ", ".join((self.subject.words, *steps))

    def keys_of_tensors(self, names: Sequence[str]) -> list[str]:
        lines = _lines(names)
        for step in self.steps:
            lines = step.apply(lines)
        return lines.split("\n") if names else []

    def keys_of_entries(self, names: Sequence[str]) -> list[str]:
        keys = _normalised(self.reading.apply(_lines(names))).split("\n")
        # A name can decode to a line break.
        return keys if len(keys) == len(names) else list(names)


def find_rule(entry_names: Sequence[str], targets: Targets, *, lossy: bool) -> NamingRule:
    """The rule under which the most entries pair.

    With `lossy` names, of two rules that pair equally many, the one that puts more tensors on
    them wins: `input.npy` beside tensors `input` and `input.4` may hold either.
    """
    readings: dict[frozenset[str], NameEdit] = {}
    for reading in _READINGS:
        readings.setdefault(
            frozenset(NamingRule(reading=reading).keys_of_entries(entry_names)), reading
        )
    entries = len(set(entry_names))
    best = _Candidate(NamingRule(), 0, 0)
    for subject in _SUBJECTS:
        if subject.is_plain and not any(PLAIN_PREFIX in name for name in entry_names):
            continue
        if subject.separator and not _any_numbered(entry_names, subject.separator):
            continue
        winner = _Candidate(NamingRule(), 0, 0)
        for candidate in _candidates(subject, readings, targets, best.entries):
            if candidate.score(lossy) > winner.score(lossy):
                winner = candidate
            if winner.entries == entries and (not lossy or entries >= len(targets.made) > 0):
                break
        if winner.entries > best.entries:
            best = winner
        # Once every tensor has an entry, the remaining entries are unrelated files.
        if best.entries >= entries or best.is_complete(targets):
            break
    return best.rule


class _Candidate(NamedTuple):
    rule: NamingRule
    # How many of each the rule pairs.
    entries: int
    tensors: int

    def score(self, lossy: bool) -> tuple[int, int]:
        return self.entries, self.tensors if lossy else 0

    def is_complete(self, targets: Targets) -> bool:
        return min(self.entries, self.tensors) >= len(targets.made) + len(targets.inputs)


def _candidates(
    subject: Subject, readings: dict[frozenset[str], NameEdit], targets: Targets, to_beat: int
) -> Iterator[_Candidate]:
    named = targets.names(subject)
    names = [name for name, _ in named]
    names += [f"{name}.0" for name, tensor in named if tensor in targets.sequences]
    # Most dumps hold no weights, so a weight whose name fits a file is no evidence for a rule.
    weights = len(targets.weights)
    for steps, keys in _spellings(names, _promising(names, readings, to_beat)):
        for entry_keys, reading in readings.items():
            if found := entry_keys.intersection(keys):
                tensors = sum(map(found.__contains__, keys[weights:]))
                yield _Candidate(NamingRule(subject, steps, reading), len(found), tensors)


def _promising(names: list[str], readings: Iterable[frozenset[str]], to_beat: int) -> list[Steps]:
    """In a large model, a sample of the names rules out the spellings that are far behind."""
    every = list(product(_STARTS, _SPELLINGS, _ENDS))
    if len(names) < 4 * _SAMPLED_NAMES:
        return every
    import random

    sample = random.Random(0).sample(names, _SAMPLED_NAMES)
    hits = {}
    for steps in every:
        keys = NamingRule(steps=steps).keys_of_tensors(sample)
        hits[steps] = max(len(entry_keys.intersection(keys)) for entry_keys in readings)
    most = max(*hits.values(), to_beat * _SAMPLED_NAMES // len(names))
    return [steps for steps in every if 2 * hits[steps] + _HITS_BY_CHANCE >= most]


def _spellings(names: Sequence[str], choices: Sequence[Steps]) -> Iterator[tuple[Steps, list[str]]]:
    """Each distinct way to spell the names."""
    whole = _lines(names)
    # Choices that follow each other share their first steps.
    apply = lru_cache(8)(lambda step, lines: step.apply(lines))
    seen: set[int] = set()
    for start, spelling, end in choices:
        lines = apply(end, apply(spelling, apply(start, whole)))
        if hash(lines) not in seen:
            seen.add(hash(lines))
            yield (start, spelling, end), lines.split("\n")


def _any_numbered(names: Sequence[str], separator: str) -> bool:
    # A spelling may turn any separator into `_`, which is tried separately.
    return re.search(rf"{re.escape(separator)}\d+$", _lines(names), re.M) is not None


def _lines(names: Sequence[str]) -> str:
    if "\n" in "".join(names):
        names = [name.replace("\n", "\0") for name in names]
    return _normalised("\n".join(names))


def _normalised(text: str) -> str:
    """macOS stores an accented letter as the letter and its accent."""
    return unicodedata.normalize("NFC", text)
