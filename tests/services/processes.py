import time

import psutil


def wait_for(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)
    return result


def alive(processes):
    def runs(process):
        try:
            # A zombie's other threads may still hold its files.
            ended = process.status() == psutil.STATUS_ZOMBIE and process.num_threads() == 1
            return process.is_running() and not ended
        except psutil.NoSuchProcess:
            return False

    return [process for process in processes if runs(process)]
