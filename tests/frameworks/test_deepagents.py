import pytest
from images import DEBIAN
from langchain_tests.integration_tests import SandboxIntegrationTests

import longshore.blocking
from longshore.integrations.deepagents import LongshoreSandbox


@pytest.fixture(scope="module")
def backend(pool):
    with longshore.blocking.connect_or_local() as client, client.sandbox(DEBIAN) as box:
        yield LongshoreSandbox(box)


@pytest.mark.quick
def test_commands_and_files(backend):
    assert backend.write("/tmp/a/b", "one\n").error is None
    assert backend.edit("/tmp/a/b", "one", "two").error is None
    done = backend.execute("echo {1..2}; cat /tmp/a/b >&2; echo 3; exit 7")
    assert (done.output, done.exit_code) == ("1 2\ntwo\n3\n", 7)
    paths = ["/tmp/a/b", "/tmp/a", "/tmp/c", "/etc/shadow", "b"]
    assert [it.error or it.content for it in backend.download_files(paths)] == [
        b"two\n",
        "is_directory",
        "file_not_found",
        "permission_denied",
        "invalid_path",
    ]


def test_a_command_that_times_out_or_kills_everything_costs_only_itself(backend):
    late = backend.execute("echo begun; sleep 60", timeout=1)
    assert (late.output.split()[0], late.exit_code) == ("begun", 124)
    assert backend.execute("kill -9 -1; sleep 60").exit_code is None
    assert backend.execute("echo alive").output == "alive\n"


# These contradict deepagents' own base class, whatever the backend.
FAIL_EVERYWHERE = {
    "test_glob",
    "test_glob_basic_pattern",
    "test_glob_hidden_files_explicitly",
    "test_glob_with_character_class",
    "test_glob_with_directories",
    "test_glob_with_question_mark",
    "test_write_existing_file_fails",
}


class TestTheirSuite(SandboxIntegrationTests):
    @pytest.fixture(autouse=True)
    def expect_their_own_failures(self, request):
        if request.node.originalname in FAIL_EVERYWHERE:
            request.applymarker(pytest.mark.xfail(strict=True, raises=AssertionError))

    @pytest.fixture(scope="class")
    def sandbox(self, backend):
        return backend
