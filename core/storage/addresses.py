"""The guard against server-side request forgery: a URL found in data may lead only to a public address."""

import socket
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from typing import Any

import httpcore2

from mmtool.core.errors import Unreachable

_UNICAST = ip_network("2000::/3")
_NAT64 = ip_network("64:ff9b::/96")
_AZURE_HOST = ip_address("168.63.129.16")
"""A public-looking address that leads to each Azure machine's host agent."""


def is_public(text: str) -> bool:
    """An IPv6 address that embeds an IPv4 address is judged by the embedded one."""
    address = ip_address(text.partition("%")[0])
    if isinstance(address, IPv6Address):
        ipv4 = IPv4Address(int(address) & 0xFFFFFFFF) if address in _NAT64 else address.ipv4_mapped or address.sixtofour
        return is_public(str(ipv4)) if ipv4 else address.is_global and address in _UNICAST and not address.teredo
    is_special = address.is_multicast or address == _AZURE_HOST or address.packed[:3] == b"\xc0\0\0"
    return address.is_global and not is_special


class PublicOnly(httpcore2.SyncBackend):
    """Connects to the exact address that was checked, which prevents DNS rebinding."""

    def connect_tcp(self, host: str, port: int, *args: Any, **kwargs: Any) -> httpcore2.NetworkStream:
        try:
            addresses = [str(record[4][0]) for record in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)]
        except (OSError, UnicodeError) as error:
            raise Unreachable(f"the host {host} is not known") from error
        if not all(map(is_public, addresses)):
            raise Unreachable(f"{host} is not a public address; to fetch it all the same, add --allow-private-urls")
        for address in addresses[:-1]:
            try:
                return super().connect_tcp(address, port, *args, **kwargs)
            except (httpcore2.ConnectError, httpcore2.ConnectTimeout):
                continue
        return super().connect_tcp(addresses[-1], port, *args, **kwargs)
