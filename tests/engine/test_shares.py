import os
import subprocess
import sys
import textwrap

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")


def printed(code):
    """In a process of its own, which has no other thread."""
    head = "import os; from opdiff.engine.shares import *; me = os.getpid()\n"
    command = [sys.executable, "-c", head + textwrap.dedent(code)]
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    return subprocess.check_output(command, text=True, env=environment).strip()


def test_results_come_in_order_from_every_process():
    code = """
    found = run_shared([lambda n=n: (n, os.getpid()) for n in range(10)], 3)
    print([n for n, _ in found] == [*range(10)], len({pid for _, pid in found}))
    """
    assert printed(code) == "True 3"


def test_a_share_that_a_child_fails_at_is_done_again_so_that_its_error_shows():
    code = """
    print(run_shared([lambda: 1, lambda: 2 if os.getpid() == me else os._exit(1)], 2))
    try:
        run_shared([lambda: 1, lambda: 1 / 0], 2)
    except ZeroDivisionError:
        print("raised")
    """
    assert printed(code) == "[1, 2]\nraised"


def test_a_process_with_a_thread_is_not_forked():
    code = """
    import threading, time
    print(is_only_thread())
    threading.Thread(target=time.sleep, args=[60], daemon=True).start()
    print(is_only_thread())
    """
    assert printed(code) == "True\nFalse"
