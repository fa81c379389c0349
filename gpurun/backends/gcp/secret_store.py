"""A job's secrets in Secret Manager: one secret, readable by the job's machine, gone with the job."""

from __future__ import annotations

import base64
import json
import math
from collections.abc import Mapping

from gpurun.backends.gcp.api import Api
from gpurun.core.errors import UsageError

_SECRETS = "secretmanager.projects.secrets"
_LIMIT = 64 << 10


def secret_name(project: str, job: str) -> str:
    return f"projects/{project}/secrets/{job}"


def payload(secrets: Mapping[str, str]) -> bytes:
    data = json.dumps(dict(secrets)).encode()
    if len(data) > _LIMIT:
        raise UsageError(
            f"`secrets` and `pass_env` take {len(data)} bytes, and Secret Manager holds {_LIMIT}",
            remedy="Hand large values to the job as `inputs`.",
        )
    return data


def store(
    api: Api,
    project: str,
    job: str,
    data: bytes,
    labels: Mapping[str, str],
    seconds: float,
    reader: str | None,
) -> None:
    """Google deletes it after `seconds`, whatever becomes of the client."""
    name = secret_name(project, job)
    body = {"replication": {"automatic": {}}, "labels": labels, "ttl": f"{math.ceil(seconds)}s"}
    secret = api.create(f"{_SECRETS}.create", parent=f"projects/{project}", secretId=job, body=body)
    # Google names the secret by the project's number, which also names the default service account.
    number = (secret or api.call(f"{_SECRETS}.get", name=name))["name"].split("/")[1]
    member = f"serviceAccount:{reader or f'{number}-compute@developer.gserviceaccount.com'}"
    # Not even a project's editors may read a secret without this.
    policy = {"bindings": [{"role": "roles/secretmanager.secretAccessor", "members": [member]}]}
    api.call(f"{_SECRETS}.setIamPolicy", resource=name, body={"policy": policy})
    api.create_nameless(
        f"{_SECRETS}.addVersion",
        lambda: api.find(f"{_SECRETS}.versions.get", name=f"{name}/versions/latest"),
        parent=name,
        body={"payload": {"data": base64.b64encode(data).decode()}},
    )


def delete(api: Api, project: str, job: str) -> None:
    api.find(f"{_SECRETS}.delete", name=secret_name(project, job))


def check(api: Api, project: str) -> None:
    api.call(f"{_SECRETS}.list", parent=f"projects/{project}", pageSize=1)
