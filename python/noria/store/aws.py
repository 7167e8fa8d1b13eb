"""Credentials and settings for the core's S3 client, as botocore finds them."""

import contextlib
import math
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from botocore import exceptions
from botocore.configprovider import ConfiguredEndpointProvider
from botocore.credentials import Credentials, RefreshableCredentials
from botocore.httpsession import get_cert_path
from botocore.session import Session

from noria import _core
from noria._core import BadInput, Error, Retryable
from noria.store.buckets import Access
from noria.store.calls import fields, serve

_KEYS = "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"
_GATEWAY_KEY_PREFIX = "HFAK"
_METADATA_PROVIDERS = "container-role", "iam-role"


class AwsAccount:
    """Raises BadInput if it finds no credentials for the URL."""

    def __init__(self, url: str) -> None:
        self._url = _core.BucketUrl.parse(url).url
        self._source = "the AWS settings"
        with self._explained():
            self._session = _new_session()
            self._credentials = self._find_credentials(self._session)
            profile = self._session.get_scoped_config()
            self._settings = self._location(profile) | _transfer_settings(profile)
        method = self._credentials.method
        self._source = {
            "env": "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY",
            **dict.fromkeys(_METADATA_PROVIDERS, "this machine's metadata service"),
        }.get(method, f"the AWS profile {self._session.profile or 'default'}")

    def open(self) -> _core.Bucket:
        return _core.S3Settings.parse(self._url, self._variables()).open(self._source, self._renew_in_s(), self)

    def access(self) -> Access:
        """Only the credentials that the bucket sees, never those that a role is assumed with."""
        _core.S3Settings.parse(self._url, variables := self._variables())
        bundle = variables.pop("AWS_CA_BUNDLE", None)
        return Access(variables, {"AWS_CA_BUNDLE": _authorities(bundle)} if bundle else {}, self._expires_at())

    def _find_credentials(self, session: Session) -> Any:
        if credentials := session.get_credentials():
            return credentials
        raise BadInput(
            f"there are no credentials for {self._url}: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or set up the "
            f"AWS profile {session.profile or 'default'}; NORIA_AWS_METADATA=1 takes an instance's or container's role"
        )

    def _location(self, profile: dict[str, Any]) -> dict[str, str]:
        endpoint = ConfiguredEndpointProvider(self._session.full_config, profile, "s3").provide()
        return {
            "AWS_ENDPOINT_URL": endpoint or _s3_section(profile).get("endpoint_url", ""),
            "AWS_REGION": self._session.get_config_variable("region"),
            **_s3_setting(profile, "addressing_style"),
        }

    def _variables(self) -> dict[str, str]:
        variables = dict(zip(_KEYS, self._keys(), strict=True)) | self._settings
        return {name: value.strip() for name, value in variables.items() if value.strip()}

    def _keys(self) -> list[str]:
        with self._explained():
            keys = self._credentials.get_frozen_credentials()
        return [(text or "").strip() for text in (keys.access_key, keys.secret_key, keys.token)]

    def _expires_at(self) -> float | None:
        # botocore has no public name for it. `aws configure export-credentials` reads this one too.
        expiry = getattr(self._credentials, "_expiry_time", None)
        return expiry.timestamp() if expiry else None

    def _renew_in_s(self) -> float:
        """botocore renews in the last 15 minutes, in which the core thus asks several times."""
        return max(1, ((self._expires_at() or math.inf) - time.time()) / 2)

    def _serve(self, call: _core.Call) -> None:
        serve(call, lambda *_: fields(self._renew()))

    def _renew(self) -> list[str]:
        if not isinstance(self._credentials, RefreshableCredentials):
            # Something may have written new ones to their file.
            with self._explained(), contextlib.suppress(BadInput):
                self._credentials = self._find_credentials(_new_session())
        return [*self._keys(), str(self._renew_in_s())]

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Error:
            raise
        except Exception as error:
            raise _as_error(error, f"cannot get the credentials for {self._url} from {self._source}") from None


