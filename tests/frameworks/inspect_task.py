"""An evaluation as users write it. `mockllm` runs one command in each sample, and repeats its output."""

from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.scorer import includes
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import bash


def answer(messages, *_):
    last = messages[-1]
    output = (
        ModelOutput.from_content("mockllm", last.text)
        if last.role == "tool"
        else ModelOutput.for_tool_call("mockllm", "bash", {"command": last.text})
    )
    # Without this, Inspect would download a tokenizer.
    output.usage = ModelUsage(input_tokens=1, output_tokens=1, total_tokens=2)
    return output


@task
def doubling(image, samples=20, command="cat twice", provider="longshore"):
    dataset = [
        Sample(
            input=command,
            target=f"<{2 * number}>",
            files={"data/number": str(number)},
            setup='echo "<$((2 * $(cat data/number)))>" > twice',
        )
        for number in range(samples)
    ]
    return Task(
        dataset=dataset,
        model=get_model("mockllm/model", custom_outputs=answer, memoize=False),
        solver=[use_tools(bash(timeout=600)), generate()],
        scorer=includes(),
        sandbox=(provider, image),
    )
