"""Which pages and names a server admits, told by the headers that a browser would send."""

import asyncio

import httpx
import pytest

from lockstep.cli.serve import read_settings
from lockstep.frontend.frontend import Frontend
from lockstep.protocol.errors import SettingsError
from lockstep.server.app import build_app, endpoints
from lockstep.server.service import Service

FRONT_END = "https://chat.example.com"
PREFLIGHT = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization, x-api-key"}
PASSED = 503  # The server under test is still starting, so this is what its routes answer.


def ask(headers, flags="", method="POST", path="/flush_cache", environment=None):
    settings, frontend_settings, server_settings = read_settings(["toy", *flags.split()], environment or {})

    async def send():
        service = Service(Frontend(settings, frontend_settings), server_settings, "toy")
        transport = httpx.ASGITransport(build_app(service, endpoints(with_metrics=False)))
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost:30000") as http:
            return await http.request(method, path, headers=headers)

    return asyncio.run(send())


@pytest.mark.parametrize(
    "origin",
    [
        "https://other.example",
        "null",
        "",
        "http://localhost:3000",
        "http://localhost",
        "http://localhost:30000.other.example",
        "http://localhost.other.example:30000",
        "http://other.example@localhost:30000",
        "http://app.localhost:30000",
        "chrome-extension://localhost:30000",
    ],
)
def test_a_foreign_origin_is_refused(origin):
    refused = ask({"Origin": origin})
    assert refused.status_code == 403
    assert "--cors-origins" in refused.json()["message"]
    assert "access-control-allow-origin" not in refused.headers


def test_every_route_is_guarded():
    for endpoint in endpoints(with_metrics=False):
        for headers in ({"Origin": "https://other.example"}, {"Host": "other.example:30000"}):
            assert ask(headers, method=endpoint.methods[0], path=endpoint.paths[0]).status_code == 403


@pytest.mark.parametrize(
    ("host", "origin", "flags"),
    [
        ("localhost:30000", "http://localhost:30000", ""),
        ("127.0.0.1:30000", "http://localhost:30000", ""),
        ("[::1]:30000", "http://[::1]:30000", "--host ::1"),
        ("LOCALHOST.:8080", "http://localhost.:8080", ""),  # A forwarded port.
        ("llm.localhost", "http://llm.localhost", ""),
        ("gpu7:30000", "http://gpu7:30000", "--host 0.0.0.0"),
        ("gpu7:30000", "http://gpu7:30000", "--host ::"),
        ("llm.example.com", "https://llm.example.com", "--allowed-hosts LLM.example.com"),
        ("llm.example.com:443", "https://llm.example.com", "--allowed-hosts a,*.example.com"),
        ("10.1.2.3:30000", "http://10.1.2.3:30000", "--host 0.0.0.0 --allowed-hosts llm.example.com"),
        ("127.0.0.1:30000", "http://llm.lan", "--cors-origins http://llm.lan:80/"),  # A proxy that rewrites Host.
    ],
)
def test_the_servers_own_page_and_programs_pass(host, origin, flags):
    assert ask({"Host": host, "Origin": origin}, flags).status_code == PASSED
    assert ask({"Host": host}, flags).status_code == PASSED


def test_the_page_passes_behind_a_tls_proxy_that_rewrites_host():
    assert ask({"Origin": "https://llm.example.com", "Sec-Fetch-Site": "same-origin"}).status_code == PASSED


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("other.example", ""),
        ("other.example", "--host localhost"),
        ("other.example", "--host ::1"),
        ("other.example", "--host 127.0.0.2"),
        ("127.0.0.1.other.example", ""),
        ("localhost.other.example", ""),
        ("notlocalhost", ""),
        ("other.example/.localhost", ""),
        ("other.example", "--host 0.0.0.0 --allowed-hosts llm.example.com"),
        ("badexample.com", "--allowed-hosts *.example.com"),
    ],
)
def test_a_rebound_name_is_refused(name, flags):
    headers = {"Host": f"{name}:30000", "Origin": f"http://{name}:30000", "Sec-Fetch-Site": "same-origin"}
    refused = ask(headers, flags)
    assert refused.status_code == 403
    assert "--allowed-hosts" in refused.json()["message"]


