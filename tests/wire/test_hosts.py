"""Which Host headers a server with no key answers."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from busload.wire.hosts import AllowedHosts

FOREIGN = [
    "evil.example",
    "evil.example:80",
    "localhost.evil.example",
    "127.0.0.1.evil.example",
    "evil",
    "[",
    ":1",
]


@pytest.mark.parametrize("listening_on", ["127.0.0.1", "localhost", "::1"])
@pytest.mark.parametrize("header", FOREIGN)
def test_on_loopback_a_foreign_name_is_refused(listening_on, header):
    assert not AllowedHosts(listening_on).allow(header)


@pytest.mark.parametrize(
    "header",
    [None, "127.0.0.1:80", "[::1]:80", "10.0.0.7", "LocalHost.:80", "a.localhost", "host.docker.internal"],
)
def test_addresses_and_local_names_are_answered(header):
    assert AllowedHosts("127.0.0.1").allow(header)


@pytest.mark.parametrize("listening_on", ["0.0.0.0", "", "::"])
def test_beyond_loopback_any_name_is_answered(listening_on):
    assert AllowedHosts(listening_on, " ,").allow("api.example")


def test_beyond_loopback_a_list_shuts_out_other_names():
    hosts = AllowedHosts("0.0.0.0", "Gateway, api.example:443,")
    assert list(filter(hosts.allow, ["gateway:8000", "api.example", *FOREIGN])) == [
        "gateway:8000",
        "api.example",
    ]


def test_a_star_allows_every_name():
    assert AllowedHosts("127.0.0.1", "gateway,*").allow("evil.example")


@given(st.text(st.characters(codec="latin-1", exclude_characters="/?#:[")))
def test_no_name_under_a_foreign_domain_is_answered(start):
    assert not AllowedHosts("127.0.0.1").allow(f"{start}.example")


@given(st.text())
def test_any_header_gets_a_verdict(header):
    assert AllowedHosts("127.0.0.1").allow(header) in (True, False)
