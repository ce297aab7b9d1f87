import subprocess
import sys

from tests.support.system import eventually, is_running


def test_what_the_controller_runs_dies_with_it_even_if_it_is_killed():
    program = (
        "from orchestrator.bench.programs import run_tethered\n"
        "run_tethered(['sh', '-c', 'sleep 600 & echo $!; wait'], {}, 1, lambda: True)"
    )
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as controller:
        grandchild = int(controller.stdout.readline())
        assert is_running(grandchild)
        controller.kill()
    eventually(lambda: not is_running(grandchild))
