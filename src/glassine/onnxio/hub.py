"""Files on the Hugging Face hub. Its client keeps the cache, and shows a progress bar on standard error."""

from __future__ import annotations

import re
from pathlib import Path

from glassine.errors import ModelError, UnsupportedError

_LISTED = 8


def parse(address: str) -> tuple[str, str | None, str]:
    """Return the repository, the revision and the file of "owner/repo[@revision]/file"."""
    parts = address.split("/", 2)
    if len(parts) < 3 or not all(parts):
        raise ModelError(f'hf://{address} names no file; write "hf://owner/repo/path/to/model.onnx"')
    repository, _, revision = f"{parts[0]}/{parts[1]}".partition("@")
    return repository, revision or None, parts[2]


def address_of(url: str) -> str:
    """Return how to name the file whose page on the hub is `url`, or a pattern if it is no such page."""
    if not (found := re.match(r"https?:/+(?:huggingface|hf)\.co/([^/]+/[^/]+)/(?:blob|resolve)/([^/]+)/([^?]+)", url)):
        return "hf://owner/repo/file.onnx"
    repository, revision, name = found.groups()
    return f"hf://{repository}{'' if revision == 'main' else '@' + revision}/{name}"


def fetch(repository: str, revision: str | None, name: str) -> Path:
    """Return the local copy of a file, downloading it unless the cache has it."""
    try:
        from huggingface_hub import errors, hf_hub_download
    except ImportError:
        raise UnsupportedError('"hf://" needs huggingface_hub; run: pip install "glassine[hub]"') from None
    try:
        return Path(hf_hub_download(repository, name, revision=revision))
    except Exception as error:  # the errors of its HTTP client share no base with its own
        match error:
            case errors.GatedRepoError():
                reason = 'it is gated; accept its terms on its page, then run "hf auth login"'
            case errors.RepositoryNotFoundError():
                reason = 'there is no such repository, or it is private; check the name, or run "hf auth login"'
            case errors.RevisionNotFoundError():
                reason = f'it has no revision "{revision}"'
            case errors.LocalEntryNotFoundError():
                reason = "the hub is out of reach and the cache has no copy; check the connection and HF_HUB_OFFLINE"
            case errors.EntryNotFoundError():
                reason = "there is no such file" + _alternatives(repository, revision)
            case _:
                reason = str(error)
        raise ModelError(f"cannot fetch {name} from {repository} on the hub: {reason}") from error


def _alternatives(repository: str, revision: str | None) -> str:
    from huggingface_hub import list_repo_files

    try:
        models = [name for name in list_repo_files(repository, revision=revision) if name.lower().endswith(".onnx")]
    except Exception:  # this is only a hint
        return ""
    if not models:
        return ", and the repository holds no ONNX file at all"
    return f"; it holds {', '.join(models[:_LISTED])}" + (", ..." if len(models) > _LISTED else "")
