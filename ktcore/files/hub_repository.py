"""One repository on the hub: its listing, pieces of its files, and their download."""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

from ktcore.errors import UserError
from ktcore.files import hub_cache
from ktcore.files.disk import explaining_full_disk, require_space

logger = logging.getLogger(__name__)

_TIMEOUT_SECONDS = 10
_DISK_REMEDY = "set HF_HOME to a folder on another disk"


class HubError(UserError):
    """The hub could not be reached or would not answer, which says nothing about the model."""


class Repository:
    """A repository at its newest commit. All files come from that commit, however long they take."""

    def __init__(self, repo: str, commit: str | None = None) -> None:
        """With `commit`, files of the newest listing are fetched as they were at that one."""
        from huggingface_hub import HfApi

        with _explaining_failures(repo):
            listing = HfApi().model_info(repo, timeout=_TIMEOUT_SECONDS, files_metadata=True)
        self.repo = repo
        self._commit = commit or str(listing.sha)
        self._entries = {sibling.rfilename: sibling for sibling in listing.siblings or []}
        self._folder = hub_cache.cache_folder(repo)
        self.files = list(self._entries)
        self.snapshot = self._folder / "snapshots" / self._commit

    def require(self, files: Sequence[str]) -> None:
        if absent := [file for file in files if file not in self._entries]:
            raise UserError(f"{self.repo} is incomplete on the hub: it lacks {absent[0]}")

    def read(self, file: str, start: int, stop: int) -> bytes:
        """Fewer bytes come back if the file ends first."""
        from huggingface_hub import get_session, hf_raise_for_status
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

        headers = build_hf_headers(headers={"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"})
        options: dict[str, Any] = {"headers": headers, "timeout": _TIMEOUT_SECONDS, "follow_redirects": True}
        with _explaining_failures(self.repo), get_session().stream("GET", self._url(file), **options) as response:
            if response.status_code == 416:  # the range starts past the end
                return b""
            hf_raise_for_status(response)
            data, position = bytearray(), start if response.status_code == 206 else 0  # a mirror may ignore ranges
            for chunk in response.iter_bytes():
                data += chunk[max(start - position, 0) : stop - position]
                if (position := position + len(chunk)) >= stop:
                    break
        return bytes(data)

    def download_if_offered(self, files: Sequence[str]) -> None:
        self.download([file for file in files if file in self._entries])

    def download(self, files: Sequence[str]) -> None:
        """Fetches nothing unless the disk has room for all that is missing."""
        # Several daemons may want these files, and one's unfinished download must not look like a full disk to another.
        with self._writing(), hub_cache.repo_lock(self.repo):
            self._download_missing([file for file in files if not (self.snapshot / file).is_file()])

    def record_as_main(self) -> None:
        """The library records what `main` is only when asked for it by that name."""
        with self._writing():
            (self._folder / "refs").mkdir(exist_ok=True)
            (self._folder / "refs/main").write_text(self._commit)

    def _download_missing(self, files: Sequence[str]) -> None:
        # One at a time and on this thread, because Ctrl-C cannot interrupt snapshot_download's pool.
        from huggingface_hub import hf_hub_download

        from ktcore.files.hub_progress import DownloadProgress

        hub_cache.remove_abandoned_downloads(self.repo)
        sizes = list(map(self._bytes_to_fetch, files))
        require_space(self._folder, sum(sizes), f"downloading {self.repo}", _DISK_REMEDY)
        progress = DownloadProgress(self.repo, sum(sizes))
        for file, start in zip(files, accumulate(sizes, initial=0), strict=False):
            logger.info("downloading %s from %s", file, self.repo)
            hf_hub_download(self.repo, file, revision=self._commit, tqdm_class=progress.next_file(start))

    def _bytes_to_fetch(self, file: str) -> int:
        """A file that another commit shares is in the cache already, as a blob under its hash."""
        from huggingface_hub import get_hf_file_metadata

        entry = self._entries[file]
        size, blob = entry.size, entry.lfs.sha256 if entry.lfs else entry.blob_id
        if size is None:  # not every mirror lists sizes
            metadata = get_hf_file_metadata(self._url(file))
            size, blob = metadata.size, metadata.etag
        return 0 if blob and (self._folder / "blobs" / blob).is_file() else size or 0

    def _url(self, file: str) -> str:
        from huggingface_hub import hf_hub_url

        return hf_hub_url(self.repo, file, revision=self._commit)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        with _explaining_failures(self.repo), explaining_full_disk(self._folder, _DISK_REMEDY):
            self._folder.mkdir(parents=True, exist_ok=True)
            yield


@contextlib.contextmanager
def _explaining_failures(repo: str) -> Iterator[None]:
    from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, HFValidationError

    unknown = f"{repo} is neither a path here nor a model that the hub offers (a private one needs HF_TOKEN)"
    try:
        yield
    except UserError:
        raise
    except GatedRepoError as error:
        raise HubError(f"{repo} is gated; accept its terms on the hub and set HF_TOKEN") from error
    except HFValidationError as error:
        raise HubError(unknown) from error
    except HfHubHTTPError as error:
        status = error.response.status_code
        raise HubError(unknown if status in (401, 403, 404) else f"the hub answered {status} for {repo}") from error
    except Exception as error:  # the transport's errors share no base class across the library's releases
        cause = str(error).partition("\n")[0] or type(error).__name__
        raise HubError(f"{repo} is not a path here, and fetching it from the hub failed: {cause}") from error
