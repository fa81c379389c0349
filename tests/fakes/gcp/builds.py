"""Cloud Build and Artifact Registry. A Dockerfile is read, not run: a step that says `exit N` fails."""

import hashlib
import io
import re
import tarfile
import uuid

from tests.fakes.gcp.discovery import PROJECT, Refused, check_labels, duration, found, page, require, serves
from tests.fakes.gcp.storage import BUCKET

_BUILDS = "cloudbuild.projects.locations.builds"
_REPOSITORIES = "artifactregistry.projects.locations.repositories"


class Builds:
    def __init__(self, cloud):
        self._cloud = cloud
        self.builds, self.repositories, self.tags = {}, {}, {}
        #: The files of each image's context, by the image's name with its digest.
        self.images = {}
        #: While set, builds stay at work.
        self.slow = False
        self._limits = {}

    def leftovers(self):
        return [name for name, build in self.builds.items() if build["status"] in ("QUEUED", "WORKING")]

    def has_image(self, image):
        return image in self.images or image.startswith("docker.io/")

    def tick(self):
        for name in self.leftovers():
            build = self.builds[name]
            if self._cloud.now() > self._limits[name]:
                build["status"] = "TIMEOUT"
            elif build["status"] == "QUEUED":
                build["status"] = "WORKING"
            elif not self.slow:
                self._finish(build)

    def _finish(self, build):
        packed = self._cloud.storage.objects[build["source"]["storageSource"]["object"]].data
        with tarfile.open(fileobj=io.BytesIO(packed), mode="r:gz") as tar:
            files = {member.name: tar.extractfile(member).read() for member in tar}
        (image,) = build["images"]
        region, project, repository, package, tag = re.fullmatch(
            r"([\w-]+)-docker\.pkg\.dev/([^/]+)/([^/]+)/([^:]+):(\w+)", image
        ).groups()
        parent = f"projects/{project}/locations/{region}/repositories/{repository}"
        failing = re.search(r"(?m)^RUN .*\bexit [1-9].*", files["Dockerfile"].decode())
        problem = (
            f"ERROR: {failing[0]}" if failing else parent not in self.repositories and "no such repository"
        )
        log = f"{build['logsBucket'].split('/', 3)[3]}/log-{build['id']}.txt"
        self._cloud.storage.write(log, f"starting build\n{problem or 'DONE'}\n".encode())
        if problem:
            build |= {
                "status": "FAILURE",
                "failureInfo": {"type": "USER_BUILD_STEP", "detail": "step 0 failed"},
            }
            return
        digest = "sha256:" + hashlib.sha256(packed + build["id"].encode()).hexdigest()
        self.images[f"{image.rpartition(':')[0]}@{digest}"] = files
        self.tags[f"{parent}/packages/{package}/tags/{tag}"] = (
            f"{parent}/packages/{package}/versions/{digest}"
        )
        build |= {"status": "SUCCESS", "results": {"images": [{"name": image, "digest": digest}]}}

    @serves(f"{_BUILDS}.create")
    def create(self, call):
        build, source = call.body, call.body["source"]["storageSource"]
        if not call.path["parent"].endswith("/global"):
            raise Refused(
                400, "due to quota restrictions, cannot run builds in this region", "failedPrecondition"
            )
        require(
            source["bucket"] == BUCKET and source["object"] in self._cloud.storage.objects, "no such source"
        )
        require(all(re.fullmatch(r"\w[\w.-]{0,127}", tag) for tag in build["tags"]), "bad build tag")
        require(not any(image.startswith("gcr.io") for image in build["images"]), "gcr.io takes no writes")
        require("$" not in str(build["steps"]), "a dollar sign in a step is a substitution")
        require(build["images"][0] in build["steps"][0]["args"], "the build does not make its image")
        require(build["logsBucket"].startswith(f"gs://{BUCKET}/"), "no such bucket for logs")
        account = build.get("serviceAccount", f"projects/{PROJECT}/serviceAccounts/")
        require(account.startswith(f"projects/{PROJECT}/serviceAccounts/"), "bad service account")
        build |= {"id": str(uuid.uuid4()), "status": "QUEUED", "logUrl": "https://console.example/build"}
        name = f"{call.path['parent']}/builds/{build['id']}"
        self.builds[name], self._limits[name] = build, self._cloud.now() + duration(build["timeout"])
        self._cloud.created.append(("build", build["images"][0]))
        return {"name": f"operations/{build['id']}", "metadata": {"build": build}}

    @serves(f"{_BUILDS}.get")
    def get(self, call):
        return found(self.builds, call.path["name"])

    @serves(f"{_BUILDS}.list")
    def list(self, call):
        tag = re.fullmatch(r'tags="(.+)"', call.query.get("filter", 'tags="gpurun"'))[1]
        return page(
            [build for build in reversed(self.builds.values()) if tag in build["tags"]], call, "builds", 2
        )

    @serves(f"{_BUILDS}.cancel")
    def cancel(self, call):
        build = found(self.builds, call.path["name"])
        if call.path["name"] not in self.leftovers():
            raise Refused(400, "the build has finished", "failedPrecondition")
        build["status"] = "CANCELLED"
        return build

    @serves(f"{_REPOSITORIES}.create")
    def create_repository(self, call):
        name = f"{call.path['parent']}/repositories/{call.query['repositoryId']}"
        require(call.body["format"] == "DOCKER", "images need a Docker repository")
        check_labels(call.body["labels"])
        if name in self.repositories:
            raise Refused(409, "the repository already exists", "alreadyExists")
        self.repositories[name] = {"name": name, **call.body}
        self._cloud.created.append(("repository", name))
        return {"name": f"{call.path['parent']}/operations/{uuid.uuid4()}"}

    @serves(f"{_REPOSITORIES}.get")
    def get_repository(self, call):
        return found(self.repositories, call.path["name"])

    @serves(f"{_REPOSITORIES}.packages.tags.get")
    def get_tag(self, call):
        return {"name": call.path["name"], "version": found(self.tags, call.path["name"])}
