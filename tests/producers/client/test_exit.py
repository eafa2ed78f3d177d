"""A client that is used, or closed, while its program exits."""

import subprocess
import sys

import pytest

HALF_READ = """
def rows():
    with busload.Client(URL) as client:
        handle = client.generate("!gate never")
        try:
            yield from handle.stream()
        finally:
            {cleanup}

reader = rows()
print(next(reader).offset)
"""

COLLECTED_ON_THE_CLIENTS_THREAD = """
gc.disable()
cycle = [reader]
cycle.append(cycle)
del reader, cycle

class Id(str):
    def __ne__(self, other):  # the client's thread compares it
        print(current_thread().name, gc.collect() > 0)
        return False

busload.Client(URL).handle(Id("unknown")).forget()
"""

LATE_CALLS = {
    "atexit": "atexit.register(call)",
    "atexit, with asyncio": "atexit.register(lambda: asyncio.run(call_async()))",
    "a thread that outlives the main one": "Thread(target=lambda: (main_thread().join(), call())).start()",
}
CALLS = """
def call():
    with busload.Client(URL) as client:
        print(client.generate("a").result(60).finish_reason)

async def call_async():
    async with busload.AsyncClient(URL) as client:
        print((await (await client.generate("a")).result(60)).finish_reason)

"""


@pytest.fixture(scope="module")
def run(shared_stack):
    shared_stack.cheap("generate")
    url = shared_stack.url.replace("127.0.0.1", "localhost")
    imports = f"import asyncio, atexit, gc, busload\nfrom threading import *\nURL = {url!r}\n"

    def run(program):
        done = subprocess.run(
            [sys.executable, "-c", imports + program], capture_output=True, text=True, timeout=60
        )
        return done.returncode, done.stdout, done.stderr

    return run


def test_a_half_read_generator_that_holds_a_client_lets_its_program_exit(run):
    assert run(HALF_READ.format(cleanup="pass")) == (0, "1\n", "")


@pytest.mark.slow
def test_a_call_from_a_finaliser_at_exit_raises_rather_than_hangs(run):
    status, _, complaint = run(HALF_READ.format(cleanup="handle.cancel()"))
    assert (status, "a finaliser cannot wait for Redis" in complaint) == (0, True)


@pytest.mark.slow
def test_a_client_that_is_collected_on_its_own_thread_stops_no_other(run):
    assert run(HALF_READ.format(cleanup="pass") + COLLECTED_ON_THE_CLIENTS_THREAD) == (
        0,
        "1\nbusload-client True\n",
        "",
    )


@pytest.mark.parametrize("late", LATE_CALLS)
def test_redis_is_reached_by_its_name_after_the_main_thread_has_ended(run, late):
    assert run(CALLS + LATE_CALLS[late]) == (0, "stop\n", "")


JOB_THAT_OUTLIVES_THE_MAIN_THREAD = """
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from busload.producers.jobs import journal
journal._COMMIT_SECONDS = 0
begun, commit_if_due = Event(), journal.Journal._commit_if_due

def later(self):
    begun.set()
    with suppress(RuntimeError), ThreadPoolExecutor(1) as pool:
        while True:  # until the program begins to exit
            pool.submit(int).result()
    commit_if_due(self)

journal.Journal._commit_if_due = later
Thread(target=lambda: print(busload.embed_file({source!r}, {output!r}, url=URL).rows)).start()
begun.wait()
"""


def test_a_job_goes_on_committing_after_the_main_thread_has_ended(run, shared_stack, tmp_path):
    shared_stack.cheap("embed")
    (source := tmp_path / "in.txt").write_text("".join(f"row {n}\n" for n in range(9000)))
    program = JOB_THAT_OUTLIVES_THE_MAIN_THREAD.format(source=str(source), output=str(tmp_path / "out.npy"))
    assert run(program) == (0, "9000\n", "")
