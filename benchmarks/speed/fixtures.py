"""The inputs and tract dumps that every tool is timed on: fixtures.py MODEL FOLDER [polygraphy]"""

import sys
from collections import ChainMap
from pathlib import Path
from urllib.parse import quote

import numpy as np

import tracediff
from benchmarks.accuracy.planting import Site, with_faults
from tracediff.backends.expose import run_exposed, tensor_names
from tracediff.backends.runtime import Runtime
from tracediff.models.model import Model


def main(model_path: str, folder: Path, for_polygraphy: bool) -> None:
    trace = tracediff.record(model_path, seed=0)
    model, feeds = trace.model, trace.inputs
    np.savez(folder / "inputs.npz", **feeds)

    def dump(name: str, variant: Model) -> dict[str, np.ndarray]:
        tensors = run_exposed(Runtime("tract"), variant, feeds, tensor_names(model))
        (folder / name).mkdir()
        for tensor, value in tensors.items():
            np.save(folder / name / f"{quote(tensor, safe='')}.npy", value)
        return tensors

    first = next(node for node in model.nodes if node.op in ("Conv", "Gemm", "MatMul"))
    site = Site(model, first, ChainMap(trace, model.weights), 0)
    dump("faulty", with_faults(model, [(site, site.add("Mul", site.again(), 1.1))]))
    tensors = dump("correct", model)
    if for_polygraphy:
        from polygraphy.comparator import IterationResult, RunResults
        from polygraphy.json import save_json

        save_json(
            [{name: np.array(value) for name, value in feeds.items()}], folder / "inputs.json"
        )
        results = RunResults()
        results["tract"] = [IterationResult(outputs=tensors, runner_name="tract")]
        results.save(folder / "correct.json")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), len(sys.argv) > 3)
