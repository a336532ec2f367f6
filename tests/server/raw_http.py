"""Clients that misbehave in ways that no HTTP library allows."""

import http.client
import json
import socket
from urllib.parse import urlsplit


def connect(url, sent=b""):
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.settimeout(120)
    connection.connect(("127.0.0.1", urlsplit(url).port))
    connection.sendall(sent)
    return connection


def post_head(path, num_bytes):
    return f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {num_bytes}\r\n\r\n".encode()


def request_large_reply(url):
    """A connection on which a finished reply has begun to arrive. At 9 MB, it is more than the system buffers."""
    body = json.dumps({"tokens": [0] * 300_000, "skip_special_tokens": False}).encode()
    connection = connect(url, post_head("/detokenize", len(body)) + body)
    assert connection.recv(12, socket.MSG_PEEK) == b"HTTP/1.1 200"
    return connection


def read_reply(connection, status=200):
    with http.client.HTTPResponse(connection) as response:
        response.begin()
        assert response.status == status
        return response.read()
