"""Where an S3 bucket's credentials and settings come from. Every service that gives any is a stand-in on loopback."""

import hashlib
import json
import ssl

import pytest
import trustme
from botocore.credentials import Credentials
from commands import fail
from noria.store.aws import AwsAccount
from noria.store.buckets import bucket_access
from places import clear_aws_variables, make_place, set_environment
from s3_server import WRITER, aws_environment
from stand_ins import AwsSignIn, Response
from waiting import wait_until

from noria import BadInput

ROLE = "role_arn = arn:aws:iam::123456789012:role/runs\n"
REFUSAL = b"<ErrorResponse><Error><Code>AccessDenied</Code><Message>not you</Message></Error></ErrorResponse>"
ROLE_PROFILES = (
    f"[default]\n{ROLE}source_profile = me\n[profile me]\naws_access_key_id = AKIAME\naws_secret_access_key = s\n"
)


@pytest.fixture
def place(request, tmp_path, monkeypatch):
    with make_place("proxied", request, tmp_path, monkeypatch) as place:
        clear_aws_variables(monkeypatch)
        (tmp_path / ".aws").mkdir()
        yield place


@pytest.fixture
def aws(place, monkeypatch):
    """The bucket accepts only the credentials that this has issued last."""
    with AwsSignIn() as aws:
        aws.on_issue = lambda keys: setattr(place.server, "credentials", keys)
        set_environment(monkeypatch, aws.environment() | {"AWS_ENDPOINT_URL": place.server.url})
        yield aws


@pytest.fixture
def config(place, tmp_path):
    return tmp_path / ".aws/config"


def test_a_profile_gives_session_credentials_region_endpoint_and_style_and_is_renewed(place, config, monkeypatch):
    def renew(token):
        proxy.credentials = Credentials("ASIASESSION", f"secret/{token[:5]}", token)
        lines = ["[gpu]", "aws_access_key_id = ASIASESSION", f"aws_secret_access_key = secret/{token[:5]}"]
        config.with_name("credentials").write_text("\n".join([*lines, f"aws_session_token = {token}"]))

    proxy = place.server
    monkeypatch.setenv("AWS_PROFILE", "gpu")
    endpoint = f"http://localhost:{proxy.port}"
    config.write_text(
        f"[profile gpu]\nregion = eu-west-3\nendpoint_url = {endpoint}\ns3 =\n  addressing_style = virtual\n"
    )
    proxy.region = "eu-west-3"
    renew("first" + "+/=" * 400)
    # Before anything is sent, since a mistake here would send it to AWS.
    assert bucket_access(place.url).variables["AWS_ENDPOINT_URL"] == endpoint
    bucket = place.open()
    assert bucket.put("a/1", b"one")
    renew("second")
    assert bucket.keys("a") == ["a/1"]
    assert {request.headers["Host"] for request in proxy.requests} == {f"runs.localhost:{proxy.port}"}
    assert bucket_access(place.url).variables["AWS_SESSION_TOKEN"] == "second"


def test_a_variable_wins_over_the_profile_unless_it_is_empty(place, config, monkeypatch):
    config.write_text(
        "[default]\nregion = auto\nservices = r2\nmax_attempts = 3\naws_access_key_id = id\n"
        "aws_secret_access_key = a=b\ns3 =\n  multipart_chunksize = 64MB\n"
        "[services r2]\nsts =\n  endpoint_url = http://127.0.0.1:1\ns3 =\n  endpoint_url = http://127.0.0.1:2\n"
    )
    set_environment(monkeypatch, dict.fromkeys(["AWS_PROFILE", "AWS_REGION", "AWS_MAX_ATTEMPTS"], ""))
    expected = {"AWS_ACCESS_KEY_ID": "id", "AWS_SECRET_ACCESS_KEY": "a=b", "AWS_REGION": "auto"}
    expected |= {"AWS_ENDPOINT_URL": "http://127.0.0.1:2", "AWS_MAX_ATTEMPTS": "3"}
    expected |= {"NORIA_S3_MULTIPART_CHUNKSIZE": "64MB"}
    assert bucket_access(place.url).variables == expected
    given = dict(zip(expected, ["other", "c", "eu-west-3", "http://127.0.0.1:3", "4", "8MB"], strict=True))
    set_environment(monkeypatch, given)
    assert bucket_access(place.url).variables == given


def test_other_machines_get_the_bundles_certificates_and_the_public_ones_and_no_key(place, config, monkeypatch):
    authority, bundle = trustme.CA(), config.with_name("bundle.pem")
    set_environment(monkeypatch, aws_environment(place.server.url) | {"AWS_CA_BUNDLE": bundle})
    with pytest.raises(BadInput, match="ca_bundle names"):
        bucket_access(place.url)
    bundle.write_bytes(authority.private_key_pem.bytes() + authority.cert_pem.bytes())
    shipped = bucket_access(place.url).files["AWS_CA_BUNDLE"]
    assert shipped.startswith(authority.cert_pem.bytes()) and b"KEY-----" not in shipped
    assert len(ssl.create_default_context(cadata=shipped.decode()).get_ca_certs()) > 50


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[default]\nhunter2", "Unable to parse config file"),
        ("[default]\naws_access_key_id = id", "missing: aws_secret_access_key"),
        (f"[default]\n{ROLE}source_profile = absent", '"absent"'),
        ("[default]\ncredential_process = sh -c 'echo the vault is locked >&2; exit 1'", "the vault is locked"),
        ("[default]\naws_access_key_id = id\naws_secret_access_key = hunter2\n  more", "line break"),
    ],
)
def test_mistakes_are_named_and_secrets_are_not(place, aws, config, text, cause):
    config.write_text(text)
    message = fail(2, "verify", place.url)
    assert cause in message and "hunter2" not in message


