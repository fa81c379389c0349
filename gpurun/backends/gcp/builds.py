"""Images: built by Cloud Build, once for each content tag, and kept in Artifact Registry."""

from __future__ import annotations

from collections.abc import Callable

from gpurun.backends.base import Settings
from gpurun.backends.gcp.api import Api, Json
from gpurun.backends.gcp.storage import Bucket
from gpurun.core.errors import Interrupted, UnavailableError
from gpurun.core.frozen import frozen
from gpurun.core.text import log_line

#: Seconds that a build may wait for a builder, and may take.
QUEUE, TIMEOUT = 600, 1800
_BUILDS = "cloudbuild.projects.locations.builds"
_REPOSITORIES = "artifactregistry.projects.locations.repositories"
_GOING = ("STATUS_UNKNOWN", "PENDING", "QUEUED", "WORKING")
_PACKAGE = "image"


@frozen
class Registry:
    api: Api
    bucket: Bucket
    settings: Settings
    project: str
    region: str
    #: The owner's prefix in the bucket.
    home: str
    #: Waits for a moment, or raises `Interrupted`.
    pause: Callable[[], None]

    @property
    def _repository(self) -> str:
        return str(self.settings.options.get("repository", "gpurun"))

    @property
    def _resource(self) -> str:
        return f"projects/{self.project}/locations/{self.region}/repositories/{self._repository}"

    @property
    def _image(self) -> str:
        return f"{self.region}-docker.pkg.dev/{self.project.replace(':', '/')}/{self._repository}/{_PACKAGE}"

    @property
    def _builders(self) -> str:
        # A new project has no quota for builds in most regions.
        return f"projects/{self.project}/locations/global"

    def check(self) -> None:
        self.api.find(f"{_REPOSITORIES}.get", name=self._resource)
        self.api.call(f"{_BUILDS}.list", parent=self._builders, pageSize=1)

    def find(self, tag: str) -> str | None:
        """The image by its digest, which nobody can point elsewhere."""
        name = f"{self._resource}/packages/{_PACKAGE}/tags/{tag}"
        found = self.api.find(f"{_REPOSITORIES}.packages.tags.get", name=name)
        return f"{self._image}@{found['version'].rpartition('/')[2]}" if found else None

    def ensure(self, tag: str, upload_context: Callable[[str], None]) -> str:
        """`upload_context` is given an object's name, if the image has to be built."""
        return self.find(tag) or self._build(tag, upload_context)

    def _build(self, tag: str, upload_context: Callable[[str], None]) -> str:
        self._ensure_repository()
        source = f"{self.home}/builds/{tag}.tar.gz"
        upload_context(source)
        self.settings.notify(f"building the image {self._image}:{tag} with Cloud Build")
        build = self._submit(tag, source)
        name = f"{self._builders}/builds/{build['id']}"
        try:
            while (build := self.api.call(f"{_BUILDS}.get", name=name))["status"] in _GOING:
                self.pause()
        except Interrupted:
            self._cancel(name)
            raise
        if build["status"] != "SUCCESS":
            raise self._failure(build)
        return f"{self._image}@{build['results']['images'][0]['digest']}"

    def _submit(self, tag: str, source: str) -> Json:
        image = f"{self._image}:{tag}"
        body = {
            "source": {"storageSource": {"bucket": self.bucket.name, "object": source}},
            "steps": [
                {
                    "name": "gcr.io/cloud-builders/docker",
                    "env": ["DOCKER_BUILDKIT=1"],
                    "args": ["build", "--progress=plain", "--tag", image, "."],
                }
            ],
            "images": [image],
            "tags": ["gpurun", f"gpurun-owner-{self.settings.owner}", f"gpurun-{tag}"],
            "timeout": f"{TIMEOUT}s",
            "queueTtl": f"{QUEUE}s",
            "logsBucket": f"gs://{self.bucket.name}/{self.home}/builds",
            "options": {"logging": "GCS_ONLY"},
        }
        if account := self.settings.options.get("build_service_account"):
            body["serviceAccount"] = f"projects/{self.project}/serviceAccounts/{account}"
        query = {"parent": self._builders, "filter": f'tags="gpurun-{tag}"'}
        over = {build["id"] for build in self.api.items(f"{_BUILDS}.list", "builds", **query) if _over(build)}

        def existing() -> Json | None:
            builds = self.api.items(f"{_BUILDS}.list", "builds", **query)
            return next((b for b in builds if b["id"] not in over and image in b.get("images", ())), None)

        made = self.api.create_nameless(f"{_BUILDS}.create", existing, parent=self._builders, body=body)
        build: Json = made.get("metadata", {}).get("build", made)
        return build

    def _cancel(self, name: str) -> None:
        try:
            self.api.call(f"{_BUILDS}.cancel", name=name, body={"name": name})
        except UnavailableError as error:
            if not _over(self.api.call(f"{_BUILDS}.get", name=name)):
                self.settings.notify(
                    f"the build runs on, for at most {TIMEOUT // 60} minutes: {error.message}"
                )

    def _ensure_repository(self) -> None:
        if self.api.find(f"{_REPOSITORIES}.get", name=self._resource):
            return
        self.settings.notify(f"creating the Artifact Registry repository {self._resource}")
        self.api.create(
            f"{_REPOSITORIES}.create",
            parent=self._resource.rsplit("/", 2)[0],
            repositoryId=self._repository,
            body={"format": "DOCKER", "labels": {"gpurun": "images"}},
        )
        for _ in range(100):
            if self.api.find(f"{_REPOSITORIES}.get", name=self._resource):
                return
            self.pause()
        raise UnavailableError(f"the repository {self._resource} was asked for, but has not appeared")

    def _failure(self, build: Json) -> UnavailableError:
        lines = [build.get("failureInfo", {}).get("detail") or build.get("statusDetail") or ""]
        if log := self.bucket.describe(f"{self.home}/builds/log-{build['id']}.txt"):
            tail = b"".join(self.bucket.read(log, max(0, int(log["size"]) - 8192)))
            lines += [log_line(line)[:300] for line in tail.splitlines()[-25:]]
        return UnavailableError(
            "\n".join([f"the image failed to build ({build['status']}):", *filter(None, lines)]),
            remedy=f"Correct the spec's `images`. The whole log: {build.get('logUrl', 'none')}",
        )


def _over(build: Json) -> bool:
    return build["status"] not in _GOING
