"""From a MODEL argument to a trace."""

from __future__ import annotations

import shutil
import weakref
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from tracediff.core.dtypes import Value
from tracediff.core.errors import TracediffError
from tracediff.core.light_dataclass import light_dataclass
from tracediff.trace.reader import Trace
from tracediff.trace.storage import is_trace
from tracediff.workflows.recording.inputs import Inputs

if TYPE_CHECKING:
    from tracediff.backends.plug_in import LoadFunction
    from tracediff.models.places.locate import Located
    from tracediff.reference.recording import Progress
    from tracediff.trace.writer import Draft


@light_dataclass
class Recorded:
    trace: Trace
    # How the recording stands to a model folder's expected outputs, if the folder has any.
    agreement: str | None = None
    disagreement: str | None = None


def record_model(
    located: Located,
    inputs: Inputs,
    path: Path | None,
    *,
    runtime: str | LoadFunction | None = None,
    outputs_only: bool = False,
    force: bool = False,
    progress: Progress | None = None,
    draft: Draft | None = None,
) -> Recorded:
    """Record to `path`, or to a temporary file that lasts as long as the trace does."""
    from tracediff.models.feeds.make import expected_outputs
    from tracediff.reference.recording import record_trace
    from tracediff.workflows.recording.schedule import Schedule

    is_folder = path is not None and path.suffix != ".h5"
    if path and not is_folder and path.exists() and not (force or is_trace(path) or _is_ours(path)):
        raise TracediffError(f"{path} exists and is no trace. Choose another path, or use --force.")
    model = located.model
    schedule = Schedule(located, inputs)
    feeds, guesses = schedule.first, schedule.notes
    producer = None
    if runtime:
        from tracediff.backends.expose import runtime_producer
        from tracediff.backends.runtime import Runtime

        found = Runtime(runtime)
        producer = found.name, runtime_producer(found, model, outputs_only=outputs_only)
    with ExitStack() as cleanup:
        target = path
        if target is None or is_folder:
            import tempfile

            target = Path(tempfile.mkdtemp(prefix="tracediff-")) / "trace.h5"
            cleanup.callback(shutil.rmtree, target.parent, ignore_errors=True)
        trace = record_trace(
            model,
            feeds,
            target,
            notes=[f"The model is {located.description}.", *located.notes, *guesses],
            outputs_only=outputs_only,
            producer=producer,
            progress=progress,
            later=schedule,
            draft=draft,
        )
        if target is not path:
            trace.label = f"a recording of {model.name}"
        if path and is_folder:
            from tracediff.trace.npy_folder import write_npy_folder

            trace.header.notes += write_npy_folder(path, trace, force)
        # Windows deletes no file that is still mapped.
        cleanup.callback(trace.file.close)
        weakref.finalize(trace, cleanup.pop_all().close)
    outputs = expected_outputs(located, feeds)
    return _checked(trace, located, outputs) if outputs else Recorded(trace)


def _is_ours(path: Path) -> bool:
    """A damaged trace in the default folder must not stand in the way of its replacement."""
    from tracediff.trace.find import TRACES

    return path.parent == TRACES and path.is_file()


def _checked(trace: Trace, located: Located, outputs: Mapping[str, Value]) -> Recorded:
    from tracediff.core.report import Verdict
    from tracediff.core.source import Source
    from tracediff.verdict.options import Options
    from tracediff.workflows.judging import compare_tensors

    options = Options(on_failure="continue", allow_partial=True, explain=False)
    report = compare_tensors(trace, Source(outputs, "the folder"), options, model=located.model)
    producer = "The reference" if trace.header.producer == "reference" else trace.header.producer
    for cause in report.causes:
        assert cause.mismatch
        how = (
            cause.mismatch.form or f"{cause.mismatch.wrong:,} of {cause.mismatch.total:,} elements"
        )
        return Recorded(
            trace,
            disagreement=f"{producer} disagrees with the model folder's expected output "
            f"{cause.name} ({how}). One of the two is wrong, or they are for other inputs.",
        )
    for result in report.tensors:
        if result.verdict is Verdict.UNCHECKED:
            return Recorded(
                trace, f"The folder's output {result.name} is unchecked: {result.reason}."
            )
    return Recorded(trace, f"{producer} agrees with the model folder's expected outputs.")
