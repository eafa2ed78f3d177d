import socket
import time


def wait_until(condition, timeout=60, what=None):
    """Return the condition's first truthy value. The timeout is generous: it is there to end a hang."""
    give_up = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > give_up:
            raise AssertionError(f"gave up waiting for {what or condition}")
        time.sleep(0.02)
    return value


def free_port():
    """A port below the kernel's ephemeral range, so no outgoing connection takes it during a restart."""
    while True:
        port = 12000 + time.perf_counter_ns() % 19997
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", port))
            except OSError:
                continue
            return port
