"""A backend for deepagents.

with longshore.blocking.connect_or_local() as client, client.sandbox("python:3.13") as box:
    agent = create_deep_agent(backend=LongshoreSandbox(box))
"""

from deepagents.backends.protocol import (
    ExecuteResponse,
    FileDownloadResponse,
    FileUploadResponse,
)
from deepagents.backends.sandbox import BaseSandbox

import longshore.blocking

# Models write for bash, but not every image has it.
SHELL = ["sh", "-c", 'exec "$(command -v bash || echo sh)" -c "$1"', "sh"]
TIMED_OUT = 124
FILE_FAULTS = (OSError, ValueError, longshore.FileTooLarge)


class LongshoreSandbox(BaseSandbox):
    """A command that names no time limit gets `timeout` seconds. 0 stands for no limit."""

    def __init__(self, box: longshore.blocking.Sandbox, *, timeout: int = 1800) -> None:
        if not isinstance(box, longshore.blocking.Sandbox):
            raise TypeError("deepagents needs a sandbox from longshore.blocking")
        self._box, self._timeout = box, timeout

    @property
    def id(self) -> str:
        return self._box.job_id

    def execute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        limit = self._timeout if timeout is None else timeout
        try:
            result = self._box.exec([*SHELL, command], timeout=limit or None, merge_streams=True)
        except (ValueError, longshore.CommandLost) as error:
            # The model has caused these, and can go on.
            return ExecuteResponse(f"Error: {error}")
        output = result.stdout + result.stderr
        if result.timed_out:
            output += f"\nError: the command timed out after {limit} seconds"
        exit_code = TIMED_OUT if result.timed_out else result.exit_code
        return ExecuteResponse(output, exit_code, result.truncated)

    def upload_files(self, files: list[tuple[str, bytes]]) -> list[FileUploadResponse]:
        return [self._upload(path, content) for path, content in files]

    def download_files(self, paths: list[str]) -> list[FileDownloadResponse]:
        return [self._download(path) for path in paths]

    def _upload(self, path: str, content: bytes) -> FileUploadResponse:
        try:
            self._box.write(_absolute(path), content)
        except FILE_FAULTS as error:
            return FileUploadResponse(path, _code(error))
        return FileUploadResponse(path)

    def _download(self, path: str) -> FileDownloadResponse:
        try:
            return FileDownloadResponse(path, self._box.read(_absolute(path)))
        except FILE_FAULTS as error:
            return FileDownloadResponse(path, error=_code(error))


def _absolute(path: str) -> str:
    if not path.startswith("/"):
        raise ValueError(path)
    return path


def _code(error: Exception) -> str:
    match error:
        case FileNotFoundError():
            return "file_not_found"
        case PermissionError():
            return "permission_denied"
        case IsADirectoryError():
            return "is_directory"
        case NotADirectoryError() | ValueError():
            return "invalid_path"
    return str(error)
