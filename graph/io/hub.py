"""Files on the Hugging Face Hub, through its client and its cache."""

import posixpath
from pathlib import Path

from ..errors import ModelError

SCHEME = "hf://"


class HubFile:
    """Downloads `hf://[type/]org/repo[@revision]/file`.

    Attributes:
        path: The file in the cache.
    """

    def __init__(self, address: str) -> None:
        import huggingface_hub

        expected = "expected hf://org/repo/file.onnx or hf://org/repo@revision/file.onnx"
        try:
            self._uri = huggingface_hub.parse_hf_uri(address)
        except ValueError as error:
            raise ModelError(f"{expected} ({error})") from None
        if not self._uri.path_in_repo or self._uri.type == "bucket":
            raise ModelError(f"{expected}, a file in a repository")
        self._name = self._uri.path_in_repo
        self.path = self._download(self._name, self._uri.revision)

    def fetch_beside(self, location: str) -> Path:
        """Downloads a neighbour from the same commit, though the branch may have moved since."""
        commit = self.path.parents[self._name.count("/")].name
        return self._download(posixpath.normpath(posixpath.join(posixpath.dirname(self._name), location)), commit)

    def _download(self, name: str, revision: str | None) -> Path:
        import huggingface_hub

        try:
            return Path(
                huggingface_hub.hf_hub_download(self._uri.id, name, revision=revision, repo_type=self._uri.type)
            )
        except Exception as error:  # the client's errors, and its HTTP library's, have no common base
            raise ModelError(f"cannot download {name} from {self._uri.id}: {error}") from error
