"""Redis URLs. They are only parsed: nothing here opens a connection."""

from dataclasses import replace
from urllib.parse import quote

import pytest
from hypothesis import strategies as st
from kombu.utils.url import url_to_parts

import busload
from busload.errors import ConfigurationError
from busload.store.connection.address import Address
from tests.fuzz.fuzzing import fuzz, spliced

SECRET = "confidential"
SYNTAX = [*":/@?#&=%[].-0 \t\n\\", "%00", "%ff", "é", "＃", "99999", "db=", "password=", "a" * 64]
SYNTAX += [",", ";", "&master=", "&tls=true", "&min_replicas="]
URLS = [
    "redis://127.0.0.1:6390/0",
    "redis://user:word@localhost/1",
    "redis://[::1]:1?db=2&password=word",
    "rediss://localhost/3?ssl_cert_reqs=none&ssl_ca_certs=ca.pem",
    "unix://:word@/a.sock?db=4",
    "redis+socket:///a.sock?virtual_host=5",
    "redis://localhost?min_replicas=1",
    "sentinel://user:word@localhost:1,[::1]:2,127.0.0.1/6?master=main&min_replicas=1",
    "sentinel://localhost?master=main&sentinel_password=word&tls=true&ssl_cert_reqs=none",
]

# The environment hands over a byte that is not UTF-8 as half a surrogate pair.
urls = spliced(st.sampled_from(URLS).map(str.encode), [piece.encode() for piece in SYNTAX]).map(
    lambda url: url.decode(errors="surrogateescape")
)
noise = st.lists(st.sampled_from(SYNTAX), max_size=3).map("".join)
TEMPLATES = [
    "redis://:{}@localhost/1",
    "rediss://user:{}@[::1]:1?db=1",
    "unix://:{}@/a.sock",
    "redis://?password={}",
    "sentinel://:{}@localhost:1,localhost:2/1?master=main",
    "sentinel://user:{0}@localhost?sentinel_password={0}&master=main",
]
templates = st.sampled_from(TEMPLATES)


@fuzz(url=urls)
def test_any_url_is_refused_or_names_one_possible_place_to_us_and_to_celery(url):
    try:
        address = Address.parse(url)
    except ConfigurationError:
        return
    assert address.db >= 0
    assert "\0" not in (address.path or "")
    assert address.host.encode("idna")  # as the socket module will

    if address.sentinels:
        again = Address.parse(str(address))
        assert (again.master, again.db) == (address.master, address.db)
        assert [at.location for at in again.sentinels] == [at.location for at in address.sentinels]
        assert all(at.host.encode("idna") for at in address.sentinels)
        address = replace(address, sentinels=())

    again = Address.parse(address.celery_url)
    assert (str(again), again.username, again.password) == (str(address), address.username, address.password)
    celerys = url_to_parts(address.celery_url)
    assert (celerys.username, celerys.password) == (address.username, address.password)
    assert address.path or (celerys.hostname, celerys.port) == (address.host, address.port)


@fuzz(template=templates, password=st.text(min_size=1) | noise.filter(bool))
def test_any_password_that_is_percent_encoded_is_read_back(template, password):
    assert Address.parse(template.format(quote(password, safe=""))).password == password


@fuzz(
    template=templates | st.just("sentinel://localhost?master=main&sentinel_password={}"),
    before=noise,
    after=noise,
)
def test_a_password_that_is_not_percent_encoded_is_never_shown(template, before, after):
    try:
        address = Address.parse(template.format(before + SECRET + after))
        shown = f"{address} {address!r}"
    except ConfigurationError as error:
        shown = error.message
    assert SECRET not in shown


