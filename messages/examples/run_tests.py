"""Runs a test suite in a fresh sandbox: run_tests.py GIT_URL IMAGE COMMAND... Needs pika.

It has nothing but the broker's address. If it is killed, the sandbox's lease cleans up after it.
"""

import json
import os
import sys
import uuid
from typing import Any

import pika
import pika.exceptions

URL = os.environ.get("LONGSHORE_AMQP_URL", "amqp://127.0.0.1:5672/%2f")
POOL = os.environ.get("LONGSHORE_POOL", "default")
TTL_SECS = int(os.environ.get("SANDBOX_TTL_SECS", "60"))


def ask(queue: str, message: dict[str, Any]) -> dict[str, Any]:
    """Sends a job or a control message, and gives the data of the event that answers it."""
    with pika.BlockingConnection(pika.URLParameters(URL)) as connection:
        channel = connection.channel()
        channel.confirm_delivery()
        inbox = str(channel.queue_declare("", exclusive=True).method.queue)
        properties = pika.BasicProperties(delivery_mode=2, reply_to=inbox)
        try:
            channel.basic_publish(
                "", f"longshore.{queue}.{POOL}", json.dumps(message), properties, mandatory=True
            )
        except (pika.exceptions.UnroutableError, pika.exceptions.NackError):
            sys.exit(f"pool {POOL} did not take the message")
        _, _, body = next(channel.consume(inbox, auto_ack=True, inactivity_timeout=1800))
    if body is None:
        sys.exit(f"pool {POOL} did not answer")
    data: dict[str, Any] = json.loads(body)["data"]
    return data


def main() -> None:
    if len(sys.argv) < 4:
        sys.exit(__doc__)
    repository, image, *command = sys.argv[1:]
    name = f"tests-{uuid.uuid4()}"
    job = {
        "id": name,
        "container": name,
        "create": {"image": image, "command": ["sleep", "86400"]},
        "sources": [{"git": {"url": repository}, "dest": "/work"}],
        "setup": [{"command": command, "workdir": "/work", "check": False}],
        "ttl_secs": TTL_SECS,
    }
    verdict = ask("jobs", job)
    if error := verdict.get("error"):
        sys.exit(f"{error['code']}: {error['message']}")
    suite = verdict["setup"][0]
    print(suite["stdout"] + suite["stderr"], end="")
    print(f"exit code {suite['exit_code']} in {name}", flush=True)
    if suite["exit_code"] != 0:
        print("Look around in it until its lease ends, or press Enter to remove it.", flush=True)
        sys.stdin.readline()
    ask("control", {"release": name})
    sys.exit(suite["exit_code"])


if __name__ == "__main__":
    main()
