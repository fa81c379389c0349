"""Which Modal workspace objects are ours, and the handles to them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from gpurun.backends.base import Finding
from gpurun.backends.modal import sdk
from gpurun.core.errors import GpurunError, UnavailableError

if TYPE_CHECKING:
    import modal

DEFAULT_NAME = "gpurun"
#: Seconds for the first answer. A user is waiting, and the SDK would try to connect for a minute.
GREETING = 20.0


class Account:
    """Only `create=True` makes anything, so `doctor` and `gc` leave an unused workspace as it is."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self.app_name: str = options.get("app", DEFAULT_NAME)
        self.volume_name: str = options.get("volume", DEFAULT_NAME)
        self.environment: str | None = options.get("environment")
        self._app: modal.App | None = None
        self._volume: modal.Volume | None = None

    def greet(self) -> None:
        """Prove that the service answers, takes the credentials and has the environment."""

        def hello() -> None:
            import modal

            modal.Client.from_env().hello()
            if self.environment:
                try:
                    modal.Environment.from_name(self.environment).hydrate()
                except modal.exception.NotFoundError as error:
                    raise UnavailableError(
                        f"the Modal workspace has no environment {self.environment!r}",
                        remedy="`modal environment list` shows those that it has.",
                    ) from error

        sdk.ask("reach Modal", hello, GREETING)

    def app(self, *, create: bool = False) -> modal.App | None:
        def look_up() -> modal.App | None:
            import modal

            try:
                return modal.App.lookup(
                    self.app_name, environment_name=self.environment, create_if_missing=create
                )
            except modal.exception.NotFoundError:
                if create:
                    raise
                return None

        if self._app is None:
            self._app = sdk.ask(f"look up the Modal app {self.app_name}", look_up)
        return self._app

    def volume(self, *, create: bool = False) -> modal.Volume | None:
        def look_up() -> modal.Volume | None:
            import modal

            # Version 1 slows down beyond five writers, and cannot be committed from inside a Sandbox.
            volume = modal.Volume.from_name(
                self.volume_name, environment_name=self.environment, create_if_missing=create, version=2
            )
            try:
                return volume.hydrate()
            except modal.exception.NotFoundError:
                if create:
                    raise
                return None
            except modal.exception.InvalidError as error:
                raise UnavailableError(
                    f"the Modal volume {self.volume_name} cannot be used: {error}",
                    remedy="Set the `volume` option to a new name, or to a version 2 volume.",
                ) from error

        if self._volume is None:
            self._volume = sdk.ask(f"look up the Modal volume {self.volume_name}", look_up)
        return self._volume

    def findings(self) -> list[Finding]:
        """Each check needs the one before it, so the list ends at the first that fails."""

        def version() -> str:
            found = sdk.installed()
            return f"modal {found}" + ("" if found == sdk.TESTED else f"; gpurun is tested with {sdk.TESTED}")

        def account() -> str:
            self.greet()
            return "Modal accepts the credentials" + (f" for {self.environment}" if self.environment else "")

        def presence(name: str, handle: object) -> str:
            return f"{name} exists" if handle is not None else f"{name} will be created by the first run"

        checks: dict[str, Callable[[], str]] = {
            "SDK": version,
            "account": account,
            "app": lambda: presence(self.app_name, self.app()),
            "volume": lambda: presence(self.volume_name, self.volume()),
        }
        found = []
        for subject, check in checks.items():
            try:
                found.append(Finding(subject, True, check()))
            except GpurunError as error:
                found.append(Finding(subject, False, error.message, error.remedy))
                break
        return found
