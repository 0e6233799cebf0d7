"""Submits a job and waits for its verdict: submit.py PATH CONTAINER DEST. Needs pika."""

import json
import os
import sys
import time
import uuid
from typing import Any

import pika
import pika.exceptions


def run_job(url: str, pool: str, job: dict[str, Any], timeout: float) -> dict[str, Any]:
    """Gives the job's terminal event."""
    with pika.BlockingConnection(pika.URLParameters(url)) as connection:
        channel = connection.channel()
        channel.confirm_delivery()
        inbox = str(channel.queue_declare("", exclusive=True).method.queue)
        properties = pika.BasicProperties(
            delivery_mode=2, timestamp=int(time.time()), reply_to=inbox
        )
        # Without `mandatory` the broker would confirm a job for a pool that does not exist.
        channel.basic_publish(
            "", f"longshore.jobs.{pool}", json.dumps(job), properties, mandatory=True
        )
        _, _, body = next(channel.consume(inbox, auto_ack=True, inactivity_timeout=timeout))
    if body is None:
        # The job may still run. Sending it again, with the same id, is safe.
        raise TimeoutError(f"no verdict for {job['id']}")
    event: dict[str, Any] = json.loads(body)
    return event


def main() -> None:
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    path, container, dest = sys.argv[1:]
    url = os.environ.get("LONGSHORE_AMQP_URL", "amqp://127.0.0.1:5672/%2f")
    pool = os.environ.get("LONGSHORE_POOL", "default")
    job = {
        "id": str(uuid.uuid4()),
        "container": container,
        "sources": [{"path": path, "dest": dest}],
    }
    try:
        event = run_job(url, pool, job, timeout=1800)
    except (pika.exceptions.UnroutableError, pika.exceptions.NackError):
        sys.exit(f"pool {pool} did not take the job")
    print(job["id"], event["type"].removeprefix("longshore.import."))
    if error := event["data"].get("error"):
        sys.exit(f"{error['code']}: {error['message']}")


if __name__ == "__main__":
    main()
