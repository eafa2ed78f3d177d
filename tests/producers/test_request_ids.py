"""The ids that a producer makes, which it draws many at a time."""

import multiprocessing

from busload.kinds.embed import EmbedBody
from busload.producers.submission import Submission


def new_ids():
    return {Submission(EmbedBody(input=["a"])).id for _ in range(201)}


def test_a_forked_child_makes_none_of_its_parents_ids():
    before = new_ids()
    forks = multiprocessing.get_context("fork")
    childs = forks.Queue()
    child = forks.Process(target=lambda: childs.put(new_ids()))
    child.start()
    assert len(before | childs.get(timeout=60) | new_ids()) == 3 * 201
    child.join()
