"""Secret Manager. As at Google, a machine may read only the secrets that it has been granted."""

import base64
import re

from tests.fakes.gcp.discovery import (
    NUMBER,
    PROJECT,
    Refused,
    check_labels,
    duration,
    found,
    page,
    require,
    serves,
)

_SECRETS = "secretmanager.projects.secrets"


class Secrets:
    def __init__(self, cloud):
        self._cloud = cloud
        self.secrets = {}

    def tick(self):
        self.secrets = {
            name: item for name, item in self.secrets.items() if item["expires"] > self._cloud.now()
        }

    def leftovers(self):
        return list(self.secrets)

    @serves(f"{_SECRETS}.create")
    def create(self, call):
        name = f"{call.path['parent']}/secrets/{call.query['secretId']}"
        require(re.fullmatch(r"[\w-]{1,255}", call.query["secretId"]), "bad secret id")
        require(call.body.get("replication"), "a secret needs a replication policy")
        require(duration(call.body["ttl"]) >= 60, "a secret lives for at least a minute")
        check_labels(call.body["labels"])
        if name in self.secrets:
            raise Refused(409, f"Secret [{name}] already exists.", "alreadyExists")
        resource = {"name": name.replace(PROJECT, NUMBER), "labels": call.body["labels"]}
        expires = self._cloud.now() + duration(call.body["ttl"])
        self.secrets[name] = {"resource": resource, "expires": expires, "versions": [], "readers": []}
        self._cloud.created.append(("secret", name))
        return resource

    @serves(f"{_SECRETS}.get")
    def get(self, call):
        return found(self.secrets, call.path["name"])["resource"]

    @serves(f"{_SECRETS}.list")
    def list(self, call):
        return page([item["resource"] for item in self.secrets.values()], call, "secrets", 2)

    @serves(f"{_SECRETS}.delete")
    def delete(self, call):
        found(self.secrets, call.path["name"])
        del self.secrets[call.path["name"]]
        return {}

    @serves(f"{_SECRETS}.setIamPolicy")
    def set_policy(self, call):
        bindings = call.body["policy"]["bindings"]
        granted = [
            item["members"] for item in bindings if item["role"] == "roles/secretmanager.secretAccessor"
        ]
        found(self.secrets, call.path["resource"])["readers"] = [
            member for some in granted for member in some
        ]
        return call.body["policy"]

    @serves(f"{_SECRETS}.addVersion")
    def add_version(self, call):
        secret = found(self.secrets, call.path["parent"])
        require(len(base64.b64decode(call.body["payload"]["data"])) <= 65536, "a secret holds 64 KiB")
        secret["versions"].append(call.body["payload"])
        self._cloud.created.append(("secret version", call.path["parent"]))
        return {"name": f"{secret['resource']['name']}/versions/{len(secret['versions'])}"}

    def _latest(self, call):
        name, _, version = call.path["name"].partition("/versions/")
        secret = found(self.secrets, name)
        return secret, found({"latest": secret["versions"][-1]} if secret["versions"] else {}, version)

    @serves(f"{_SECRETS}.versions.get")
    def get_version(self, call):
        self._latest(call)
        return {"name": call.path["name"], "state": "ENABLED"}

    @serves(f"{_SECRETS}.versions.access")
    def access(self, call):
        secret, payload = self._latest(call)
        machines = self._cloud.running(secret["resource"]["labels"]["gpurun-job"])
        if call.who != "machine" or not any(
            f"serviceAccount:{m.account}" in secret["readers"] for m in machines
        ):
            raise Refused(403, "Permission 'secretmanager.versions.access' denied", "forbidden")
        return {"name": call.path["name"], "payload": payload}
