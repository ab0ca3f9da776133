"""Models on the Hugging Face hub: the only place where tracediff uses the network."""

from __future__ import annotations

from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath
from urllib.parse import quote

from tracediff.core.errors import TracediffError, first_line
from tracediff.models.model import Model
from tracediff.models.places.names import DEFAULT_HUB_FILES, HUB_PREFIX, model_name, split_hub_spec
from tracediff.models.storage.external import MappedFile, find_weight_file, relative_location


def download_model(spec: str) -> tuple[Model, str]:
    """The model, with its weights and config.json in the hub's cache, and its full name."""
    repository, revision, file = split_hub_spec(spec)
    file, path = _download_first(repository, revision, (file,) if file else DEFAULT_HUB_FILES)
    folder = PurePosixPath(file).parent

    @cache
    def locate(location: str) -> Path:
        _download_first(
            repository, revision, (str(folder / relative_location(location).as_posix()),)
        )
        return find_weight_file(path, location)

    with suppress(TracediffError):  # Many repositories have none.
        _download_first(
            repository, revision, tuple(str(f / "config.json") for f in (folder, folder.parent))
        )
    at = f"@{quote(revision, safe='')}" if revision else ""
    data, stamp = MappedFile.of(path)
    model = Model(data, model_name(spec), locate, path, stamp)
    return model, f"{HUB_PREFIX}{repository}{at}/{file}"


def _download_first(repository: str, revision: str, files: tuple[str, ...]) -> tuple[str, Path]:
    try:
        from huggingface_hub import errors, hf_hub_download
    except ImportError as error:
        raise TracediffError(
            "hf: models need huggingface_hub. In tracediff's environment, run: "
            'pip install "huggingface_hub>=0.25"'
        ) from error
    for file in files:
        try:
            return file, Path(hf_hub_download(repository, file, revision=revision or None))
        except errors.EntryNotFoundError as error:
            cause = error.__cause__ or error
            # A mirror's plain 404 comes as the error of a hub that cannot be reached.
            status = getattr(getattr(cause, "response", None), "status_code", None)
            if isinstance(error, errors.LocalEntryNotFoundError) and status != 404:
                problem = f"the hub cannot be reached or refuses ({first_line(cause)})"
                remedy = "Check the name and the connection, or pass a downloaded file."
            else:
                problem = "there is no such file"
                remedy = (
                    f"Name the .onnx file, as {HUB_PREFIX}{repository}/FILE, or export the model "
                    "to ONNX first."
                )
        except Exception as error:  # Its HTTP client, and so its errors, differ between releases.
            problem = first_line(error)
            remedy = "Check the name; a private or gated model needs `hf auth login`."
            break
    raise TracediffError(f"cannot get {' or '.join(files)} of {repository}: {problem}. {remedy}")
