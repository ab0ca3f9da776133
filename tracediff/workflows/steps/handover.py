"""Whether a backend that generates by itself fed each step the right inputs.

Those are the last step's caches, its best token, and the next positions and mask.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import partial

import numpy as np

from tracediff.core.dtypes import Array, Value, computable, describe, is_floats, is_integer
from tracediff.core.forms import form_difference
from tracediff.core.graph import Node, TensorInfo
from tracediff.core.precision import EXACT, FLOAT32, NAMED, TF32, precision_of
from tracediff.core.report import HANDOVER, Evidence, Mismatch, TensorResult, Verdict
from tracediff.core.scan import scan, typical_size
from tracediff.core.source import FULL_RESOLUTION, Resolution, Source, Unjudgeable
from tracediff.models.feeds.generation import last_scores
from tracediff.trace.reader import Trace
from tracediff.verdict.allowance import Allowance
from tracediff.verdict.options import Options
from tracediff.verdict.recorded import piled_up
from tracediff.verdict.residual import Residual
from tracediff.workflows.steps.course import CannotFollow, Course, are_equal, cast_like
from tracediff.workflows.steps.slips import Slack, find_slip, growing_axis, where_it_differs

# In a narrow type, two of the backend's own scores count as tied within this many eps.
_TIED_NARROW = 2
# A cache's new positions are taken for right if they are this near, in relative L2.
_NEAR = 0.02
_MOST_TIED_TOKENS = 4
_MOST_SHOWN = 8


class Handover:
    """The backend's inputs to one step, and the causes among them.

    An input is right if it follows from the backend's own last step, or if it is the trace's, as
    when the backend was run on exported inputs. One that is not dumped is assumed to have its `due`
    value.
    """

    def __init__(
        self, course: Course, due: Mapping[str, Value], source: Source, options: Options
    ) -> None:
        self._course, self._due, self._source = course, due, source
        self._generation, self._recorded = course.generation, course.recorded
        stated = NAMED[options.precision] if options.precision else EXACT
        self._computed_in, self._stated = stated, EXACT if stated is TF32 else stated
        self.feeds = dict(due)
        # The causes, each followed by the inputs that are wrong in the same way.
        self.results: list[TensorResult] = []
        self.problems: list[str] = []
        # The inputs that were not dumped.
        self.assumed: list[str] = []
        # Whether any input differs from what the reference would have on the same tokens.
        self.has_wrong_state = False
        self._first_of_kind: dict[object, TensorResult] = {}
        self._is_readable = True
        for name in filter(course.is_derived, due):
            if (held := self._read(name)) is None:
                self.assumed.append(name)
            else:
                self._check(name, held)

    def check_caches_in_outputs(self, run: Trace) -> None:
        """Check each cache that was not dumped by the output that extends it.

        That output starts with the cache as it was fed. It counts only if its new positions are
        right, since otherwise its own node may be at fault.
        """
        count, caches = len(self.results), list(self._shown_caches(run))
        # Attention cannot run on caches of several lengths, so then the output is what is wrong.
        is_one_length = len({shown.size / max(run[name].size, 1) for name, shown, _ in caches}) < 2
        for name, shown, is_rest_right in caches:
            output = self._generation.carried[name]
            is_due = self._slack(name, shown, output).same(self._due[name], shown)
            is_possible = is_one_length or shown.shape == run[name].shape
            if is_due or (is_possible and (is_rest_right or len(self.results) > count)):
                self.assumed.remove(name)
                self._check(name, shown, output)

    def _shown_caches(self, run: Trace) -> Iterator[tuple[str, Array, bool]]:
        """Each undumped cache, the start of its output, and whether the rest of that is right."""
        for name in filter(self._generation.carried.__contains__, self.assumed):
            output = self._generation.carried[name]
            axis = growing_axis(run[name], run[output])
            held = None if axis is None else self._read(output)
            if axis is None or not isinstance(held, np.ndarray) or held.ndim != run[output].ndim:
                continue
            old, new = np.split(run[output], [run[name].shape[axis]], axis)
            shown, added = np.split(held, [max(held.shape[axis] - new.shape[axis], 0)], axis)
            if not form_difference(new, added) and _is_near(old, run[name]):
                yield name, shown, _is_near(new, added)

    def other_guesses(self) -> Iterator[dict[str, Value]]:
        """What else the undumped inputs may rightly be: the trace's, or a tied token."""
        if self._recorded is not None:
            recorded = {name: self._recorded[name] for name in self.assumed}
            if not are_equal(recorded, self.feeds):
                yield recorded
        name, logits = self._generation.tokens, self._generation.logits
        if name and logits and name in self.assumed:
            due = self._due[name]
            rows = last_scores(self._course.outputs[logits])[-due.size :]
            is_tied = rows.max(1, keepdims=True) - rows <= self._tie(logits, rows)
            is_tied[np.arange(due.size), due.ravel()] = False
            for row, token in np.argwhere(is_tied)[:_MOST_TIED_TOKENS]:
                tied = due.copy()
                tied.flat[row] = token
                yield {name: tied}

    def check_can_be_run(self) -> None:
        if not self._is_readable:
            raise CannotFollow("an input has a form that the model does not take")

    def _read(self, name: str) -> Value:
        try:
            return self._source.get(name)
        except Unjudgeable:  # The step's own report tells of that.
            return None

    def _check(self, name: str, held: Value, shown_in: str | None = None) -> None:
        """Check one input. `shown_in` is the output that `held` was taken from, if it was."""
        right, slack = self._due[name], self._slack(name, held, shown_in or name)
        is_right = slack.same(right, held)
        if not is_right and self._recorded is not None and slack.same(self._recorded[name], held):
            right, is_right = self._recorded[name], True
        if isinstance(right, np.ndarray) and not _has_form_of(right, held):
            self._is_readable = False
            self._blame(name, held, f"{name} is {describe(held)}, not {describe(right)}", name)
            return
        is_coarse = is_right and self._source.resolution(shown_in or name)
        self.feeds[name] = right if is_coarse else cast_like(held, right)
        if is_right:
            return
        if name == self._generation.tokens:
            self._check_tokens(name, held)
        elif name in self._generation.counters:
            text = (
                f"{name} is {_shown(held)}, but after {self._last}'s it should be {_shown(right)}"
            )
            self._blame(name, held, text, name)
        else:
            self._check_state(name, held, slack, shown_in)

    @property
    def _last(self) -> str:
        return f"step {self._course.number - 1}"

    def _slack(self, name: str, held: Value, stored_as: str) -> Slack:
        """How far an input may be from its due value, given its types and stored digits."""
        right, course = self._due[name], self._course
        if not is_floats(right) or not is_floats(held):
            return Slack()
        output, own = course.origin_of(name), precision_of(course.feeds[name].dtype)
        held_in = max(precision_of(right.dtype), precision_of(held.dtype), self._stated)
        if output and output not in course.seen:  # Only the reference's value of it is known.
            held_in = max(held_in, own, self._computed_in)
            share = piled_up(held_in)
            slack = Slack(share, share * typical_size(computable(right)))
        else:
            slack = Slack(held_in.eps, held_in.tiny) if held_in.eps > own.eps else Slack()
        stored = self._source.resolution(stored_as), course.seen.get(output or "", FULL_RESOLUTION)
        return Slack(
            slack.relative + sum(each.relative for each in stored),
            slack.absolute + sum(float(np.max(each.absolute)) for each in stored),
        )

    def _check_state(self, name: str, held: Value, slack: Slack, shown_in: str | None) -> None:
        course, right = self._course, self._due[name]
        output = course.origin_of(name)
        subject = f"{name}, as {shown_in} shows it," if shown_in else name
        text = f"{subject} is not {self._last}'s {output or name}"
        if not isinstance(right, np.ndarray):
            self._blame(name, held, text, name)
            return
        others = {f"it is still what {self._last} read": course.feeds[name]} if output else {}
        others |= {f"it is {self._last}'s {other}": course.outputs[other] for other in course.seen}
        axis = growing_axis(course.feeds[name], right)
        slip = find_slip(right, held, slack, axis, others)
        if not slip and output and output not in course.seen:
            self.has_wrong_state = True
            self.problems.append(
                f"{name} is not the reference's, and {self._last}'s {output} is missing, so it "
                "cannot be told which is wrong. Dump both."
            )
            return
        how = slip or where_it_differs(right, held, slack, axis)
        kind = "another tensor" if slip in others else slip
        self._blame(name, held, f"{text}; {how}", kind, slack, is_reproduced=bool(slip))

    def _check_tokens(self, name: str, held: Array) -> None:
        course, right, logits = self._course, self._due[name], self._generation.logits or ""
        text = (
            f"{name} is {_shown(held)}, but the best of {self._last}'s {logits} is {_shown(right)}"
        )
        scores = course.outputs[logits]
        rows = last_scores(scores)[-right.size :]
        if held.shape != right.shape or not np.all((held >= 0) & (held < rows.shape[-1])):
            self._blame(name, held, text, name)
            return
        taken = np.take_along_axis(rows, held.reshape(-1, 1).astype(np.int64), 1)
        if np.all(rows.max(1, keepdims=True) - taken <= self._tie(logits, rows)):
            return
        best = computable(scores).argmax(-1).reshape(right.size, -1)
        if (places := np.flatnonzero((best == held.reshape(-1, 1)).all(0))).size:
            how = f"it is the best at position {places[-1]}, and not at the last"
        elif np.array_equal(course.feeds[name][..., -1:], held):
            how = f"it is still what {self._last} read"
        else:
            rank = (rows > taken).sum(1).max() + 1
            how = f"it is number {rank:,} by score. If the backend samples, have it take the best"
        self._blame(name, held, f"{text}; {how}", name)

    def _tie(self, logits: str, rows: Array) -> Array:
        """For each row, by how much the best score may lead another that counts as tied with it."""
        course = self._course
        held_in = max(precision_of(course.outputs[logits].dtype), self._computed_in, FLOAT32)
        is_own_and_narrow = held_in.is_narrow and logits in course.seen
        rounding = held_in.eps * _TIED_NARROW if is_own_and_narrow else piled_up(held_in)
        size = np.abs(rows.max(1, keepdims=True)) + typical_size(rows)
        stored = course.seen.get(logits, FULL_RESOLUTION)
        share = rounding + 2 * stored.relative
        return share * size + 2 * np.max(stored.absolute)

    def _blame(
        self,
        name: str,
        held: Value,
        text: str,
        kind: object,
        slack: Slack | None = None,
        is_reproduced: bool = False,
    ) -> None:
        """Report a wrong input. Those of one `kind` are one cause.

        A mistake in the backend's loop usually shows in every layer's cache.
        """
        right, self.has_wrong_state = self._due[name], True
        node = Node(name, HANDOVER, "", (), (name,), {}, -1)
        dtype = getattr(self._course.feeds[name], "dtype", "sequence")
        info = TensorInfo(str(dtype), getattr(right, "shape", ()))
        result = TensorResult(name, node, info, Verdict.CAUSE)
        self.results.append(result)
        if (first := self._first_of_kind.setdefault(kind, result)) is not result:
            result.verdict, result.origin = Verdict.INHERITED, first.name
            return
        result.explanation = f"step {self._course.number}: {text}"
        result.is_reproduced = is_reproduced
        if (form := form_difference(right, held)) or not isinstance(right, np.ndarray):
            result.mismatch = Mismatch(1, 1, form=form or "another value")
            return
        relative, absolute = slack or Slack()
        held, stored = cast_like(held, right), Resolution(relative, absolute)
        with np.errstate(all="ignore"):
            residual = Residual(right, held, partial(Allowance.of_resolution, stored, right))
        result.mismatch, result.difference = residual.mismatch(), scan(right, held).difference
        result.local_error = result.difference.relative
        result.evidence = Evidence(residual.expected, residual.actual, residual.wrong)


def _has_form_of(right: Array, held: Value) -> bool:
    """Whether the model could run on it. Its sizes may still be wrong."""
    if not isinstance(held, np.ndarray) or held.ndim != right.ndim:
        return False
    if is_floats(right):
        return is_floats(held)
    return bool(held.size or not right.size) and (
        is_integer(held.dtype) or held.dtype == right.dtype
    )


def _is_near(right: Array, held: Array) -> bool:
    return right.shape == held.shape and scan(right, cast_like(held, right)).relative <= _NEAR


def _shown(value: Array) -> str:
    if value.size > _MOST_SHOWN:
        last = ", ".join(map(str, value.ravel()[-3:].tolist()))
        return f"{describe(value)} (..., {last})"
    return str(value.squeeze().tolist())
