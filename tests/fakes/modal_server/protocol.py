"""Small pieces of Modal's wire protocol."""

import base64
import json
import secrets
import string
import time

from grpclib import GRPCError, Status
from modal_proto import api_pb2 as api

CREATE_IF_MISSING = api.OBJECT_CREATION_TYPE_CREATE_IF_MISSING


def new_id(prefix, length=22):
    return f"{prefix}-" + "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(length))


def jwt(subject):
    claims = json.dumps({"sub": subject, "exp": time.time() + 86400}).encode()
    return f"e30.{base64.urlsafe_b64encode(claims).decode().rstrip('=')}.unsigned"


def require(condition, message, status=Status.INVALID_ARGUMENT):
    if not condition:
        raise GRPCError(status, message)


def look_up(table, key, kind):
    require(key in table, f"{kind} '{key}' not found", Status.NOT_FOUND)
    return table[key]
