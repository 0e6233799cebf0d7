"""A source's `exclude`, which has to match exactly what the worker's would.

The libraries for gitignore syntax answer another question: whether a path lies in something that is
ignored. They differ for `dir/**`, for `!*/` and for character classes.
"""

import os
import re
from collections.abc import Sequence

_CLASSES = {
    b"alnum": b"0-9A-Za-z",
    b"alpha": b"A-Za-z",
    b"blank": rb" \t",
    b"cntrl": rb"\x00-\x1f\x7f",
    b"digit": b"0-9",
    b"graph": b"!-~",
    b"lower": b"a-z",
    b"print": b" -~",
    b"punct": rb"!-/:-@\[-`{-~",
    b"space": rb" \t\n\r",
    b"upper": b"A-Z",
    b"xdigit": b"0-9A-Fa-f",
}
_NEVER = b"(?!)"
_TOKEN = re.compile(
    rb"(?P<levels>(?<![^/])\*\*+/)|(?P<rest>(?<![^/])\*\*+\Z)|(?P<any>\*+)|(?P<one>\?)"
    rb"|\[(?P<negated>[!^]?+)(?P<set>(?:\[:[^]]*:\]|\\.|.)(?:\[:[^]]*:\]|\\.|[^]\\])*+)\]"
    rb"|\\(?P<escaped>.)|(?P<broken>[\\\[])|(?P<plain>.)",
    re.DOTALL,
)
_MEMBER = re.compile(rb"\[:([^]]*):\]|\\?(.)(?:-\\?(.))?", re.DOTALL)
_WILDCARDS = {"levels": b"(?:.*/)?", "rest": b".*", "any": b"[^/]*", "one": b"[^/]"}


class Excludes:
    def __init__(self, patterns: Sequence[str]) -> None:
        if isinstance(patterns, str):
            raise TypeError(f"exclude is a list of patterns: write exclude=[{patterns!r}]")
        self._all = _rules(patterns)
        # As in the worker, `build/` must not take the branch `build/fix` out of a repository.
        self._inside_git = _rules([it for it in patterns if ".git" in it.lstrip("!").split("/")])

    def match(self, path: bytes, is_directory: bool) -> bool:
        """Says nothing of the directories above `path`."""
        if self._all:
            rules = self._inside_git if b"/.git/" in b"/" + path else self._all
            for regex, is_exception, needs_directory in rules:
                if (is_directory or not needs_directory) and regex.fullmatch(path):
                    return not is_exception
        return False


def _rules(patterns: Sequence[str]) -> list[tuple[re.Pattern[bytes], bool, bool]]:
    """The last pattern comes first, since it decides."""
    rules = []
    for line in map(os.fsencode, reversed(patterns)):
        text = re.sub(rb"(\\.)| +\Z", rb"\1", line).removeprefix(b"!")
        body = text.removesuffix(b"/")
        if body and not line.startswith(b"#"):
            above = b"" if b"/" in body else b"(?:.*/)?"
            regex = re.compile(above + _TOKEN.sub(_translate, body.removeprefix(b"/")), re.DOTALL)
            rules.append((regex, line.startswith(b"!"), body != text))
    return rules


def _translate(token: re.Match[bytes]) -> bytes:
    if token["set"] is None:
        literal = token["escaped"] or token["plain"]
        return re.escape(literal) if literal else _WILDCARDS.get(token.lastgroup or "", _NEVER)
    members = b""
    for name, first, last in _MEMBER.findall(token["set"]):
        if not first and name not in _CLASSES:
            return _NEVER
        members += _CLASSES[name] if name else rb"\x%02x-\x%02x" % (first[0], max(first + last))
    return b"(?!/)[%s%s]" % (b"^" if token["negated"] else b"", members)
