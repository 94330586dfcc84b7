from ipaddress import ip_address, ip_network

import pytest
from hypothesis import given
from hypothesis import strategies as st

from patchkiln_sandbox.api import Egress, SandboxUnavailable
from patchkiln_sandbox.docker.egress import NOT_PUBLIC, needs_host_loopback, refused_networks, squid_config


def within(address, networks):
    return any(ip_address(address) in network for network in networks)


@pytest.mark.parametrize(
    "address",
    ["0.0.0.0", "10.1.2.3", "100.127.0.1", "127.9.9.9", "169.254.7.7", "172.31.0.1", "192.168.0.1", "255.255.255.255"],
)
def test_an_ipv4_address_that_is_not_public_is_refused_in_every_disguise(address):
    six_to_four = (0x2002 << 112) + (int(ip_address(address)) << 80)
    for form in (address, f"::{address}", f"64:ff9b::{address}", six_to_four):
        assert within(form, refused_networks([]))


def test_ipv6_addresses_are_refused_unless_public():
    assert all(within(address, refused_networks([])) for address in ["::", "::1", "fd12::1", "fe80::1", "ff02::1"])
    assert not any(within(address, refused_networks([])) for address in ["2001:db8::1", "64:ff9b::198.51.100.1"])


@given(st.data())
def test_listing_a_network_frees_it_and_nothing_else(data):
    near = st.sampled_from(NOT_PUBLIC).flatmap(lambda network: st.ip_addresses(network=network))
    address = data.draw(near)
    hole = ip_network((address, data.draw(st.integers(0, address.max_prefixlen))), strict=False)
    refused = refused_networks([hole])
    assert not within(address, refused)
    other = data.draw(near)
    assert within(other, refused) == (other not in hole)


@pytest.mark.parametrize("setting", ["domains", "private"])
@pytest.mark.parametrize("entry", ["", "a.test\nhttp_access allow all", "a.test\n", "a b", "http://a.test", "::1%a b"])
def test_an_entry_that_is_no_host_is_refused_by_name(setting, entry):
    with pytest.raises(SandboxUnavailable, match=f"network.{setting}"):
        squid_config(Egress(**{setting: (entry,)}), "127.0.0.1:1")


@pytest.mark.parametrize("url", ["socks5://u:hunter2@a.test", "u:hunter2@a.test", "http://u:hunter2/x@a.test"])
def test_a_bad_upstream_is_refused_without_its_password(url):
    with pytest.raises(SandboxUnavailable, match="upstream_proxy") as raised:
        squid_config(Egress(upstream=url), "127.0.0.1:1")
    assert "hunter2" not in str(raised.value)
    assert raised.value.__context__ is None


def test_the_proxy_joins_the_hosts_network_only_for_loopback():
    assert not needs_host_loopback(Egress(private=("10.0.0.0/8", "a.test"), upstream="http://b.test:3128"))
    assert needs_host_loopback(Egress(private=("localhost",)))
    assert needs_host_loopback(Egress(upstream="http://[::1]:3128"))
