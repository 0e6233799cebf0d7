"""Checks the committed schemas, and the samples against them, with Python's jsonschema."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jsonschema import Draft7Validator

MESSAGES = Path(__file__).parent.parent / "messages"


def load(name: str) -> Any:
    return json.loads((MESSAGES / "schemas" / name).read_text())


def references(node: Any) -> Iterator[str]:
    if isinstance(node, dict):
        if "$ref" in node:
            yield node["$ref"]
        node = list(node.values())
    if isinstance(node, list):
        for child in node:
            yield from references(child)


def main() -> None:
    for name in ("job", "event", "call", "answer"):
        schema = load(f"{name}.schema.json")
        Draft7Validator.check_schema(schema)
        for samples in MESSAGES.glob(f"samples/*/{name}s.jsonl"):
            for line in samples.read_text().splitlines():
                sample = json.loads(line)
                Draft7Validator(schema).validate(sample)
                # Jobs are closed to unknown fields, and events open.
                assert Draft7Validator(schema).is_valid(sample | {"novel": 1}) == (name == "event")

    document = load("asyncapi.json")
    for reference in references(document):
        file, _, pointer = reference.partition("#")
        target = load(file) if file else document
        for key in pointer.split("/")[1:]:
            target = target[key]
    print("the samples fit the schemas, and every reference leads somewhere")


if __name__ == "__main__":
    main()