@pytest.mark.parametrize(
    ("path", "headers", "status"),
    [
        ("/flush_cache", {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Mode": "no-cors"}, 403),
        ("/flush_cache", {"Sec-Fetch-Site": "same-site", "Sec-Fetch-Mode": "navigate"}, 403),
        ("/flush_cache", {"User-Agent": "Mozilla/5.0"}, 403),
        ("/flush_cache", {"Referer": "http://other.example/"}, 403),
        ("/health_generate", {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Mode": "no-cors"}, 403),
        ("/flush_cache", {"User-Agent": "Mozilla/5.0", "Sec-Fetch-Site": "none"}, PASSED),  # The address was typed.
        ("/flush_cache", {"User-Agent": "curl/8"}, PASSED),
        ("/", {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Mode": "navigate"}, 200),
        ("/", {"User-Agent": "Mozilla/5.0"}, 200),
    ],
)
@pytest.mark.parametrize("method", ["GET", "HEAD"])
def test_images_and_links_change_nothing(method, path, headers, status):
    assert ask(headers, method=method, path=path).status_code == status


@pytest.mark.parametrize("origins", [FRONT_END, f"app://notes {FRONT_END}/", "https://*.example.com,app://notes", "*"])
def test_an_admitted_front_end_gets_through_its_preflight_and_can_read_every_answer(origins):
    flags = f"--api-key secret --cors-origins {origins}"
    preflight = ask({"Origin": FRONT_END} | PREFLIGHT, flags, "OPTIONS", "/v1/chat/completions")
    assert preflight.status_code == 200
    assert preflight.headers["access-control-allow-headers"] == "authorization, x-api-key"
    without_key = ask({"Origin": FRONT_END, "Sec-Fetch-Site": "cross-site"}, flags)
    with_key = ask({"Origin": FRONT_END, "Authorization": "Bearer secret"}, flags)
    assert (without_key.status_code, with_key.status_code) == (401, PASSED)
    for response in (preflight, without_key, with_key):
        assert response.headers["access-control-allow-origin"] == FRONT_END


@pytest.mark.parametrize("origin", ["https://chat.example.com.other.example", "https://chatxexample.com", "null"])
def test_admitting_one_origin_admits_no_other(origin):
    assert ask({"Origin": origin} | PREFLIGHT, f"--cors-origins {FRONT_END}", "OPTIONS").status_code == 403


@pytest.mark.parametrize(
    "flags",
    [
        "--cors-origins chat.example.com",
        "--cors-origins https://chat.example.com/app",
        "--cors-origins null",
        "--allowed-hosts https://llm.example.com",
        "--allowed-hosts llm.example.com:8443",
    ],
)
def test_a_value_that_could_never_match_is_an_error(flags):
    with pytest.raises(SettingsError, match=flags.split()[0]):
        read_settings(["toy", *flags.split()], {})


def test_keys_come_from_the_environment_unless_a_flag_gives_them():
    environment = {"LOCKSTEP_API_KEY": "user-key\n", "LOCKSTEP_ADMIN_API_KEY": "admin-key"}

    def status(key, path, flags=""):
        return ask({"Authorization": f"Bearer {key}"}, flags, "GET", path, environment).status_code

    assert [status(key, "/v1/models") for key in ("user-key", "admin-key")] == [PASSED, 401]
    assert [status(key, "/flush_cache") for key in ("user-key", "admin-key")] == [401, PASSED]
    assert [status(key, "/v1/models", "--api-key given") for key in ("user-key", "given")] == [401, PASSED]
    assert "-key" not in repr(read_settings(["toy"], environment))
    with pytest.raises(SettingsError, match="LOCKSTEP_API_KEY is empty"):
        read_settings(["toy"], {"LOCKSTEP_API_KEY": ""})
