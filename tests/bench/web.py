"""A web server on loopback for a directory: its files, and its repositories through git."""

import os
import shutil
import subprocess
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread


class Handler(SimpleHTTPRequestHandler):
    request_count = 0

    def do_GET(self) -> None:
        Handler.request_count += 1
        if "git-upload-pack" in self.path:
            self.run_backend()
        else:
            super().do_GET()

    do_POST = do_GET

    def run_backend(self) -> None:
        path, _, query = self.path.partition("?")
        variables = {
            "PATH": os.environ["PATH"],
            "GIT_PROJECT_ROOT": self.directory,
            "GIT_HTTP_EXPORT_ALL": "1",
            "GIT_PROTOCOL": self.headers.get("Git-Protocol", ""),
            "REQUEST_METHOD": self.command,
            "PATH_INFO": path,
            "QUERY_STRING": query,
            "CONTENT_TYPE": self.headers.get("Content-Type", ""),
            "HTTP_CONTENT_ENCODING": self.headers.get("Content-Encoding", ""),
        }
        pipe = subprocess.PIPE
        with subprocess.Popen(
            ["git", "http-backend"], env=variables, stdin=pipe, stdout=pipe
        ) as git:
            assert git.stdin and git.stdout
            git.stdin.write(self.rfile.read(int(self.headers.get("Content-Length", 0))))
            git.stdin.close()
            self.wfile.write(b"HTTP/1.0 200 OK\r\n")
            shutil.copyfileobj(git.stdout, self.wfile)

    def log_message(self, format: str, *args: object) -> None:
        pass


class WebServer:
    def __init__(self, root: Path) -> None:
        server = ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=str(root)))
        self.url = f"http://127.0.0.1:{server.server_port}"
        Thread(target=server.serve_forever, daemon=True).start()

    def request_count(self) -> int:
        return Handler.request_count
