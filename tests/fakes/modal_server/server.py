"""The server: gRPC and HTTP on loopback, on a thread of its own, with a test's controls."""

import asyncio
import socket
import threading
import traceback
from collections import Counter

import grpclib.server
from aiohttp import web
from google.protobuf.message_factory import GetMessageClass
from grpclib import GRPCError, Status
from grpclib.const import Cardinality, Handler
from modal_proto import api_pb2 as api
from modal_proto import task_command_router_pb2 as router

from tests.fakes.modal_server.faults import Faults
from tests.fakes.modal_server.images import Images
from tests.fakes.modal_server.protocol import CREATE_IF_MISSING, jwt, new_id, require
from tests.fakes.modal_server.sandboxes import Sandboxes
from tests.fakes.modal_server.volumes import Volumes

TOKEN = {"x-modal-token-id": "ak-test", "x-modal-token-secret": "as-test"}
ENVIRONMENTS = ("main", "staging")


def _listening():
    listener = socket.create_server(("127.0.0.1", 0))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener, f"http://127.0.0.1:{listener.getsockname()[1]}"


class FakeModal:
    """A context manager. Give `env` to a process before it imports the SDK."""

    def __init__(self, folder):
        self.folder = folder
        self.faults = Faults()
        #: How often each call was made, V2 twins included, and the server's own bugs and gaps.
        self.calls, self.errors = Counter(), []
        self.apps, self.containers, self._answers = {}, set(), {}
        self.volumes, self.images, self.sandboxes = Volumes(self), Images(self), Sandboxes(self)
        (self._grpc_socket, self.url), (self._http_socket, self.http) = _listening(), _listening()
        self.env = {
            "MODAL_SERVER_URL": self.url,
            "MODAL_STREAMS_URL": self.url,
            "MODAL_TOKEN_ID": TOKEN["x-modal-token-id"],
            "MODAL_TOKEN_SECRET": TOKEN["x-modal-token-secret"],
            "MODAL_CONFIG_PATH": str(folder / "modal.toml"),
            "MODAL_DISABLE_API_PROXY": "1",
        }
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)

    def __enter__(self):
        self._thread.start()
        self._await(self._open())
        return self

    def __exit__(self, *_):
        self._await(self._close())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()

    def _await(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(60)

    async def _open(self):
        self._grpc = grpclib.server.Server([self])
        await self._grpc.start(sock=self._grpc_socket)
        app = web.Application(client_max_size=1 << 30)
        app.router.add_put("/blocks/{digest}", self.volumes.put_block)
        app.router.add_get("/downloads/{key}", self.volumes.get_block)
        app.router.add_put("/blobs/{blob}", self.images.put_blob)
        self._web = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
        await self._web.setup()
        await web.SockSite(self._web, self._http_socket).start()

    async def _close(self):
        await self._quiet()
        self._grpc.close()
        await self._web.cleanup()

    async def _quiet(self):
        for gate in self.faults.gates.values():
            gate.set()
        await self.sandboxes.end_all()
        for container in self.containers:
            container.kill()
        await asyncio.gather(*(container.ended for container in self.containers))
        self.containers.clear()

    def reset(self):
        """End all that runs, and forget faults, Sandboxes and counts. Images and files stay."""
        self._await(self._quiet())
        self.faults = Faults()
        for record in (self.calls, self.errors, self.sandboxes.all, self.volumes.written, self._answers):
            record.clear()

    def end(self, reason, *, grace=0.0, commit=True):
        """End every Sandbox for one of Modal's reasons. Without `commit`, its last changes are lost."""

        async def end():
            for sandbox in self.sandboxes.alive():
                sandbox.end(reason, grace=grace, commit=commit)

        self._await(end())

    def files(self, owner, volume="gpurun"):
        """The folder that holds an owner's committed files."""
        return self.volumes.by_name["main", volume].folder / owner

    def environment(self, name):
        require((name or "main") in ENVIRONMENTS, f"Environment '{name}' not found", Status.NOT_FOUND)
        return name or "main"

    async def ClientHello(self, request):
        return api.ClientHelloResponse()

    async def AuthTokenGet(self, request):
        return api.AuthTokenGetResponse(token=jwt("client"))

    async def EnvironmentGetOrCreate(self, request):
        settings = api.EnvironmentSettings(image_builder_version=self.faults.builder_version)
        metadata = api.EnvironmentMetadata(name=self.environment(request.deployment_name), settings=settings)
        return api.EnvironmentGetOrCreateResponse(environment_id=new_id("en"), metadata=metadata)

    async def AppGetOrCreate(self, request):
        key = (self.environment(request.environment_name), request.app_name)
        if key not in self.apps.values() and request.object_creation_type == CREATE_IF_MISSING:
            self.apps[new_id("ap")] = key
        found = [app_id for app_id, other in self.apps.items() if other == key]
        require(found, f"App '{request.app_name}' not found", Status.NOT_FOUND)
        return api.AppGetOrCreateResponse(app_id=found[0])

    def __mapping__(self):
        services = [*api.DESCRIPTOR.services_by_name.values(), *router.DESCRIPTOR.services_by_name.values()]
        return {
            f"/{service.full_name}/{method.name}": Handler(
                lambda stream, method=method: self._serve(method, stream),
                Cardinality.UNARY_STREAM if method.server_streaming else Cardinality.UNARY_UNARY,
                GetMessageClass(method.input_type),
                GetMessageClass(method.output_type),
            )
            for service in services
            for method in service.methods
        }

    async def _serve(self, method, stream):
        request, call = await stream.recv_message(), method.name.removesuffix("V2")
        if method.containing_service.file is api.DESCRIPTOR:
            known = all(stream.metadata.get(name) == value for name, value in TOKEN.items())
            require(known, "Token validation failed", Status.UNAUTHENTICATED)
        self.calls[call] += 1
        faults, key = self.faults, stream.metadata.get("x-idempotency-key")
        faults.strike(call, after=False)
        if faults.idempotent and key in self._answers:
            answer = self._answers[key]
        else:
            # A request that has arrived takes effect even if its client goes away.
            answer = await asyncio.shield(self._answer(method.name, request, faults.gates.get(call)))
            if call == "SandboxCreate":
                self._answers[key] = answer
        faults.strike(call, after=True)
        for message in answer if method.server_streaming else [answer]:
            await stream.send_message(message)

    async def _answer(self, name, request, gate):
        while gate is not None and not gate.is_set():
            await asyncio.sleep(0.01)
        try:
            (part,) = [
                part for part in (self, self.volumes, self.images, self.sandboxes) if hasattr(part, name)
            ]
            return await getattr(part, name)(request)
        except GRPCError:
            raise
        except Exception as error:
            self.errors.append(f"{name}: {traceback.format_exc()}")
            raise GRPCError(Status.UNIMPLEMENTED, f"the test server failed at {name}: {error!r}") from error