class GatewayAccount(AwsAccount):
    """For an hf:// URL. It takes only the Hub's own keys, and neither endpoint nor region."""

    def _find_credentials(self, session: Session) -> Any:
        if credentials := gateway_keys():
            return credentials
        raise BadInput(f"there are no keys for the S3 gateway of {self._url}")

    def _location(self, profile: dict[str, Any]) -> dict[str, str]:
        return {"NORIA_HF_S3_ENDPOINT": _variable("NORIA_HF_S3_ENDPOINT")}


def gateway_keys() -> Any:
    """The Hub's keys from the AWS variables or profile, or None. It runs and contacts nothing."""
    if _variable(_KEYS[0]).startswith(_GATEWAY_KEY_PREFIX):
        return Credentials(*map(_variable, _KEYS), method="env")
    try:
        profile = _new_session().get_scoped_config()
    except exceptions.BotoCoreError as error:
        raise _as_error(error, "cannot read the AWS profile") from None
    key_id, *others = (profile.get(name.lower(), "") for name in _KEYS)
    return Credentials(key_id, *others, method="profile") if key_id.startswith(_GATEWAY_KEY_PREFIX) else None


def _new_session() -> Session:
    """It asks a metadata service only with NORIA_AWS_METADATA=1, or if the profile's credential_source names one."""

    def those_set(*names: str) -> list[str]:
        return list(filter(_variable, names))

    # botocore would overlook AWS_REGION, and take an empty variable for a value.
    session = Session(
        {
            "profile": (None, those_set("AWS_PROFILE", "AWS_DEFAULT_PROFILE"), None, None),
            "region": ("region", those_set("AWS_REGION", "AWS_DEFAULT_REGION"), "us-east-1", None),
            "ca_bundle": ("ca_bundle", those_set("AWS_CA_BUNDLE"), None, None),
            "max_attempts": ("max_attempts", those_set("AWS_MAX_ATTEMPTS"), None, int),
        }
    )
    # The mode "auto" asks for the instance's region.
    session.set_config_variable("defaults_mode", "legacy")
    if _variable("NORIA_AWS_METADATA").lower() not in ("1", "true"):
        for provider in _METADATA_PROVIDERS:
            session.get_component("credential_provider").remove(provider)
    return session


def _authorities(bundle: str) -> bytes:
    """Its certificates and no key, with the public ones: it may be for a proxy that only this network has."""
    try:
        text = Path(bundle).read_bytes() + Path(get_cert_path(True)).read_bytes()
    except OSError as error:
        raise BadInput(f"the AWS setting ca_bundle names {bundle}: {error.strerror}") from None
    return b"\n".join(re.findall(rb"(?s)-----BEGIN [A-Z ]*CERTIFICATE-----.*?-----END [A-Z ]*-----", text)) + b"\n"


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip()


def _s3_section(profile: dict[str, Any]) -> dict[str, str]:
    return profile["s3"] if isinstance(profile.get("s3"), dict) else {}


def _s3_setting(profile: dict[str, Any], name: str) -> dict[str, str]:
    variable = f"NORIA_S3_{name.upper()}"
    return {variable: _variable(variable) or _s3_section(profile).get(name, "")}


def _transfer_settings(profile: dict[str, Any]) -> dict[str, str]:
    return {
        "AWS_CA_BUNDLE": os.path.expanduser(_variable("AWS_CA_BUNDLE") or profile.get("ca_bundle", "")),
        "AWS_MAX_ATTEMPTS": _variable("AWS_MAX_ATTEMPTS") or profile.get("max_attempts", ""),
        **_s3_setting(profile, "multipart_chunksize"),
        **_s3_setting(profile, "max_concurrent_requests"),
    }


def _as_error(error: Exception, task: str) -> Error:
    is_passing = isinstance(error, exceptions.ConnectionError | exceptions.HTTPClientError)
    if isinstance(error, exceptions.ClientError):
        status = error.response["ResponseMetadata"]["HTTPStatusCode"]
        is_passing = status >= 500 or status == 429 or error.response["Error"].get("Code") == "Throttling"
    # The later lines of a refusal can repeat the request, with its session token.
    cause = str(error).strip().partition("\n")[0]
    return (Retryable if is_passing else BadInput)(f"{task}: {cause}")
