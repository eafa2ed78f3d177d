import json

from busload.store import keys


def test_readers_skip_what_a_later_release_registers(stack, client):
    stack.cheap()
    entry = json.loads(stack.redis.client.hget(keys.CATALOG, "busload.embed.cheap"))
    versions = {name: version | {"colour": "red"} for name, version in entry["versions"].items()}
    later = {
        "busload.embed.cheap": entry | {"versions": versions, "colour": "red"},
        "busload.paint.cheap": {"versions": {"f": {"kind": "paint"}}, "current": "f"},
        "busload.paint.": {"alias_of": "cheap"},
    }
    stack.redis.client.hset(keys.CATALOG, mapping={queue: json.dumps(each) for queue, each in later.items()})

    assert client.embed("a bus").result(60).model == "cheap"
    assert list(stack.survey().queues) == ["busload.embed.cheap"]
    assert stack.run("status").returncode == 0
