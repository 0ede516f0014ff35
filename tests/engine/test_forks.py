import os
import subprocess
import sys
import textwrap

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")


def printed(code):
    """In a process of its own, which has no other thread."""
    head = "import os; from opdiff.engine.forks import *; me = os.getpid()\n"
    command = [sys.executable, "-c", head + textwrap.dedent(code)]
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    return subprocess.check_output(command, text=True, env=environment).strip()


def test_results_come_in_order_from_every_process():
    code = """
    found = [*run_forked([lambda n=n: (n, os.getpid()) for n in range(10)], 3)]
    print([n for n, _ in found] == [*range(10)], len({pid for _, pid in found}))
    """
    assert printed(code) == "True 3"


def test_a_share_that_a_child_fails_at_is_done_again_so_that_its_error_shows():
    code = """
    print([*run_forked([lambda n=n: os._exit(1) if n == 3 and os.getpid() != me else n
                        for n in range(6)], 2)])
    try:
        list(run_forked([lambda: 1, lambda: 1 / 0], 2))
    except ZeroDivisionError:
        print("raised")
    """
    assert printed(code) == "[0, 1, 2, 3, 4, 5]\nraised"


def test_results_come_before_the_last_task_ends_and_no_child_outlives_the_reader():
    code = """
    import time
    results = run_forked([lambda: 0, lambda: 1, lambda: 2, lambda: time.sleep(600)], 2)
    print([next(results) for _ in range(3)])
    results.close()
    try:
        os.wait()
    except ChildProcessError:
        print("none")
    """
    assert printed(code) == "[0, 1, 2]\nnone"


def test_a_process_with_a_thread_is_not_forked():
    code = """
    import threading, time
    print(can_fork())
    threading.Thread(target=time.sleep, args=[60], daemon=True).start()
    print(can_fork())
    """
    assert printed(code) == "True\nFalse"


def test_numpys_own_threads_do_not_prevent_a_fork_and_work_after_it():
    code = """
    os.environ["OPENBLAS_NUM_THREADS"] = "2"
    import numpy as np
    def product():
        return int((np.ones((300, 300)) @ np.ones((300, 300)))[0, 0])
    assert product() and can_fork(uses_blas=True) == (len(os.listdir("/proc/self/task")) == 1)
    print(product(), can_fork(), [*run_forked([product] * 4, 2)], product())
    """
    assert printed(code) == "300 True [300, 300, 300, 300] 300"


def test_a_native_thread_that_stays_prevents_a_fork():
    code = """
    import ctypes
    c = ctypes.CDLL(None)
    assert not c.pthread_create(ctypes.byref(ctypes.c_ulong()), None, c.pause, None)
    print(can_fork())
    """
    assert printed(code) == "False"