def test_a_role_is_assumed_once_and_its_refusal_is_explained(place, aws, config):
    config.write_text(ROLE_PROFILES)
    bucket = place.open()
    assert bucket.put("key", b"x") and bucket.get("key") == b"x"
    (request,) = aws.requests
    assert "Credential=AKIAME/" in request.headers["Authorization"]
    aws.intercept(lambda _: True, Response(403, REFUSAL))
    assert "from the AWS profile default: An error occurred (AccessDenied)" in fail(2, "verify", place.url)


def test_only_a_refusal_or_an_expiry_makes_the_client_call_python(place, aws, config, monkeypatch):
    config.write_text(ROLE_PROFILES)
    calls, serve = [], AwsAccount._serve
    monkeypatch.setattr(AwsAccount, "_serve", lambda *arguments: (calls.append(None), serve(*arguments)))
    bucket = place.open()
    assert bucket.put("a/key", b"x") and bucket.get("a/key") == b"x" and bucket.keys("a") == ["a/key"]
    assert calls == []
    place.server.intercept(lambda _: True, Response(403))
    with pytest.raises(BadInput):
        bucket.get("a/key")
    assert len(calls) == 1


def test_credentials_are_renewed_with_no_refusal_and_a_failed_renewal_loses_nothing(place, aws, config, capfd):
    config.write_text(ROLE_PROFILES)
    aws.lifetime_s = 8
    bucket = place.open()
    aws.lifetime_s, first = 3600, len(aws.issued)
    # Were it not for renewals, the bucket would take the first credentials for ever.
    wait_until(lambda: bucket.keys("a") == [] and len(aws.issued) > first, pause_s=0.2)
    assert place.server.requests[-1].headers["x-amz-security-token"] == aws.issued[first].token

    aws.lifetime_s = 8
    bucket = place.open()
    aws.intercept(lambda _: True, Response(403, REFUSAL), times=99)
    wait_until(lambda: bucket.keys("a") == [] and "AccessDenied" in capfd.readouterr().err, pause_s=0.2)


def test_single_sign_on_gives_credentials(place, aws, config, monkeypatch):
    start = "https://sign-on.invalid/start"
    (cache := config.with_name("sso")).mkdir()
    monkeypatch.setattr("botocore.credentials.SSOProvider._SSO_TOKEN_CACHE_DIR", str(cache))
    config.write_text(
        f"[default]\nsso_start_url = {start}\nsso_region = us-east-1\nsso_account_id = 1\nsso_role_name = runs\n"
    )
    assert "SSO" in fail(2, "verify", place.url)
    session = {"accessToken": "signed-on", "expiresAt": "2999-01-01T00:00:00Z"}
    (cache / f"{hashlib.sha1(start.encode()).hexdigest()}.json").write_text(json.dumps(session))
    assert place.open().put("key", b"x")
    assert aws.requests[0].headers["x-amz-sso_bearer_token"] == "signed-on"
    access = bucket_access(place.url)
    assert access.variables["AWS_SESSION_TOKEN"] == aws.issued[-1].token and access.expires_at


def test_a_credential_process_gives_credentials(place, aws, config):
    keys = {"Version": 1, "AccessKeyId": WRITER[0], "SecretAccessKey": WRITER[1]}
    config.with_name("keys").write_text(json.dumps(keys))
    config.write_text(f"[default]\ncredential_process = cat {config.with_name('keys')}\n")
    assert place.open().put("key", b"x")


@pytest.mark.parametrize("kind", ["Ec2InstanceMetadata", "EcsContainer"])
def test_a_metadata_service_is_asked_only_when_the_user_says_so(place, aws, config, monkeypatch, kind):
    # Both are the stand-in, before botocore is allowed to ask either.
    monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", aws.url)
    if kind == "EcsContainer":
        monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", f"{aws.url}/container")
    monkeypatch.delenv("AWS_EC2_METADATA_DISABLED")

    def metadata_requests():
        return [request for request in aws.requests if request.method != "POST"]

    with pytest.raises(BadInput, match="NORIA_AWS_METADATA=1"):
        place.open()
    config.write_text(ROLE_PROFILES.replace("[default]\n", "[default]\ndefaults_mode = auto\n"))
    place.open()
    assert metadata_requests() == []

    config.write_text(f"[default]\n{ROLE}credential_source = {kind}\n")
    place.open()
    assert metadata_requests()
    config.unlink()
    aws.requests.clear()
    monkeypatch.setenv("NORIA_AWS_METADATA", "1")
    assert place.open().put("key", b"x")
    assert metadata_requests() == aws.requests != []
