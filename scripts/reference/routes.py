"""Every route, from the gateway's OpenAPI document."""

from pathlib import Path
from typing import Any

from busload.producers.gateway.app import GatewaySettings, create_app
from busload.producers.gateway.data_folder import DataFolder, Owner
from busload.producers.gateway.http.waits import Waits
from busload.store.connection.address import Address
from busload.wire.hosts import AllowedHosts


def routes() -> str:
    groups: dict[str, list[str]] = {}
    for path, operations in _document()["paths"].items():
        for method, operation in operations.items():
            [tag] = operation.get("tags", ["Health"])
            groups.setdefault(tag, []).append(f"- `{method.upper()} {path}`: {operation['description']}")
    return "\n\n".join(f"**{tag}**\n\n" + "\n".join(items) for tag, items in groups.items())


def _document() -> dict[str, Any]:
    """The app is never started, so it touches neither Redis nor its folder."""
    folder = DataFolder(Path("unused"), Owner(id="", redis=""))
    app = create_app(GatewaySettings(Address.parse(None)), folder, AllowedHosts("127.0.0.1", ""), Waits())
    return app._app.openapi()
