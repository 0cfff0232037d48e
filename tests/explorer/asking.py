"""Requests to a running explorer, as its page makes them."""

import json
from http.client import HTTPConnection
from urllib.parse import urlencode, urlsplit


def send(address, method, path, body=None, **headers):
    connection = HTTPConnection(urlsplit(address).netloc)
    connection.request(method, f"{path}?{urlsplit(address).query}", body, headers)
    response = connection.getresponse()
    return response.status, response.read()


def ask(address, question, **state):
    status, body = send(address, "POST", f"/api/{question}", urlencode(state, doseq=True))
    assert status == 200
    return json.loads(body)
