"""Files on the Hugging Face Hub, through its client and its cache."""

import posixpath
import re
from pathlib import Path

from ..errors import ModelError

SCHEME = "hf://"

_ADDRESS = re.compile(r"hf://(?P<repository>[^/@]+/[^/@]+)(?:@(?P<revision>refs/pr/\d+|[^/]+))?/(?P<name>.+)")


class HubFile:
    """Downloads `hf://org/repo/file` or `hf://org/repo@revision/file`.

    Attributes:
        path: The file in the cache.
    """

    def __init__(self, address: str) -> None:
        if not (match := _ADDRESS.fullmatch(address)):
            raise ModelError("expected hf://org/repo/file.onnx or hf://org/repo@revision/file.onnx")
        self._repository, self._name = match["repository"], match["name"]
        self.path = self._download(self._name, match["revision"])

    def fetch_beside(self, location: str) -> Path:
        """Downloads a neighbour from the same commit, though the branch may have moved since."""
        commit = self.path.parents[self._name.count("/")].name
        return self._download(posixpath.normpath(posixpath.join(posixpath.dirname(self._name), location)), commit)

    def _download(self, name: str, revision: str | None) -> Path:
        import huggingface_hub

        try:
            return Path(huggingface_hub.hf_hub_download(self._repository, name, revision=revision))
        except Exception as error:  # the client's errors, and its HTTP library's, have no common base
            raise ModelError(f"cannot download {name} from {self._repository}: {error}") from error
