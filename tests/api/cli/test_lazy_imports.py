"""JAX takes most of a second to import, so the package and the command line import it on first use."""

import pytest

from processes import REPOSITORY_ROOT, PythonProcess

IMPORT_SCRIPT = """
import sys
import covey

assert "jax" not in sys.modules
print(covey.envs.JaxEnv.__name__, covey.learners.Algorithm.__name__, covey.distributed.Pool.__name__)
"""


def test_import_covey_defers_jax_until_a_subpackage_is_accessed():
    process = PythonProcess("-c", IMPORT_SCRIPT).wait()
    assert process.exit_status == 0, process.stderr
    assert process.stdout.split() == ["JaxEnv", "Algorithm", "Pool"]


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        (["--help"], "Train an agent."),
        (["status", REPOSITORY_ROOT / "tests/stored_runs/format_1/ppo/run"], "96 steps of 192"),
    ],
    ids=["help", "status"],
)
def test_command_imports_neither_jax_nor_ray(arguments, expected_text):
    process = PythonProcess("-X", "importtime", "-m", "covey", *arguments).wait()
    imported_modules = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert process.exit_status == 0, process.stderr
    assert expected_text in process.stdout
    assert "covey.cli.commands" in imported_modules
    assert "jax" not in imported_modules
    assert "ray" not in imported_modules