@pytest.mark.parametrize(
    "url",
    [
        f"unix://:/{SECRET}@/a.sock",
        f"redis://:@{SECRET}/@localhost?db=1",
        f"redis://:@{SECRET}?password=@localhost",
        "redis://localhost/-1",
        "redis://local..host",
        "redis://local host",
        "redis://:\udcff@localhost",
        "unix:///a%00.sock",
        "unix:run/a.sock",
    ],
    ids=ascii,
)
def test_a_url_that_would_show_its_password_or_fail_later_is_refused(url):
    with pytest.raises(ConfigurationError, match="percent-encode the password"):
        Address.parse(url)


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("redis://localhost?min_replica=1", "unknown or repeated option"),
        ("redis://localhost?tls=true", "begin it with rediss://"),
        ("redis://localhost?ssl_ca_certs=ca.pem", "begin it with rediss://"),
        ("redis://localhost?master=main", "unknown or repeated option"),
        ("redis://localhost?min_replicas=1&min_replicas=0", "unknown or repeated option"),
        ("redis://localhost?min_replicas", "must be a whole number"),
        ("redis://localhost?db=", "db in the Redis URL is empty"),
        ("redis://localhost/1?db=2", "cannot be read"),
        ("redis://localhost/one", "cannot be read"),
        ("redis://localhost/1/2", "cannot be read"),
        ("rediss://localhost?ssl_ca_cert=ca.pem", "unknown or repeated option"),
        ("rediss://localhost?ssl_certfile=", "ssl_certfile in the Redis URL is empty"),
        ("rediss://localhost?ssl_check_hostname=flase", "true or false"),
        ("unix:///a.sock?Db=1", "unknown or repeated option"),
        ("sentinel://localhost?master=main&db=1", "unknown or repeated option"),
        ("sentinel://localhost?master=main&tls=true&ssl_ca_certs=", "is empty"),
    ],
)
def test_an_option_that_would_go_unheeded_is_refused(url, words):
    with pytest.raises(ConfigurationError, match=words):
        busload.Client(url)


def test_an_at_sign_in_a_sockets_path_or_in_the_query_is_no_login():
    assert Address.parse("unix://:word@/run/redis@1/a.sock").path == "/run/redis@1/a.sock"
    assert Address.parse("redis://user@localhost?password=a@b").password == "a@b"


def test_a_sentinel_url_keeps_the_sentinels_login_apart_from_the_primarys():
    address = Address.parse(
        "sentinel://app:a%40b@localhost:1,[::1]/2?master=main&min_replicas=1"
        "&sentinel_username=watcher&sentinel_password=c%26d&tls=true&ssl_ca_certs=ca.pem"
    )
    assert str(address) == "sentinel://localhost:1,[::1]:26379/2?master=main"
    assert (address.username, address.password, address.min_replicas) == ("app", "a@b", 1)
    assert {(at.username, at.password, at.db) for at in address.sentinels} == {("watcher", "c&d", 0)}
    assert {at.tls["ssl_ca_certs"] for at in (address, *address.sentinels)} == {"ca.pem"}


@pytest.mark.parametrize(
    ("rest", "words"),
    [
        ("localhost:1", "needs ?master=NAME"),
        ("localhost:1?master=a+b", "needs ?master=NAME"),
        ("localhost:1?master=main&min_replica=1", "unknown or repeated option"),
        (f"localhost:1?master=main&sentinel_password=a&{SECRET}", "unknown or repeated option"),
        ("localhost:1?master=main&min_replicas=-1", "must be a whole number"),
        ("localhost:1?master=main&min_replicas=", "must be a whole number"),
        ("localhost:1?master=main&tls=yes", "tls=true or tls=false"),
        ("localhost:1?master=main&ssl_ca_certs=ca.pem", "need tls=true"),
        ("localhost:1,,localhost:2?master=main", "HOST:PORT[,HOST:PORT...]"),
        (f"localhost:1;sentinel://:{SECRET}@localhost:2?master=main", "HOST:PORT[,HOST:PORT...]"),
    ],
)
def test_a_bad_sentinel_url_is_explained_without_its_passwords(rest, words):
    with pytest.raises(ConfigurationError) as raised:
        Address.parse(f"sentinel://:{SECRET}@{rest}")
    assert words in raised.value.message
    assert SECRET not in raised.value.message
