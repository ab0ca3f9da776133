"""Who is at fault for a wrong tensor. Blame needs proof, and one fault is one cause."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from tracediff.core.errors import OperatorError
from tracediff.core.graph import Node
from tracediff.core.report import Evidence, Mismatch, Report, ShortcutFinding, TensorResult, Verdict
from tracediff.core.source import Source, Unjudgeable
from tracediff.verdict.case import Case, Explain, Explanation, Judgement, Question
from tracediff.verdict.options import Options
from tracediff.verdict.rules import ARITHMETIC, READ_NO_VALUES

if TYPE_CHECKING:
    from tracediff.verdict.overwriting import Overwrite
    from tracediff.verdict.recognition import Offer, Recogniser
    from tracediff.verdict.replay import Replay

# The report keeps the tensors of its causes until they take this much memory.
_EVIDENCE_BYTES = 256 << 20
_LATE_NOTE = (
    "Some tensors were dumped after a node had written its result over them in place. "
    "They count as missing."
)
_ONE_FUNCTION = Explanation(
    "these nodes are computed as one function of their input, and not exactly", False
)


class Blame:
    """Gives each wrong tensor its verdict, in execution order."""

    def __init__(
        self,
        report: Report,
        source: Source,
        options: Options,
        replay: Callable[[], Replay],
        explain: Explain | None,
    ) -> None:
        self._report, self._source, self._options = report, source, options
        self._replay, self._explain = replay, explain or (lambda case: None)
        # Every tensor that was wrong for its inputs, whoever is at fault.
        self.wrong: set[str] = set()
        # Whether a cause other than a shortcut fails the run, so that `terminate` may stop.
        self.has_new_fault = False
        self._evidence_room = _EVIDENCE_BYTES
        self._shortcuts: dict[Offer, ShortcutFinding] = {}
        self._first_cause_of_node: dict[int, str] = {}
        # Undumped tensors that a cause was computed from, each with that cause's name.
        self._suspects: dict[str, str] = {}
        # Undumped tensors that a right tensor was computed from, and so are no suspects.
        self._vouched: set[str] = set()
        # Names not yet added to `_vouched`. That waits, since a run with no cause never needs it.
        self._read_by_right_nodes: list[str] = []
        # Graph outputs that were written over, by the tensor that took their place.
        self._lost_outputs: dict[str, Overwrite] = {}

    def settle(self, result: TensorResult, question: Question, judgement: Judgement) -> str | None:
        """Set the verdict of a tensor that is wrong for its inputs.

        It becomes a new cause only if nothing else accounts for it: another output of its node, a
        shortcut found earlier, an undumped node that is already blamed, or a buffer that was
        written over.

        Returns the name of the cause that its difference goes back to. That is None if the dump
        turns out to hold another tensor under this name.
        """
        self.wrong.add(result.name)
        case = judgement.case
        if case is None:
            return self._blame(result, judgement, None)
        if first := self._first_cause_of_node.get(question.index):
            return _inherit(result, first)
        seeks_shortcuts = not self._options.tolerance and not self._source.types_are_declared
        if seeks_shortcuts and (offer := self._recogniser.known(question, judgement)):
            return _inherit(result, self._add_to_shortcut(offer, result))
        if first := self._shared_fault(case):
            result.verdict, result.origin = Verdict.UNCHECKED, first
            result.reason = f"it is computed from undumped nodes that are blamed with {first}"
            return first
        if case.residual is not None and not self._source.types_are_declared:
            from tracediff.verdict.overwriting import dumped_too_late, read_overwritten

            replay, actual = case.replay, case.actual
            overwrite = read_overwritten(replay, question)
            reader = f"{result.node.label} ({result.node.op}) reads later"
            if overwrite and (writer := self._blame_writer(overwrite, reader)):
                return _inherit(result, writer)
            if isinstance(actual, np.ndarray) and (
                late := dumped_too_late(replay, question, actual, _LATE_NOTE in self._report.notes)
            ):
                self._disown(result, late)
                return None
        explanation = self._explain(case)
        if not _is_a_slip(explanation) and (fused := self._as_fused_pattern(question, judgement)):
            judgement, explanation = fused
        is_slip = _is_a_slip(explanation)
        if seeks_shortcuts and not is_slip:
            if offers := self._recogniser.new(question, replace(judgement, case=case)):
                for offer in offers:
                    self._add_to_shortcut(offer, result)
                is_told = explanation and explanation.is_rounding and len(offers) == 1
                if case.bound.precision.is_narrow or not is_told:
                    explanation = Explanation("; ".join(o.description for o in offers), False)
            elif not self.has_new_fault and (
                offer := self._recogniser.unproven(question, judgement)
            ):
                self._report.notes.append(
                    f"{result.name} comes from too many undumped nodes to tell a fault from a "
                    f"shortcut. Its error is no larger than that of {offer.description}. "
                    "Dump more tensors to find out."
                )
        return self._blame(result, judgement, explanation, question.index)

    def blame_outright(self, result: TensorResult, fault: str) -> str:
        """For a node that the source itself knows to be wrong."""
        size = math.prod(result.info.shape)
        self.wrong.add(result.name)
        mismatch = Mismatch(size, size, form=fault)
        return self._blame(result, Judgement(mismatch=mismatch), Explanation(fault, False))

    def blame_for_lost_output(self, name: str) -> None:
        """Blame a tensor's node if it wrote over a graph output, even if the tensor is right."""
        if name in self._lost_outputs:
            self._blame_writer(self._lost_outputs[name], "is a graph output")

    def vouch_for(self, node: Node) -> None:
        """A right tensor clears the undumped ones that its node read."""
        if node.op not in READ_NO_VALUES:
            self._read_by_right_nodes += node.reads

    @cached_property
    def _recogniser(self) -> Recogniser:
        from tracediff.verdict.recognition import Recogniser

        return Recogniser(self._replay())

    def _blame(
        self,
        result: TensorResult,
        judgement: Judgement,
        explanation: Explanation | None,
        index: int | None = None,
    ) -> str:
        result.verdict, result.mismatch, result.origin = Verdict.CAUSE, judgement.mismatch, None
        if explanation:
            result.explanation, result.is_reproduced = explanation[:2]
        residual, case = judgement.residual, judgement.case
        if residual is not None and self._evidence_room > 0:
            result.evidence = Evidence(residual.expected, residual.actual, residual.wrong)
            self._evidence_room -= 2 * residual.expected.nbytes + residual.wrong.nbytes
        result.node = self._source.maker(result.name) or result.node
        if case:
            region = (case.replay.nodes[step] for step in case.replay.region(case.index))
            result.region = tuple(n for n in region if n.op != "Constant" and n != result.node)
        if self._options.baseline:
            self._options.baseline.look_up(result, residual)
        # A fault after a known cause needs its own baseline entry, or it could grow unseen.
        if not result.is_known and not result.shortcut:
            self.has_new_fault = True
            if case and index is not None:
                self._first_cause_of_node[index] = result.name
                self._suspects.update(dict.fromkeys(self._undumped_sources(case), result.name))
        if case and self._options.on_cause:
            self._options.on_cause(result, case)
        return result.name

    def _add_to_shortcut(self, offer: Offer, result: TensorResult) -> str:
        """List a tensor under a shortcut's finding. Returns the first tensor of that finding."""
        if offer not in self._shortcuts:
            self._shortcuts[offer] = ShortcutFinding(offer.name, offer.description, offer.words)
            self._report.shortcuts.append(self._shortcuts[offer])
        finding, result.shortcut = self._shortcuts[offer], offer.name
        finding.tensors.append(result.name)
        # Its readers are judged as they will be once the shortcut is accepted.
        self.wrong.discard(result.name)
        finding.largest_error = max(finding.largest_error, result.local_error or 0)
        return finding.tensors[0]

    def _shared_fault(self, case: Case) -> str | None:
        """An earlier cause that was computed from the same undumped nodes as this tensor.

        A fault in an undumped node shows in every dumped tensor that it feeds, but counts once.
        """
        names = self._undumped_sources(case) if self._suspects else ()
        return next((self._suspects[name] for name in names if name in self._suspects), None)

    def _undumped_sources(self, case: Case) -> list[str]:
        self._vouched.update(name for name in self._read_by_right_nodes if name not in self._source)
        self._read_by_right_nodes.clear()
        nodes = case.replay.nodes
        region = (nodes[step] for step in case.replay.region(case.index, self._vouched))
        return [name for node in region if node.reads for name in node.outputs if name]

    def _as_fused_pattern(
        self, question: Question, judgement: Judgement
    ) -> tuple[Judgement, Explanation] | None:
        """Widen the blame from plain arithmetic to the fused pattern that ends in it.

        A backend may compute a written-out Gelu in one kernel, so that its last Mul looks wrong for
        inputs that it never read. This needs evidence: the error is a smooth function of the
        pattern's input, or a slip in one of its nodes reproduces the error.
        """
        from tracediff.verdict import signs
        from tracediff.verdict.fusions import fused_pattern

        case, residual = judgement.case, judgement.residual
        if case is None or residual is None or case.bound.rule.limit > ARITHMETIC.limit:
            return None
        pattern = fused_pattern(case.replay, question) if residual.is_float else None
        if pattern is None:
            return None
        backend = case.replay.backend
        source = backend.found_or_given(pattern.source)
        with np.errstate(all="ignore"):
            if signs.is_a_factor(residual):
                return None
            is_curve = signs.follows(source.value, residual, needs_proof=True)
            try:
                whole = Case.of(case.replay.supposing(hidden=pattern.inner), question)
            except (OperatorError, Unjudgeable):
                return None
        whole = replace(whole, residual=residual)
        explanation = self._explain(whole)
        if not is_curve and not _is_a_slip(explanation):
            return None
        return replace(judgement, case=whole), explanation or _ONE_FUNCTION

    def _blame_writer(self, overwrite: Overwrite, use: str) -> str | None:
        """Blame the node that wrote over a buffer. Returns its output, or None if unselected."""
        results = reversed(self._report.tensors)
        writer = next((result for result in results if result.name == overwrite.writer), None)
        if writer and writer.verdict is not Verdict.CAUSE:
            from tracediff.verdict.allowance import Allowance
            from tracediff.verdict.residual import Residual

            backend = self._replay().backend
            before = backend.found_or_given(overwrite.lost).value
            with np.errstate(all="ignore"):
                lost = Residual(before, overwrite.contents, lambda block: Allowance())
            text = f"it overwrites its input {overwrite.lost} in place, which {use}"
            self._blame(writer, Judgement(None, lost.mismatch(), lost), Explanation(text, True))
        return writer.name if writer else None

    def _disown(self, result: TensorResult, overwrite: Overwrite) -> None:
        self._replay().disown(result.name, f"{overwrite.writer} was written over it")
        self.wrong.discard(result.name)
        if result.name in self._replay().backend.trace.outputs:
            self._lost_outputs[overwrite.writer] = overwrite
        result.verdict, result.local_error = Verdict.MISSING, None
        if _LATE_NOTE not in self._report.notes:
            self._report.notes.append(_LATE_NOTE)


def _is_a_slip(explanation: Explanation | None) -> bool:
    """Whether a known mistake, and not a loss of precision, reproduces the backend's output."""
    return bool(explanation and explanation.is_reproduced and not explanation.is_rounding)


def _inherit(result: TensorResult, origin: str) -> str:
    result.verdict, result.origin = Verdict.INHERITED, origin
    return origin
