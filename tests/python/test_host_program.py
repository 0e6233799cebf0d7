"""The client does not disturb the program that uses it."""

import random
import sys

import pytest
from rig import CLIENT, IMAGE, PATIENCE_SECS, creating, run

import longshore

FORKING = """
import os, signal, sys, longshore
opener = getattr(longshore.blocking, sys.argv[3])
job = {"create": {"image": sys.argv[1]}, "sources": [longshore.from_content("", "/x")]}
with opener() as client, client.sandbox(job) as sandbox:
    if child := os.fork():
        assert os.waitpid(child, 0)[1] == 0
        print(client.renew(sandbox.job_id, 60).kind)
    else:
        signal.alarm(int(sys.argv[2]))
        try:
            client.run(job, timeout=1)
        except longshore.BrokerError as error:
            print(error)
        with opener() as own, own.sandbox(job) as second:
            print(second.kind)
"""


@pytest.mark.both
def test_a_forked_child_is_told_to_connect_and_leaves_its_parents_sandbox_alone(pool):
    said = run(
        sys.executable, "-c", FORKING, IMAGE, PATIENCE_SECS, pool.opener, env=pool.env | CLIENT
    )
    refusal, *kinds = said.splitlines()
    assert "call connect() or local() again" in refusal
    assert (kinds, pool.containers()) == (["succeeded", "renewed"], [])


@pytest.mark.broker
async def test_a_seeded_generator_keeps_its_sequence(pool, new_pool):
    names = [pool.name, new_pool().name]
    before = random.getstate()
    async with longshore.connect(pool.url, names) as client, client.sandbox(creating()):
        pass
    assert random.getstate() == before
