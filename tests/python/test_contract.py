"""The client's types against the schemas and samples that the Rust crate writes."""

import inspect
import json
import pickle

import jsonschema
import pytest
from rig import REPO

import longshore
from longshore import _wire


def schema(name):
    return json.loads((REPO / f"messages/schemas/{name}.schema.json").read_text())


def samples(name):
    files = sorted((REPO / "messages/samples").glob(f"*/{name}.jsonl"))
    return [line for file in files for line in file.read_text().splitlines()]


def shape(node, root):
    """Reduces a schema to names and types, so that two dialects can be compared."""
    if "$ref" in node:
        _, section, name = node["$ref"].split("/")
        return shape(root[section][name], root)
    if "properties" in node:
        required = set(node.get("required", []))
        fields = node["properties"].items()
        return {name: (shape(field, root), name in required) for name, field in fields}
    choices = node.get("anyOf") or node.get("allOf") or node.get("oneOf") or []
    if values := node.get("enum") or [each["const"] for each in choices if "const" in each]:
        return set(values)
    if choices:
        first, *others = [shape(each, root) for each in choices if each.get("type") != "null"]
        return " or ".join([first, *others]) if others else first
    types = node["type"] if isinstance(node["type"], list) else [node["type"]]
    kind = " or ".join(each for each in types if each != "null")
    inner = node.get("items") or node.get("additionalProperties")
    if isinstance(inner, dict):
        return (kind, shape(inner, root))
    return "time" if node.get("format") == "date-time" else kind


def shape_of(model):
    ours = model.model_json_schema()
    return shape(ours, ours)


def test_a_job_has_the_schemas_fields_types_and_choices():
    expected = shape(schema("job"), schema("job"))
    # The client makes these up.
    expected |= {"id": ("string", False), "container": ("string", False)}
    expected["sources"][0][1]["upload"][0]["id"] = ("string", False)
    assert shape_of(longshore.Job) == expected


def test_the_events_together_have_the_schemas_fields_and_types():
    root = schema("event")
    expected = shape(root["definitions"]["EventData"], root)
    expected |= {"kind": ("string", True), "time": ("time", True)}
    shapes = [shape_of(each) for each in (longshore.Verdict, longshore.Progress, longshore.Lease)]
    assert {name for each in shapes for name in each} == set(expected)
    for each in shapes:
        assert each == {name: expected[name] for name in each}


@pytest.mark.parametrize("line", samples("jobs"))
def test_every_released_job_passes_through_the_types_unchanged(line):
    original = json.loads(line)
    job = longshore.Job.model_validate(original)
    sent = _wire.fields_of(job)
    jsonschema.validate(sent, schema("job"))
    assert longshore.Job.model_validate(sent) == job
    assert not job.model_extra
    assert sent.keys() == {name for name, value in original.items() if value is not None}


@pytest.mark.parametrize("line", samples("events"))
def test_every_released_event_has_a_type_with_all_its_fields(line):
    kind = json.loads(line)["type"].rpartition(".")[2]
    models = dict.fromkeys(_wire.PROGRESS_KINDS, longshore.Progress)
    models |= dict.fromkeys(["renewed", "released"], longshore.Lease)
    event = _wire.decode(line.encode(), models.get(kind, longshore.Verdict))
    assert (event.kind, event.model_extra) == (kind, {})


def test_unknown_fields_and_codes_pass_through():
    event = next(each for each in map(json.loads, samples("events")) if "error" in each["data"])
    event["data"] |= {"cost": 3, "error": {"code": "on_fire", "message": "it burns", "heat": 9}}
    failure = longshore.JobFailed(_wire.decode(json.dumps(event).encode(), longshore.Verdict))
    failure = pickle.loads(pickle.dumps(failure))
    assert (failure.code, failure.verdict.cost, failure.verdict.error.heat) == ("on_fire", 3, 9)
    assert "(on_fire): it burns" in str(failure)

    source = longshore.Source(path="/a", dest="/b", shiny=True)
    fields = {"container": "box", "sources": [source], "gpus": 2}
    for job in (longshore.Job(**fields), fields):
        sent = _wire.fields_of(job)
        assert (sent["gpus"], sent["sources"]) == (2, [{"path": "/a", "dest": "/b", "shiny": True}])


def test_a_null_in_metadata_is_kept():
    fields = {"container": "box", "sources": [], "metadata": {"a": None}}
    for job in (longshore.Job(**fields), fields):
        assert _wire.fields_of(job)["metadata"] == {"a": None}


def test_a_job_prints_no_secret():
    job = longshore.Job(
        create=longshore.Create(image="x", env={"TOKEN": "hunter2"}),
        setup=[longshore.SetupCommand(command=["true"], env={"TOKEN": "hunter2"})],
        sources=[
            longshore.from_git("https://bot:hunter2@git.example/a", "/a"),
            longshore.from_archive("https://files.example/a?key=hunter2", "/a"),
            longshore.from_url("https://files.example/a?key=hunter2", "/a"),
            longshore.from_content("hunter2", "/a"),
        ],
    )
    with pytest.raises(ValueError, match="env") as invalid:
        longshore.Create(image="x", env=["TOKEN=hunter2"])
    assert "hunter2" not in f"{job} {job!r} {invalid.value}"


@pytest.mark.parametrize("name", ["connect", "local", "Client", "Sandbox", "Process"])
def test_the_blocking_form_has_the_same_methods_and_arguments(name):
    def parameters(item):
        members = vars(item).items() if inspect.isclass(item) else [(name, item)]
        return {
            name: inspect.signature(member).parameters
            for name, member in members
            if inspect.isfunction(member) and not name.startswith(("_", "model_"))
        }

    expected = parameters(getattr(longshore, name))
    assert expected and parameters(getattr(longshore.blocking, name)) == expected
